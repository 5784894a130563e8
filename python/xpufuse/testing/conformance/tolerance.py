"""The accuracy rule."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from xpufuse.testing.conformance.check import require

# The relative L2 error that an fp32 result may have however accurate PyTorch is.
FP32_FLOOR = 1e-6
WINOGRAD_FLOOR = 5e-6
# An L2 error is a root mean square. Rounding noise of the allowed size stays within this many of
# them in every element, where one wrong element among millions does not.
ELEMENT_DEVIATIONS = 6
# The error that an fp32 element may have, as a share of its products' magnitudes, summed.
FP32_SHARE_OF_PRODUCTS = 2e-5

# A result: ours, PyTorch's, and PyTorch's in fp64.
Three = tuple[Tensor, Tensor, Tensor]
Results = dict[str, Three]


def in_fp64(tensor: Tensor) -> Tensor:
    """On the CPU, since some GPUs have no fp64."""
    return tensor.detach().cpu().double().contiguous()


def require_accurate(
    name: str,
    ours: Tensor,
    stock: Tensor,
    exact: Tensor,
    floor: float = FP32_FLOOR,
    others: Sequence[Three] = (),
) -> None:
    """At most twice the relative L2 error of PyTorch's `stock`, or in fp32 `floor` if larger.

    `others` are the same result from other random values, which count towards both L2 errors.
    """
    require(
        (ours.shape, ours.dtype, ours.device) == (stock.shape, stock.dtype, stock.device),
        f"{name} is {_describe(ours)} but PyTorch's is {_describe(stock)}",
    )
    if exact.numel() == 0:
        return
    found, theirs, true = (
        in_fp64(torch.stack(side)) for side in zip((ours, stock, exact), *others, strict=True)
    )
    size = float(true.norm())
    if size == 0:
        require(not found.any(), f"{name} should be all zeros")
        return

    errors, own_errors = (found - true).abs_(), (theirs - true).abs_()
    error, own = float(errors.norm()) / size, float(own_errors.norm()) / size
    require(math.isfinite(own), f"{name}: PyTorch's result is not finite, so it sets no bar")
    allowed = 2 * own if ours.element_size() == 2 else max(2 * own, floor)
    require(
        error <= allowed,
        f"{name}: relative L2 error {error:.3g} exceeds {allowed:.3g} (PyTorch's is {own:.3g})",
    )

    # A small element may be a difference of typical ones, and then it has their error.
    typical = size / math.sqrt(true.numel())
    noise = ELEMENT_DEVIATIONS * allowed * (true[0].abs() + typical)
    # The rule holds for an element too: PyTorch's large 16-bit weights also lose small steps.
    excess = errors[0] - torch.maximum(noise, 2 * own_errors[0])
    if excess.max() > 0:
        raise AssertionError(_describe_worst(name, excess, (ours, stock, exact)))


def require_elementwise(
    name: str, ours: Tensor, stock: Tensor, exact: Tensor, products: Tensor
) -> None:
    """Each element is as near to `exact`, or else to PyTorch's, as its own `products` allow.

    Those are the magnitudes of its terms, summed. So an element without any is exactly zero, and
    one with only positive terms is positive. An infinity or a NaN must be the same one.
    """
    limits = torch.finfo(ours.dtype)
    share = max(FP32_SHARE_OF_PRODUCTS, limits.eps)
    allowed = share * products + limits.smallest_normal * (products > 0)
    found = in_fp64(ours)
    right = torch.zeros_like(found, dtype=torch.bool)
    for true in (exact, in_fp64(stock)):
        right |= ((found - true).abs() <= allowed) | (found == true) | found.isnan() & true.isnan()
    if not right.all():
        excess = ((found - exact).abs() / allowed).nan_to_num(math.inf).masked_fill(right, 0)
        worst = _describe_worst(name, excess, (ours, stock, exact))
        raise AssertionError(f"{worst}, and {int((~right).sum())} elements are wrong in all")


def require_all_accurate(
    results: Results, floor: float = FP32_FLOOR, others: Sequence[Results] = ()
) -> None:
    for name, three in results.items():
        require_accurate(name, *three, floor, [each[name] for each in others])


def require_identical(name: str, actual: Tensor, expected: Tensor) -> None:
    require(
        actual.shape == expected.shape and actual.dtype == expected.dtype,
        f"{name} is {_describe(actual)} but should be {_describe(expected)}",
    )
    differing = int((actual != expected).sum())
    require(differing == 0, f"{name} differs in {differing} of {actual.numel()} elements")


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"


def _describe_worst(name: str, excess: Tensor, result: Three) -> str:
    index = tuple(int(each) for each in torch.unravel_index(excess.argmax(), excess.shape))
    ours, stock, exact = (f"{float(each[index]):.9g}" for each in result)
    return f"{name}{list(index)} is {ours} but should be {exact} (PyTorch's is {stock})"
