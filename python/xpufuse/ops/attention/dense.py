"""dropout(softmax(query · keyᵀ · scale + mask)) · value"""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from xpufuse.errors import ArgumentError
from xpufuse.ops.arguments import check_matches, replaced
from xpufuse.ops.attention.arguments import UNBOUNDED, AttentionArgs, Window, checked_options
from xpufuse.ops.attention.dropout import draw_seed
from xpufuse.ops.attention.operator import Attention
from xpufuse.ops.attention.reference import stock_options
from xpufuse.ops.attention.shapes import as_batch, batch_shape, weights_shape
from xpufuse.ops.attention.stock_dropout import draw_kept
from xpufuse.runtime import torch_internals
from xpufuse.runtime.autocast import autocast_all, autocast_dtype
from xpufuse.runtime.backends import backend_for, stock
from xpufuse.runtime.backends.stock_attention import Call, stock_attention
from xpufuse.runtime.choice import announce_declined
from xpufuse.runtime.dispatch import register, route
from xpufuse.runtime.eligibility import any_requires_grad, why_not_plain, why_transformed
from xpufuse.runtime.plans import prepared
from xpufuse.runtime.recorder import setting
from xpufuse.runtime.verdicts.ledger import is_measuring
from xpufuse.switches import switches

NAME = "scaled_dot_product_attention"
DENSE = register(Attention(NAME))
# On a GPU, a window must hide all but one in so many keys for our kernel to be considered.
NARROW_WINDOW, NARROW_WINDOW_ON_TILES = 16, 4
MOST_FEATURES_ON_TILES = 128


@prepared
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    window: Window = None,
) -> Tensor:
    """dropout(softmax(query · keyᵀ · scale + attn_mask)) · value, on [..., heads, tokens, features]

    With `window=w`, query i sees only the keys j with |i - j| < w, and with `window=(left, right)`
    those from i - left to i + right. The mask, `is_causal` and the window all apply together.
    """
    mask = attn_mask
    # A CausalBias has no values, and only PyTorch's function knows it.
    if query.is_nested or (mask is not None and type(mask).__module__ == "torch.nn.attention.bias"):
        if window is not None:
            raise ArgumentError(f"{NAME}: nested tensors and a CausalBias take no window")
        return F.scaled_dot_product_attention(
            query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    return attend_dense(
        Call(query, key, value, mask, dropout_p, is_causal, scale, enable_gqa), window
    )


def attend_dense(call: Call, window: Window = None, is_written_out: bool = False) -> Tensor:
    """`is_written_out` if it stands for a formula, which saves what PyTorch's math path does."""
    query, key, value, mask, dropout_p, is_causal, scale, enable_gqa = call
    query, key, value, mask = autocast_all(query, key, value, mask)
    check_matches(NAME, "key", key, query, x_name="query")
    check_matches(NAME, "value", value, query, x_name="query")
    mask_dtypes = torch.bool, torch.float32, query.dtype
    check_matches(NAME, "attn_mask", mask, query, dtypes=mask_dtypes, x_name="query")
    batch = batch_shape(NAME, query, key, value, mask, enable_gqa)
    options = checked_options(NAME, query, scale, window, is_causal, dropout_p)
    trains, dropout = any_requires_grad((query, key, value, mask)), options["dropout"]
    learns_mask = any_requires_grad((mask,))
    args = AttentionArgs(query, key, value, mask, trains=trains, learns_mask=learns_mask, **options)

    # PyTorch has no call with a window, where a draw for every pair would undo what it saves.
    draws_as_stock = dropout > 0 and window is None
    objection = why_pytorchs(args, draws_as_stock, is_widened=batch is not None)
    is_stock = window is None and not (is_causal and mask is not None)
    if objection and is_stock and (dropout or batch is not None):
        # Any change to the call could lead to another kernel, with other draws and roundings.
        announce_declined(DENSE, objection)
        return stock_attention(Call(query, key, value, mask, dropout, is_causal, scale, enable_gqa))

    if draws_as_stock and not objection:
        kept = draw_kept(query, weights_shape(query, key, enable_gqa), dropout)
        kept = kept if batch is None else kept.expand(*batch, *kept.shape[-2:])
        args = replaced(args, kept=kept.flatten(0, -2))
    elif dropout and not objection:
        args = replaced(args, seed=draw_seed(query))
    if trains and is_stock and not objection:
        unfused = is_written_out or dropout > 0 or batch is not None or takes_math_path(args)
        args = replaced(args, unfused=unfused)
    if batch is None:
        return route(DENSE, args, objection)[0]
    # Autocast would undo as_batch()'s widening.
    is_autocast = autocast_dtype(query) is not None
    with torch.autocast(query.device.type, enabled=False) if is_autocast else nullcontext():
        (out,) = route(DENSE, as_batch(batch, args), objection)
    return out.view(*batch, *out.shape[-2:]).to(query.dtype)


def why_pytorchs(args: AttentionArgs, draws_as_stock: bool, is_widened: bool = False) -> str | None:
    """Decided before routing, so that a compiler sees PyTorch's call, with PyTorch's dropout.

    `draws_as_stock` is whether the call has a dropout whose numbers must be PyTorch's, and
    `is_widened` whether our kernel would get it in fp32.
    """
    query, mask = args.x, args.mask
    if args.learns_mask and not query.is_cpu:
        return "the mask needs a gradient"
    if objection := why_not_plain((query, args.key, args.value, mask), (3,)) or why_transformed():
        return objection
    if not stock.sdpa_uses_matrix_units(query):
        return None
    left, right, keys = args.left, args.right, args.key.shape[-2]
    is_plain = not (is_widened or args.dropout) and query.element_size() == 2
    suits_tiles = is_plain and max(query.shape[-1], args.value.shape[-1]) <= MOST_FEATURES_ON_TILES
    share = NARROW_WINDOW_ON_TILES if suits_tiles else NARROW_WINDOW
    is_narrow = UNBOUNDED not in (left, right) and (left + right + 1) * share <= keys
    is_ours = switches.force_kernels or is_narrow or (suits_tiles and _gets_a_trial(query))
    if not (is_ours or (stock.sdpa_has_gaps(query) and takes_math_path(args))):
        return "PyTorch's kernels use the matrix units"
    if draws_as_stock and not takes_math_path(args):
        return "only PyTorch's kernel knows the numbers that its dropout draws"
    return None


def _gets_a_trial(query: Tensor) -> bool:
    """Whether our kernel would be timed against PyTorch's. A compiler cannot ask."""
    if torch.compiler.is_compiling():
        return False
    backend = backend_for(query.device.type)
    return not isinstance(backend, str) and is_measuring(backend, query)


def takes_math_path(args: AttentionArgs) -> bool:
    """Whether PyTorch is known to have no fused kernel for the call. A compiler cannot ask."""
    if torch.compiler.is_compiling() or not setting(torch_internals.sdpa_settings)[0]:
        return False
    mask, is_causal, grouped = stock_options(args)
    try:
        choice = torch_internals.sdpa_backend(
            *args[:3], mask, args.dropout, is_causal, scale=args.scale, enable_gqa=grouped
        )
    except NotImplementedError:  # The device has no fused kernel at all.
        return True
    return choice == SDPBackend.MATH.value
