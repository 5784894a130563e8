"""The doctor's child process, which does everything that might crash or hang.

Each stage is logged before it starts, so that the parent can tell which one never ended.
"""

import ctypes
import faulthandler
import importlib
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

Facts = dict[str, Any]

XPU_PROPERTIES = ("driver_version", "architecture", "has_fp64")
ZE_INIT_FLAG_GPU_ONLY = 1
OPTIONAL_MODULES = {"xpu": "xpufuse._sycl", "cuda": "xpufuse._cuda"}


def start_level_zero(_: str) -> Facts:
    try:
        loader = ctypes.CDLL("libze_loader.so.1")
    except OSError as error:
        return {"loader_error": str(error)}
    facts: Facts = {"status": loader.zeInit(ZE_INIT_FLAG_GPU_ONLY)}
    if facts["status"] != 0:
        try:
            ctypes.CDLL("libze_intel_gpu.so.1")
        except OSError as error:
            facts["driver_error"] = str(error)
    return facts


def import_torch(_: str) -> Facts:
    import torch

    return {"version": str(torch.__version__), "path": torch.__file__}


def read_build(device: str) -> Facts:
    import torch

    return {"built": getattr(torch, device)._is_compiled()}


def list_devices(device: str) -> Facts:
    import torch

    runtime = getattr(torch, device)
    devices = []
    for index in range(runtime.device_count() if runtime.is_available() else 0):
        properties = runtime.get_device_properties(index)
        names = ("name", "total_memory", *(XPU_PROPERTIES if device == "xpu" else ()))
        devices.append({name: getattr(properties, name, None) for name in names})
    # torch.xpu has this list from 2.6 on.
    precompiled: list[str] = getattr(runtime, "get_arch_list", list)() if devices else []
    return {"devices": devices, "torch_precompiled": precompiled}


def load_backend(device: str) -> Facts:
    import xpufuse

    backend = xpufuse.backend_info(device)
    facts: Facts = {"loaded": backend.available, "detail": backend.detail}
    if device in OPTIONAL_MODULES and not backend.available:
        facts["left_out"] = why_left_out(OPTIONAL_MODULES[device])
    if device == "xpu":
        from xpufuse.runtime.backends.sycl import is_precompiled
        from xpufuse.runtime.backends.sycl_library import chosen_build, installed_builds

        facts["builds"] = len(installed_builds())
        if backend.available:
            gpus, build = list_devices(device)["devices"], chosen_build()
            architectures = filter(None, (gpu["architecture"] for gpu in gpus))
            facts["build"] = {"compiler": build.compiler, "gpus": build.gpus}
            facts["not_precompiled"] = [each for each in architectures if not is_precompiled(each)]
    return facts


def why_left_out(module: str) -> str | None:
    """A back end that failed to build has a stand-in, which says why even where there is no GPU."""
    try:
        importlib.import_module(module)
    except ImportError as error:
        if error.path and error.path.endswith(".log"):
            return error.msg
    return None


def run_torch(device: str) -> Facts:
    import torch

    # One of torch's own kernels, then the vendor's matrix product.
    ones = torch.ones(8, 8, device=device)
    if (total := (ones @ ones).sum().item()) != 512:
        raise ArithmeticError(f"a product that sums to 512 gave {total}")
    return {}


def run_kernel(device: str) -> Facts:
    import torch

    import xpufuse

    x, weight = torch.randn(2, 16, 32, generator=torch.Generator().manual_seed(0))
    with xpufuse.force_kernels(), xpufuse.record() as calls:
        y = xpufuse.functional.linear(x.to(device), weight.to(device), activation="gelu")
    if calls[0].backend != xpufuse.backend_info(device).name:
        raise RuntimeError(f"PyTorch ran in place of the kernel: {calls[0]}")
    if not torch.allclose(y.cpu(), torch.nn.functional.gelu(x @ weight.T), atol=1e-4, rtol=1e-4):
        raise ArithmeticError("Linear+GELU disagrees with PyTorch on the CPU")
    return {}


def ask_for_onednn(device: str) -> Facts:
    import torch

    import xpufuse

    image = torch.ones(1, 1, 1, 1, device=device)
    with xpufuse.force_kernels(), xpufuse.record() as calls:
        xpufuse.functional.conv2d(image, image)
    objections = (each for each in calls[0].declined.values() if each.startswith("oneDNN"))
    return {"onednn_objection": next(objections, None)}


def read_verdicts(device: str) -> Facts:
    from xpufuse.runtime.verdicts.ledger import summarize

    return {"verdicts": summarize(device)}


Stage = tuple[str, Callable[[str], Facts], tuple[str, ...]]  # The last: facts that it needs true.

DEVICE_STAGES: list[Stage] = [
    ("reading PyTorch's build", read_build, ()),
    ("listing the devices", list_devices, ("built",)),
    ("loading the back end", load_backend, ()),
    ("running PyTorch's kernels", run_torch, ("devices",)),
    ("running xpufuse's kernels", run_kernel, ("devices", "loaded")),
    ("reading the verdicts", read_verdicts, ("devices", "loaded")),
]
STAGES: dict[str, list[Stage]] = {
    "level-zero": [("starting Level Zero", start_level_zero, ())],
    "torch": [("importing PyTorch", import_torch, ())],
    "cpu": [
        ("loading the back end", load_backend, ()),
        ("running xpufuse's kernels", run_kernel, ("loaded",)),
        ("reading the verdicts", read_verdicts, ("loaded",)),
    ],
    "xpu": [*DEVICE_STAGES, ("running oneDNN", ask_for_onednn, ("devices", "loaded"))],
    "cuda": DEVICE_STAGES,
}


def main(log_path: str, seconds: str, *subjects: str) -> None:
    # Ends a hung probe whose parent was killed.
    faulthandler.dump_traceback_later(float(seconds) + 5, exit=True)
    with Path(log_path).open("w", buffering=1) as log:
        for subject in subjects:
            facts: Facts = {}
            for stage, function, needs in STAGES[subject]:
                if not all(map(facts.get, needs)):
                    continue
                print(json.dumps([subject, facts, stage, None]), file=log)
                try:
                    facts |= function(subject)
                except Exception as error:
                    message = f"{type(error).__name__}: {error}"
                    print(json.dumps([subject, facts, stage, message]), file=log)
                    return
            print(json.dumps([subject, facts, None, None]), file=log)


if __name__ == "__main__":
    main(*sys.argv[1:])
    # Unloading a broken driver can hang too.
    os._exit(0)
