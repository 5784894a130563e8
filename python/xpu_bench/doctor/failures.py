"""Explains a failed stage from the words of the dynamic loader, or of the SYCL runtime."""

import os
import re

from xpu_bench.doctor.findings import Finding
from xpu_bench.doctor.probing import Failure
from xpu_bench.doctor.toolchain import INSTALL_XPU_TORCH

USE_TORCHS_RUNTIME = (
    "start a shell without oneAPI's setvars.sh, or run `source scripts/setup_runtime_env.sh`"
)
INSTALL_EXTRA = "run `pip install 'xpufuse[xpu]'`"

# The first that matches: a pattern, the code, the cause and the fix. {0} is the text matched.
KNOWN_MESSAGES = [
    (
        r"libsycl-preview(?=, whose)",
        "sycl-preview",
        "this PyTorch runs on {0}, whose queues xpufuse cannot use",
        f"upgrade: {INSTALL_XPU_TORCH}",
    ),
    (
        r"no SYCL library fits torch \S+(?=:)",
        "no-sycl-library",
        "in this xpufuse, {0}",
        "install a torch of a oneAPI release that is named, or build with `make xpu`",
    ),
    (
        r"could not create (an engine|a primitive$)",
        "no-opencl-driver",
        "oneDNN {0}; it needs the GPU's OpenCL driver, even on Level Zero",
        "install intel-opencl-icd, and check that `clinfo -l` lists the GPU",
    ),
    (
        r"LIBUR_LOADER[\w.]*",
        "mixed-ur-loader",
        "libsycl and libur_loader are from different oneAPI releases ({0} is missing)",
        USE_TORCHS_RUNTIME,
    ),
    (
        r"undefined symbol: (_Z\w*4sycl|[^\n]*sycl::)",
        "mixed-sycl",
        "a library was built for another SYCL runtime than the one that is loaded",
        f"{USE_TORCHS_RUNTIME}; if the library is xpufuse's, rebuild it with `make xpu`",
    ),
    (
        r"(GLIBCXX|CXXABI)_[\d.]+(?=' not found)",
        "old-libstdc++",
        "a library needs a newer libstdc++ than the one that is loaded ({0} is missing)",
        "in conda, update libstdcxx; otherwise put a newer libstdc++.so.6 in LD_PRELOAD",
    ),
    (
        r"libdnnl\.so[.\d]*(?=: cannot open)",
        "no-libdnnl",
        "oneDNN's {0} cannot be found",
        f"{INSTALL_EXTRA}; for a system oneAPI, `source scripts/setup_runtime_env.sh`",
    ),
    (
        r"libtbb\.so[.\d]*(?=: cannot open)",
        "no-tbb",
        "TBB's {0}, which oneDNN needs, cannot be found",
        "run `pip install tbb`; torch brings it only from 2.8 on",
    ),
    (
        r"libccl\.so[.\d]*(?=: cannot open)",
        "no-libccl",
        "oneCCL's {0}, which PyTorch links, cannot be found",
        "reinstall torch without --no-deps, so that it brings the oneccl package; "
        "for a system oneAPI, `source scripts/setup_runtime_env.sh`",
    ),
    (
        r"lib(sycl|ur_loader|svml|imf|intlc|OpenCL)[-\w]*\.so[.\d]*(?=: cannot open)",
        "no-sycl-runtime",
        "{0}, a part of the oneAPI runtime, cannot be found",
        "after changing torch, run `make xpu` again; otherwise reinstall torch without --no-deps",
    ),
    (
        r"(UR_RESULT|PI)_ERROR_OUT_OF_\w+",
        "ur-error",
        "the GPU is out of memory or other resources ({0})",
        "close other programs that use the GPU; for a discrete one, turn on Resizable BAR",
    ),
    (
        r"(UR_RESULT|PI)_ERROR_DEVICE_LOST",
        "ur-error",
        "the driver reset the GPU ({0})",
        "see `dmesg` for the reason, reboot, and update the Linux kernel and the GPU driver",
    ),
    (
        r"(UR_RESULT|PI)_ERROR_\w+|UR error|UR backend failed|Native API failed",
        "ur-error",
        "the GPU driver refused a call from the SYCL runtime ({0})",
        "update libze1 and libze-intel-gpu1, and check that this torch supports the GPU; "
        "SYCL_UR_TRACE=2 shows the call",
    ),
    (
        r"No module named 'torch'",
        "no-torch",
        "PyTorch is not installed",
        f"run `pip install torch`; for an Intel GPU, {INSTALL_XPU_TORCH}",
    ),
]

GENERAL_FIXES = {
    "error": "reinstall the package that the message names; if that does not help, report it",
    "crash": f"{USE_TORCHS_RUNTIME}; if it still crashes, reinstall torch and update the driver",
    "hang": "a first start can be slow, so try a longer --timeout; "
    "otherwise look in `dmesg` for a hung GPU, and reboot",
}


def explain_message(message: str) -> Finding | None:
    for pattern, code, cause, fix in KNOWN_MESSAGES:
        if match := re.search(pattern, message):
            if code.startswith("mixed") and (paths := os.environ.get("LD_LIBRARY_PATH")):
                message += f"\nLD_LIBRARY_PATH={paths}"
            return Finding(code, cause.format(match[0]), fix, evidence=message.strip())
    return None


def explain_failure(failure: Failure) -> Finding:
    # What the process printed may be an earlier warning, so it counts only after a crash.
    message = f"{failure.output}\n{failure.message}" if failure.kind == "crash" else failure.message
    if finding := explain_message(message):
        return finding
    cause = f"{failure.stage} failed: {failure.message}"
    return Finding(failure.kind, cause, GENERAL_FIXES[failure.kind], evidence=failure.output)
