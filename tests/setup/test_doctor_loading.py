"""Faults in loading, made from real shared libraries and reported by the system's loader."""

from pathlib import Path

import psutil
import pytest
import torch

from xpu_bench.doctor.intel import check_level_zero


def torch_that_loads(machine, source, needed):
    """Like the wheel, it finds its libraries by a RUNPATH, which LD_LIBRARY_PATH overrides."""
    flags = ["-Wl,-rpath,$ORIGIN", "-Wl,--enable-new-dtags", needed]
    library = machine.library(machine.prefix_lib / "libtorch_xpu.so", source, *flags)
    machine.torch(f"import ctypes\nctypes.CDLL({str(library)!r})")


def test_this_installation(doctor):
    report, found = doctor("--timeout=100")
    assert report["torch"]["summary"] == torch.__version__
    assert list(report["backends"]) == ["cpu", "xpu", "cuda"]
    assert report["backends"]["cpu"]["state"] == "ready"
    assert ("torch-without-xpu" in found) != torch.xpu._is_compiled()
    if not torch.xpu._is_compiled() and not torch.cuda.is_available():
        assert report["healthy"]
        assert {report["backends"][name]["state"] for name in ("xpu", "cuda")} == {"unavailable"}


def test_a_ur_loader_of_another_release(machine, doctor):
    def ur_loader(folder, version):
        script = machine.write("versions", f"LIBUR_LOADER_{version} {{ global: *; }};")
        flags = ["-Xlinker", f"--version-script={script}"]
        return machine.library(folder / "libur_loader.so.0", "void start() {}", *flags)

    needed = ur_loader(machine.prefix_lib, "0.12")
    torch_that_loads(machine, "void start(); void f() { start(); }", needed)
    assert doctor("--device=cpu")[0]["torch"]["state"] == "ready"

    ur_loader(machine.loader_path, "0.10")
    report, found = doctor()
    assert "LIBUR_LOADER_0.12" in found["mixed-ur-loader"]["cause"]
    assert str(machine.loader_path) in found["mixed-ur-loader"]["evidence"]
    assert report["backends"]["cpu"]["state"] == "unchecked"


def test_a_libstdcxx_that_is_too_old(machine, doctor):
    script = machine.write("versions", "GLIBCXX_3.4.99 { global: *; };")
    flags = ["-Xlinker", f"--version-script={script}"]
    newer = machine.library(machine.root / "newer/libstdc++.so.6", "void start() {}", *flags)
    torch_that_loads(machine, "void start(); void f() { start(); }", newer)
    assert "GLIBCXX_3.4.99" in doctor("--device=cpu")[1]["old-libstdc++"]["cause"]


def test_a_sycl_runtime_of_another_release(machine, doctor):
    declaration = "namespace sycl::_V1 { void newer(); }"
    source = f"{declaration} void sycl::_V1::newer() {{}}"
    needed = machine.library(machine.prefix_lib / "libsycl.so.8", source)
    torch_that_loads(machine, f"{declaration} void f() {{ sycl::_V1::newer(); }}", needed)
    machine.library(machine.loader_path / "libsycl.so.8", "")
    assert "_ZN4sycl3_V15newerEv" in doctor()[1]["mixed-sycl"]["evidence"]


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("libdnnl.so.99", "no-libdnnl"),
        ("libccl.so.99", "no-libccl"),
        ("libsycl.so.99", "no-sycl-runtime"),
    ],
)
def test_a_missing_library(machine, doctor, name, code):
    needed = machine.library(machine.prefix_lib / name, "void start() {}")
    torch_that_loads(machine, "void start(); void f() { start(); }", needed)
    needed.unlink()
    assert name in doctor("--device=cpu")[1][code]["cause"]


def test_a_torch_that_crashes(machine, doctor):
    machine.torch("import ctypes\nprint('last words', flush=True)\nctypes.string_at(0)")
    crash = doctor()[1]["crash"]
    assert crash["cause"].startswith("importing PyTorch failed")
    assert "Segmentation fault" in crash["cause"]
    assert "last words" in crash["evidence"]


def test_a_torch_that_hangs_is_ended(machine, doctor):
    machine.torch(
        "import ctypes, os, pathlib, signal\n"
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "pathlib.Path('pid').write_text(str(os.getpid()))\n"
        "ctypes.PyDLL(None).sleep(1000)"
    )
    assert "importing PyTorch" in doctor("--device=cpu", "--timeout=2")[1]["hang"]["cause"]
    assert not psutil.pid_exists(int(Path("pid").read_text()))


def test_a_crash_in_one_back_end_leaves_the_others_checked(machine, doctor):
    machine.torch_with_gpu()
    with (machine.packages / "torch/__init__.py").open("a") as source:
        source.write("import os\nxpu.device_count = os.abort\n")
    report, found = doctor()
    assert "listing the devices" in found["crash"]["cause"]
    states = {name: section["state"] for name, section in report["backends"].items()}
    assert states == {"cpu": "ready", "xpu": "broken", "cuda": "unavailable"}


@pytest.mark.parametrize(
    ("status", "driver", "codes"),
    [
        (None, "", ["no-level-zero"]),
        (0x78000001, "broken", ["no-gpu-driver"]),
        (0x78000001, "whole", ["driver-without-gpu"]),
        (0, "whole", []),
    ],
)
def test_level_zero(machine, status, driver, codes):
    # An empty file hides any copy that this system has.
    loader = machine.write(machine.loader_path / "libze_loader.so.1")
    gpu_driver = machine.write(machine.loader_path / "libze_intel_gpu.so.1")
    if status is not None:
        machine.library(loader, f'extern "C" int zeInit(int) {{ return {status}; }}')
    if driver == "whole":
        machine.library(gpu_driver, "")
    assert [finding.code for finding in check_level_zero(60)] == codes
