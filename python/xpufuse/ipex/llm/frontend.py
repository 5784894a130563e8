"""`ipex.llm.optimize`"""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from xpufuse import llm
from xpufuse.errors import ArgumentError
from xpufuse.ipex import frontend
from xpufuse.ops.quantized.matrix import BITS

Checkpoint = dict[str, Tensor] | tuple[dict[str, Tensor], dict[str, Any]]


def optimize(
    model: nn.Module,
    optimizer: Optimizer | None = None,
    dtype: torch.dtype = torch.float,
    inplace: bool = False,
    device: str = "cpu",
    quantization_config: str | None = None,
    qconfig_summary_file: str | None = None,
    low_precision_checkpoint: Checkpoint | None = None,
    sample_inputs: Any = None,
    deployment_mode: bool = True,
    cache_weight_for_large_batch: bool = False,
) -> Any:
    """Returns the model for inference: a copy, unless `inplace`. docs/ipex.md has the arguments."""
    if isinstance(model, torch.jit.ScriptModule):
        return model
    _check(optimizer, device, quantization_config, qconfig_summary_file)
    if model.training or optimizer is not None:
        warnings.warn(
            "ipex.llm.optimize is for inference, so it has changed nothing; call model.eval() and "
            "pass no optimizer, or use ipex.optimize",
            stacklevel=2,
        )
        return model, optimizer
    for_xpu = str(device).startswith("xpu")
    if for_xpu and not torch.xpu.is_available():
        raise ArgumentError(f"ipex.llm.optimize: device is {device!r}, but torch sees no Intel GPU")

    quantizes = bool(quantization_config or low_precision_checkpoint)
    if hasattr(model, "generate") or quantizes:
        model = model if inplace else copy.deepcopy(model)
        if low_precision_checkpoint is not None:
            from xpufuse.llm.checkpoints.reading import load_into

            load_into(model, *_with_settings(low_precision_checkpoint))
        llm.optimize(model, _converted_to(dtype, for_xpu, quantizes), quantization_config)
    else:
        model = frontend.optimize(model, dtype, inplace=inplace)
    # Last, since the model may fit there only once it is quantized.
    return model.to(device) if for_xpu else model


def _converted_to(dtype: torch.dtype, for_xpu: bool, quantizes: bool) -> torch.dtype | None:
    """IPEX's two builds differ in what the default means."""
    if dtype != torch.float:
        return dtype
    if not for_xpu:
        return None
    return torch.float16 if quantizes else torch.float


def _check(optimizer: object, device: object, quantization: object, summary: object) -> None:
    if isinstance(optimizer, torch.dtype):
        raise ArgumentError("ipex.llm.optimize: its second argument is optimizer; pass dtype=")
    if str(device).partition(":")[0] not in ("cpu", "xpu", "cuda"):
        raise ArgumentError(f"ipex.llm.optimize: device is {device!r}, not 'cpu', 'xpu' or 'cuda'")
    if summary is not None or quantization not in (None, *BITS):
        raise ArgumentError(
            "ipex.llm.optimize: only weights are quantized here, so quantization_config must be "
            "'int8', 'int4' or 'nf4', with no qconfig_summary_file"
        )


def _with_settings(checkpoint: Checkpoint) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors, given = checkpoint if isinstance(checkpoint, tuple) else (checkpoint, {})
    settings = {"quant_method": "gptq"} | given
    name = next((key.removesuffix("qweight") for key in tensors if key.endswith(".qweight")), None)
    if name is None:
        raise ArgumentError("ipex.llm.optimize: low_precision_checkpoint has no qweight tensor")
    if settings.get("group_size") is None and f"{name}scales" in tensors:
        # IPEX's checkpoints have 4 bits, and need not say how large their groups are.
        inputs = len(tensors[f"{name}qweight"]) * (8 if settings["quant_method"] == "gptq" else 1)
        groups = len(tensors[f"{name}scales"])
        settings["group_size"] = -1 if groups == 1 else 1 << (-(-inputs // groups) - 1).bit_length()
    return tensors, settings
