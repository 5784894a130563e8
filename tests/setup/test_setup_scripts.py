import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"


def run(*command):
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def build(machine, monkeypatch):
    """Runs the build script, with a Python that notes its calls to pip and does not make them."""
    log = machine.write("pip.log")
    body = f'[ "$2" = pip ] && echo "$@" >> pip.log || exec {shlex.quote(sys.executable)} "$@"'
    monkeypatch.setenv("PYTHON", str(machine.program("python", body)))
    return lambda: (run(SCRIPTS / "build_myops_xpu.sh"), log.read_text().splitlines())


@pytest.mark.parametrize(
    ("torch", "icpx", "words"),
    [
        ({}, None, ["no icpx", "Compiler 2025.3"]),
        ({}, "2026.0.0", ["is release 2026.0", "Compiler 2025.3"]),
        ({}, "2025.2.1", ["is release 2025.2", "Compiler 2025.3"]),
        ({"version": "2.5.1+xpu", "compiler": None}, "2025.3.2", ["libsycl-preview", "upgrade"]),
        ({"version": "2.12.0+cpu", "compiler": None}, "2025.3.2", ["without XPU"]),
    ],
)
def test_a_mismatch_is_named_before_anything_is_built(machine, build, torch, icpx, words):
    machine.torch("raise SystemExit('imported')", **torch)
    if icpx:
        machine.icpx(icpx)
    done, pip_calls = build()
    assert (done.returncode, pip_calls) == (1, [])
    (line,) = done.stderr.splitlines()
    assert all(each in line for each in words)


def test_another_compiler_under_the_name(machine, build):
    machine.torch()
    machine.program("icpx", 'exec c++ "$@"')
    assert "not Intel's oneAPI compiler" in build()[0].stderr


@pytest.mark.parametrize(("runtime", "pin"), [("2026.2.1", "2026.2.1"), (None, "2026.2.*")])
def test_a_matching_compiler_builds_with_a_onednn_that_keeps_the_runtime(
    machine, build, runtime, pin
):
    machine.torch(compiler="20260200")
    if runtime:
        metadata = machine.packages / f"intel_sycl_rt-{runtime}.dist-info/METADATA"
        machine.write(metadata, f"Name: intel-sycl-rt\nVersion: {runtime}\n")
    icpx = machine.icpx("2026.2.0")
    done, (onednn, package) = build()
    assert done.returncode == 0
    # There is no oneDNN 2026.2.
    assert f"intel-sycl-rt=={pin} onednn>=2026,<2026.3 onednn-devel>=2026,<2026.3" in onednn
    assert f"XPUFUSE_SYCL=ON --config-settings=cmake.define.XPUFUSE_ICPX={icpx} " in package
    assert f"XPUFUSE_RUNTIME_DIR={machine.prefix_lib} " in package


@pytest.fixture
def oneapi(machine):
    """Two releases side by side, as an upgrade leaves them."""
    for folder, library in {
        "compiler/2025.0": "libsycl.so.8",
        "compiler/2025.3": "libsycl.so.8",
        "compiler/2026.0": "libsycl.so.9",
        "dnnl/2025.3": "libdnnl.so.3",
        "dnnl/2026.0": "libdnnl.so.3",
        "tbb/2022.9": "libtbb.so.12",
        "tbb/2022.10": "libtbb.so.12",
        "mpi/2021.17": "libmpi.so.12",
    }.items():
        machine.write(f"oneapi/{folder}/lib/{library}")
    machine.torch()
    return lambda *folders: [str(machine.root / "oneapi" / each / "lib") for each in folders]


def source_twice(entries):
    """LD_LIBRARY_PATH afterwards, in a strict shell. The second time must change nothing."""
    kept = os.environ["LD_LIBRARY_PATH"].split(":")[1:]  # Python itself may need these.
    script = "set -eu; export LD_LIBRARY_PATH=$2;" + 2 * ' source "$1"; printenv LD_LIBRARY_PATH;'
    done = run(
        "bash", "-c", script, "-", SCRIPTS / "setup_runtime_env.sh", ":".join(entries + kept)
    )
    first, second = done.stdout.splitlines()
    assert first == second
    return [entry for entry in first.split(":") if entry not in kept]


def test_a_system_oneapi_is_narrowed_to_torchs_release(machine, oneapi):
    stale = oneapi("compiler/2026.0", "dnnl/2026.0", "tbb/2022.9", "removed/2024.1")
    others = ["/my/libraries", *oneapi("mpi/2021.17")]
    assert source_twice([*stale, "", *others]) == [
        str(machine.packages / "torch/lib"),
        *oneapi("compiler/2025.3", "dnnl/2025.3", "tbb/2022.10"),
        *others,
    ]


def test_the_runtime_that_torch_brought_wins(machine, oneapi):
    for library in ("libsycl.so.8", "libtbb.so.12"):
        machine.write(machine.prefix_lib / library)
    assert source_twice(oneapi("compiler/2025.3", "tbb/2022.10")) == [
        str(machine.packages / "torch/lib"),
        str(machine.prefix_lib),
        *oneapi("dnnl/2025.3"),
    ]


def test_a_failure_leaves_the_shell_as_it_was(machine, monkeypatch):
    monkeypatch.setenv("PYTHON", "false")
    script = 'source "$1" || printenv LD_LIBRARY_PATH'
    done = run("bash", "-c", script, "-", SCRIPTS / "setup_runtime_env.sh")
    assert done.stdout.strip() == os.environ["LD_LIBRARY_PATH"]


def test_running_in_place_of_sourcing_is_refused():
    done = run("bash", SCRIPTS / "setup_runtime_env.sh")
    assert (done.returncode, "source" in done.stderr) == (2, True)


def test_a_new_environment_borrows_the_active_torch(machine, monkeypatch):
    machine.torch(version="2.12.0+mine")
    # Installing pip takes seconds, and is not what is tested.
    machine.write(machine.bin / "sitecustomize.py", "import venv; venv.EnvBuilder._setup_pip = id")
    with monkeypatch.context() as active:
        active.setenv("PYTHONPATH", str(machine.bin), prepend=os.pathsep)
        assert run(sys.executable, SCRIPTS / "make_venv.py", "new").returncode == 0
    done = run("new/bin/python", "-I", "-c", "import torch; print(torch.__version__)")
    assert done.stdout == "2.12.0+mine\n"
    (lent,) = Path("new").rglob("borrowed-torch.pth")
    assert str(Path(os.__file__).parent) not in lent.read_text().splitlines()
