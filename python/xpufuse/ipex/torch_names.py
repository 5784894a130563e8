"""What scripts reach through `torch` once IPEX is imported. A name that exists stays as it is."""

import sys
from functools import partial
from types import ModuleType
from typing import Any

import torch

from xpufuse.capture import backend, dynamo
from xpufuse.ipex.frontend import optimize
from xpufuse.ipex.settings import FP32MathMode, get_fp32_math_mode, set_fp32_math_mode
from xpufuse.runtime.torch_internals import jit_function


def install() -> None:
    names = {
        "amp": _amp_module(),
        "optimize": optimize,
        "FP32MathMode": FP32MathMode,
        "get_fp32_math_mode": partial(get_fp32_math_mode, device="xpu"),
        "set_fp32_math_mode": partial(set_fp32_math_mode, device="xpu"),
    }
    for name, value in names.items():
        vars(torch.xpu).setdefault(name, value)
    sys.modules.setdefault("torch.xpu.amp", vars(torch.xpu)["amp"])
    # IPEX's inference recipe ends with these two, which torch 2.16 has but no longer exports.
    for name in ("trace", "freeze"):
        if function := jit_function(name):
            vars(torch.jit).setdefault(name, function)
    if "ipex" not in torch.compiler.list_backends():
        dynamo.register_backend(_compile, name="ipex")


def _compile(graph: torch.fx.GraphModule, inputs: list[torch.Tensor], **_for_inductor: Any) -> Any:
    return backend.xpufuse(graph, inputs)


def _amp_module() -> ModuleType:
    amp = ModuleType("torch.xpu.amp")
    vars(amp).update(autocast=_autocast, GradScaler=partial(torch.GradScaler, "xpu"))
    return amp


def _autocast(
    enabled: bool = True, dtype: torch.dtype = torch.bfloat16, cache_enabled: bool = True
) -> torch.autocast:
    return torch.autocast("xpu", dtype, enabled, cache_enabled)
