"""PyTorch's attention, without a new cuDNN plan for every sequence length.

On Hopper PyTorch prefers cuDNN, which takes some 100 ms of the host's time to plan each new size.
So only the first few lengths go there as they are, and later ones go to the flash kernel or are
padded. A length keeps its route, as a checkpoint's recomputation and a prepared call need.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from xpufuse.runtime import torch_internals
from xpufuse.runtime.backends.padded_attention import Call, attend, attend_padded
from xpufuse.runtime.eligibility import why_not_plain, why_transformed
from xpufuse.runtime.recorder import deciding, each_time, setting
from xpufuse.runtime.verdicts import in_trial

__all__ = ["Call", "stock_attention"]

PLANNED_LENGTHS = 8
# In queries × keys. Past the first, cuDNN's kernel is too much faster than flash. Past the second,
# each layer's padded copy of a mask would take too much memory.
MOST_FLASH_SCORES = 1024**2
MOST_PADDED_SCORES = 2048**2

# By device, dtype, heads and features: the (queries, keys) that are left to PyTorch.
planned: dict[tuple[object, ...], set[tuple[int, int]]] = {}


def stock_attention(call: Call) -> Tensor:
    # A trial's lengths must not take the places of the caller's.
    may_vary = call.query.is_cuda and not (torch.compiler.is_compiling() or in_trial.get())
    return (_route(call) if may_vary else attend)(call)


@deciding
def _route(call: Call) -> Callable[[Call], Tensor]:
    query, key, value, mask = call[:4]
    if why_not_plain(call[:4], (3,)) or why_transformed():
        return attend
    if mask is not None and (mask.requires_grad or mask.dtype not in (torch.bool, query.dtype)):
        return attend
    # The first choice sets the order of the kernels, so the settings are read after it.
    choice = torch_internals.sdpa_backend(*call[:6], enable_gqa=call.grouped)
    is_default = setting(torch_internals.prefers_cudnn_sdpa)
    if choice != SDPBackend.CUDNN_ATTENTION.value or value.shape[-1] != query.shape[-1]:
        return attend

    lengths = query.shape[2], key.shape[2]
    kind = query.device, query.dtype, query.shape[1], query.shape[3]
    known = planned.setdefault(kind, set())
    # A checkpoint may recompute outside the block in which the user chose the kernels.
    if len(known) < PLANNED_LENGTHS or not is_default:
        known.add(lengths)
    if math.prod(lengths) > MOST_PADDED_SCORES or setting(_is_planned, kind, lengths):
        return attend
    suits_flash = not call.dropout and math.prod(lengths) <= MOST_FLASH_SCORES
    if suits_flash and cuda.can_use_flash_attention(cuda.SDPAParams(*call[:6], call.grouped)):
        return _attend_with_flash
    return attend_padded


def _is_planned(kind: tuple[object, ...], lengths: tuple[int, int]) -> bool:
    return lengths in planned.get(kind, ())


@each_time
def _attend_with_flash(call: Call) -> Tensor:
    out = torch_internals.flash_sdpa(call.query, call.key, call.value, call.is_causal, call.scale)
    # cuDNN gives its output the query's order in memory, and the caller may take views of it.
    like = torch.empty_like(call.query)
    return out if out.stride() == like.stride() else like.copy_(out)
