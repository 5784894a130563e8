"""Which tensors a kernel may read through a raw pointer."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from xpufuse.runtime import torch_internals
from xpufuse.runtime.recorder import deciding

KERNEL_DTYPES = frozenset({torch.float32, torch.bfloat16, torch.float16})
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
MOST_DIMENSIONS = 5


def device_type(tensor: Tensor) -> str:
    """As tensor.device.type, which takes microseconds to spell the name."""
    return "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else tensor.device.type


@deciding
def why_not_plain(tensors: Iterable[Tensor | None], any_dtype: Sequence[int] = ()) -> str | None:
    """Why these tensors need PyTorch's own operators. Dynamo can trace this.

    Those at the positions `any_dtype` may have a dtype that no kernel computes in.
    """
    for position, tensor in enumerate(tensors):
        if tensor is None:
            continue
        if type(tensor) not in PLAIN_TYPES:
            return f"{type(tensor).__name__} is a tensor subclass"
        if tensor.dtype not in KERNEL_DTYPES and position not in any_dtype:
            return f"there are no kernels for {tensor.dtype}"
        if tensor.layout != torch.strided or tensor.is_nested:
            return "the tensor is not a strided one"
    return None


def why_transformed() -> str | None:
    """Why the present context needs PyTorch's own operators. Dynamo can trace this."""
    if torch_internals.UNSUPPORTED:
        return torch_internals.UNSUPPORTED
    if torch_internals.are_func_transforms_active():
        return "a torch.func transform is active"
    if torch_internals.is_forward_ad_active():
        return "forward-mode differentiation is active"
    if torch_internals.jit_tracing_state():
        return "torch.jit is tracing"
    return None


def is_observed() -> bool:
    """Whether something follows the dispatcher's calls, and would miss a kernel called directly."""
    return torch.compiler.is_compiling() or torch_internals.dispatch_mode_count() > 0


@deciding
def is_lazy(tensors: Iterable[Tensor | None]) -> bool:
    """Whether one is negated or zero only by a flag, which the dispatcher resolves."""
    present = [each for each in tensors if each is not None]
    return any(each.is_neg() or torch_internals.is_zero_tensor(each) for each in present)


@deciding
def why_not_eager(tensors: Sequence[Tensor | None]) -> str | None:
    """Why a kernel cannot be called directly."""
    if is_observed():
        return "a dispatch mode is active"
    return (
        why_not_plain(tensors)
        or why_transformed()
        or ("the tensor is lazily negated" if is_lazy(tensors) else None)
    )


def wants_gradient(*tensors: Tensor | None) -> bool:
    """Also inside an autograd.Function, where gradient mode is off."""
    return any(each is not None and each.requires_grad for each in tensors)


def any_requires_grad(tensors: Iterable[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and wants_gradient(*tensors)
