"""How a case is judged. Nothing here depends on how our results have turned out."""

import math
from collections.abc import Sequence

from torch import Tensor

from xpufuse.testing.conformance.check import require
from xpufuse.testing.conformance.problems import Tensors
from xpufuse.testing.conformance.tolerance import (
    ELEMENT_DEVIATIONS,
    Results,
    Three,
    in_fp64,
    require_accurate,
)

# The error of a handful of numbers is luck, for PyTorch as for us. So L2 errors are measured over
# as many draws of a case's values as give its smallest result this many elements, up to a limit.
POOLED_ELEMENTS = 256
MOST_DRAWS = 32


def draws_for(sizes: Sequence[int]) -> int:
    """For a case whose results have these numbers of elements."""
    fewest = min((size for size in sizes if size), default=POOLED_ELEMENTS)
    return min(math.ceil(POOLED_ELEMENTS / fewest), MOST_DRAWS)


def judge(draws: Sequence[Results], nearby_errors: Tensors, floor: float) -> None:
    """The accuracy rule, with the L2 errors of all the draws, and the elements of the first.

    `nearby_errors` are PyTorch's largest, on inputs that are a rounding away from the first draw's.
    """
    first, *others = draws
    for name, (ours, stock, exact) in first.items():
        if name in nearby_errors and ours.shape == stock.shape and exact.any():
            ours = _judged_where_steep(name, (ours, stock, exact), nearby_errors[name], floor)
        require_accurate(name, ours, stock, exact, floor, [each[name] for each in others])


def _judged_where_steep(name: str, three: Three, nearby_error: Tensor, floor: float) -> Tensor:
    """An element is steep if twice PyTorch's error nearby is more than the rule would allow it.

    Such elements are held to that instead. Returns ours, with PyTorch's values in their places.
    """
    ours, stock, exact = three
    own_errors = (in_fp64(stock) - exact).abs()
    least = floor if stock.element_size() > 2 else 0
    whole = max(2 * float(own_errors.norm() / exact.norm()), least)
    usual = ELEMENT_DEVIATIONS * whole * (exact.abs() + exact.square().mean().sqrt())
    allowed = 2 * nearby_error.maximum(own_errors)
    is_steep = (allowed > usual) & allowed.isfinite()

    is_wrong = is_steep & ~((in_fp64(ours) - exact).abs() <= allowed)
    require(
        not is_wrong.any(),
        f"{name} is off by more than twice PyTorch's error nearby at {is_wrong.nonzero().tolist()}",
    )
    return ours.where(~is_steep.to(ours.device), stock.to(ours.dtype))
