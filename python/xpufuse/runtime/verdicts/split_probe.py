"""Checks the arithmetic of fp32 products that are made from 16-bit ones.

They rely on how a matrix unit rounds and on its keeping fp16's subnormals, and ordinary data would
show neither. A unit that truncates has a bias on positive data. One that flushes loses the values
far below a row's largest, which matters where the other operand makes up for them.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from xpufuse.runtime.backends import Backend
from xpufuse.runtime.backends.gpu import SPLIT_KERNELS
from xpufuse.runtime.verdicts.accuracy import Inconclusive
from xpufuse.runtime.verdicts.verdict import Verdict

ROWS, TERMS = 128, 512
# An element's error, as a share of the sum of its products' magnitudes.
WORST_SHARE = 4e-6
# The same for the root mean square on positive data: the accuracy rule's floor.
TYPICAL_SHARE = 1e-6
# Each has a product of its own, since the guard on range may redo a whole tile for one row.
SPANS = 8, 11, 13, 15, 17, 20, 24, 30


def is_split(kernel: str | None) -> bool:
    return kernel in (*SPLIT_KERNELS, "tf32+split")


def probe(backend: Backend, device: torch.device, is_timed: bool) -> Verdict:
    """A trial that times nothing."""
    worst, repeats = 0.0, _repeats(backend, torch.empty(1, device=device))
    for data, left, right in _operands():
        exact = left.double() @ right.double().T  # No product is negative.
        left, right = (each.to(device).repeat(repeats, 1) for each in (left, right))
        for name, out in _products(backend, left, right):
            shares = (out[-ROWS:, -ROWS:].cpu().double() - exact).abs() / exact
            most, typical = float(shares.max()), float(shares.square().mean().sqrt())
            if not (most <= WORST_SHARE and (typical <= TYPICAL_SHARE or data != "positive data")):
                errors = f"{typical:.2g} of its products, and up to {most:.2g}"
                return Verdict("wrong", f"on {data}, the error of {name} is {errors}")
            worst = max(worst, most)
    return Verdict("ours", f"the worst error is {worst:.2g} of an element's products")


def _repeats(backend: Backend, like: Tensor) -> int:
    """How often to repeat the rows, since a back end may split only large products."""
    for repeats in 1, 2, 4, 8, 16:
        rows = ROWS * repeats
        if is_split(backend.plan("linear", like, torch.float32, rows, TERMS, rows)[0]):
            return repeats
    raise Inconclusive("the probe's products would not be split")


def _operands() -> Iterator[tuple[str, Tensor, Tensor]]:
    generator = torch.Generator().manual_seed(0)
    left, right = torch.rand(2, ROWS, TERMS, generator=generator, dtype=torch.float32) + 0.5
    yield "positive data", left, right
    is_large = torch.arange(TERMS) % 16 == 0
    for span in SPANS:
        data = f"values that span 2^-{span}"
        spread = left.where(is_large, left * 2.0**-span)
        making_up = right.where(~is_large, right * 2.0**-span)
        yield data, spread, making_up
        yield data, making_up, spread


def _products(backend: Backend, left: Tensor, right: Tensor) -> Iterator[tuple[str, Tensor]]:
    """left · rightᵀ from each of a linear layer's three products."""
    kernels, out = backend.on(left), left.new_empty(len(left), len(right))
    kernels.linear_forward(left, right, {}, out)
    yield "the output", out
    tall = right.T.contiguous()
    kernels.linear_backward(torch.ones_like(out), tall, dict(grad_out=left), grad_x=out)
    yield "the input's gradient", out
    grad = dict(grad_out=left.T.contiguous())
    kernels.linear_backward(tall, torch.ones_like(out), grad, grad_weight=out)
    yield "the weight's gradient", out
