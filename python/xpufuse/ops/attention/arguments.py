"""The arguments that dense, variable-length and paged attention share."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from xpufuse.ops.arguments import as_float, refusal

# A number of keys, the query's own included, or how far a query sees to its (left, right).
Window = int | tuple[int | None, int | None] | None

UNBOUNDED = -1


class AttentionArgs(NamedTuple):
    """Dense tensors are [..., heads, tokens, features], and the others [tokens, heads, features].

    With block tables, key and value are caches.
    """

    x: Tensor  # The query.
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    slopes: Tensor | None = None
    # Dropout's mask follows from a seed, or is given as bits. With neither, PyTorch draws it.
    seed: Tensor | None = None
    kept: Tensor | None = None
    query_starts: Tensor | None = None
    key_starts: Tensor | None = None
    context_lengths: Tensor | None = None
    block_tables: Tensor | None = None
    scale: float = 1.0
    left: int = UNBOUNDED
    right: int = UNBOUNDED
    softcap: float = 0.0
    dropout: float = 0.0
    trains: bool = False
    unfused: bool = False  # Whether PyTorch is known to take its math path.
    learns_mask: bool = False

    @property
    def is_dense(self) -> bool:
        return self.key_starts is None and self.block_tables is None


def checked_options(
    operator: str, query: Tensor, scale: float | None, window: Window, is_causal: bool, p: float
) -> dict[str, Any]:
    """The fields of AttentionArgs that every kind of call sets. `p` is its dropout's."""
    if not 0 <= p <= 1:
        raise refusal(operator, "dropout_p", p, "be from 0 to 1")
    scale = 1 / math.sqrt(query.shape[-1] or 1) if scale is None else as_float(scale)
    left, right = _reach(operator, (None, None) if window is None else window)
    return dict(scale=scale, left=left, right=0 if is_causal else right, dropout=float(p))


def _reach(operator: str, window: Window) -> tuple[int, int]:
    """How many keys a query sees before and after its own."""
    if isinstance(window, (tuple, list)) and len(window) == 2:
        left, right = [UNBOUNDED if side is None else side for side in window]
        if isinstance(left, int) and isinstance(right, int) and min(left, right) >= UNBOUNDED:
            return left, right
    elif isinstance(window, int) and not isinstance(window, bool) and window >= 1:
        return window - 1, window - 1
    pair = "a pair (left, right) of distances, with None or -1 for no bound"
    raise refusal(operator, "window", window, f"be a positive number of keys, or {pair}")
