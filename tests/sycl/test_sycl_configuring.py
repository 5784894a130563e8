"""What CMake makes of the compiler, oneDNN and TORCH_XPU_ARCH_LIST."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOOLCHAIN = Path(sys.prefix).parent
COMPLETE = {
    "XPUFUSE_SYCL": "ON",
    "XPUFUSE_ICPX": TOOLCHAIN / "compiler/bin/icpx",
    "XPUFUSE_OCLOC": TOOLCHAIN / "ocloc/bin/ocloc",
    "CMAKE_PREFIX_PATH": sys.prefix,
    "XPUFUSE_ONEDNN": "",
    "XPUFUSE_CPU": "OFF",
    "XPUFUSE_CUDA": "OFF",
}


@pytest.fixture(scope="module")
def configure(tmp_path_factory):
    """Returns the build's commands, or the error."""
    folder = tmp_path_factory.mktemp("cmake")

    def run(gpus="", **changes):
        flags = [f"-D{name}={value}" for name, value in (COMPLETE | changes).items()]
        result = subprocess.run(
            ["cmake", "-G", "Ninja", "-S", ROOT, "-B", folder, *flags],
            env=os.environ | {"TORCH_XPU_ARCH_LIST": gpus, "DNNLROOT": ""},
            capture_output=True,
            text=True,
        )
        if result.returncode != 0:
            return " ".join(result.stderr.split())
        return (folder / "build.ninja").read_text()

    return run


def test_the_list_narrows_the_gpus_and_keeps_spirv(configure):
    commands = configure("bmg, lnl-m")
    assert "\"-device bmg,lnl-m -options '-cl-fp32-correctly-rounded-divide-sqrt " in commands
    assert "-fsycl-targets=spir64_gen,spir64 " in commands


def test_none_leaves_only_spirv(configure):
    commands = configure("none")
    assert "libxpufuse_sycl.so" in commands
    assert "spir64_gen" not in commands


def test_onednn_is_optional(configure):
    commands = configure("none", CMAKE_PREFIX_PATH="")
    assert "libxpufuse_sycl.so" in commands
    assert "libdnnl" not in commands


def test_an_unknown_gpu_is_named(configure):
    assert "TORCH_XPU_ARCH_LIST names b580, which" in configure("dg2,b580")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [({"XPUFUSE_ICPX": "/missing/icpx"}, "no icpx"), ({"XPUFUSE_ONEDNN": "/"}, "no oneDNN")],
)
def test_a_missing_part_is_named(configure, fault, cause):
    assert f"Cannot build the Intel GPU back end: there is {cause}" in configure(**fault)
