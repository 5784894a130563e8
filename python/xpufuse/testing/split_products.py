"""Judges each element of a split product beside the products that feed it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from xpufuse.recording import record
from xpufuse.switches import switches
from xpufuse.testing.conformance.check import require

Product = Callable[[Tensor, Tensor], Tensor]
SHARE_OF_PRODUCTS = 4e-6


def split_kernel() -> str:
    return "split_tiles" if switches.portable_kernels else "split"


def three_passes(product: Product, x: Tensor, weight: Tensor, grad: Tensor) -> Sequence[Tensor]:
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    out = product(x, weight)
    return out.detach(), *torch.autograd.grad(out, (x, weight), grad)


def require_each_right(
    device: str, ours: Product, stock: Product, operands: Sequence[Tensor]
) -> None:
    """The operands are on the CPU, whose fp64 convolution is direct."""
    with record() as calls:
        results = three_passes(ours, *(each.to(device) for each in operands))
    ran = [call.implementation for call in calls]
    require(ran == [split_kernel()] * 2, f"{ran} ran")
    exact = three_passes(stock, *(each.double() for each in operands))
    products = three_passes(stock, *(each.double().abs() for each in operands))
    for result, expected, size in zip(results, exact, products, strict=True):
        found, finite = result.cpu().double(), expected.isfinite()
        torch.testing.assert_close(found[~finite], expected[~finite], equal_nan=True)
        wrong = ~((found - expected).abs() <= SHARE_OF_PRODUCTS * size) & finite
        require(not wrong.any(), f"{wrong.sum()} of {list(found.shape)} are wrong")


def require_short_sums_unsplit(device: str, product: Product, terms: int) -> None:
    """A split value loses its last bit, so only plain fp32 gives it back from an identity."""
    x, _, grad = (each.to(device) for each in matrices(300, terms, terms))
    with record() as calls:
        out, grad_x, _ = three_passes(product, x, torch.eye(terms, device=device), grad)
    ran = [call.implementation for call in calls]
    require(ran == ["split_tiles"] * 2, f"{ran} ran")
    require(torch.equal(out, x) and torch.equal(grad_x, grad), f"{terms} terms lost bits")


def matrices(rows: int, inputs: int, outputs: int) -> list[Tensor]:
    return [torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(rows, outputs)]


def with_opposite_scales(
    sizes: tuple[int, int, int], exponents: Sequence[int], density: float
) -> list[Tensor]:
    """x, a weight and a gradient, whose scales cancel along each of the three sums."""
    rows, inputs, outputs = (
        10 ** (exponent * (2 * torch.rand(size) - 1))
        for size, exponent in zip(sizes, exponents, strict=True)
    )
    x, weight, grad = (each * (torch.rand_like(each) < density) for each in matrices(*sizes))
    return [
        x * rows[:, None] * inputs,
        weight * outputs[:, None] / inputs,
        grad / rows[:, None] / outputs,
    ]
