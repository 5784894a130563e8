"""Our own kernels and PyTorch's products run when oneDNN does not, and the reason is given."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from xpu_bench.doctor.intel import check_intel
from xpufuse.runtime.backends.sycl_library import chosen_build

ASK = """
from xpu_bench.doctor.probe import ask_for_onednn
print(ask_for_onednn("cpu")["onednn_objection"])
"""


def run_with(tmp_path, source, flags, *arguments):
    """Runs Python with a library that takes the place of a part of oneDNN."""
    library = tmp_path / "stand_in.so"
    build = ["c++", "-shared", "-fPIC", "-xc", "-", "-o", library, *flags]
    subprocess.run(build, input=source, text=True, check=True)
    environment = os.environ | {"LD_PRELOAD": str(library)}
    return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)


def diagnosis(objection):
    facts = {"devices": [{"has_fp64": True, "architecture": None}], "onednn_objection": objection}
    (finding,) = check_intel(facts, seconds=1)
    return finding.code


def test_everything_runs_where_onednn_cannot_compile(tmp_path):
    """As on a GPU without its OpenCL driver."""
    source = "int dnnl_primitive_create(void) { return 5; }"
    reasons = run_with(tmp_path, source, [], Path(__file__).with_name("without_onednn.py"), "1")
    (objection,) = (each for each in reasons.splitlines() if each.startswith("oneDNN"))
    assert diagnosis(objection) == "no-opencl-driver"


@pytest.mark.skipif(os.environ.get("SYCL_EVERY_NTH_CHECK", "1") != "1", reason="CI has no time")
def test_a_onednn_on_another_runtime_is_declined(tmp_path):
    adapter = chosen_build().folder / "libxpufuse_onednn.so"
    needed = subprocess.check_output(["nm", "-Du", "--format=just-symbols", adapter], text=True)
    names = ["__sycl_register_lib", *(each for each in needed.split() if each.startswith("dnnl_"))]
    source = "".join(f"void {name}(void) {{}}\n" for name in names)
    objection = run_with(tmp_path, source, ["-Wl,-soname,libdnnl.so.3"], "-c", ASK)
    assert "built for another SYCL runtime" in objection
    assert diagnosis(objection) == "wrong-onednn"
