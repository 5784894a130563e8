"""python -m benchmarks.quantized_linear: decoding beside memory bandwidth, and prefill beside the
unquantized product. With --tiles, a GPU's kernel on matrix tiles beside the other routes."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated

import torch
import torch.nn.functional as F
import typer
from torch import Tensor

import xpufuse
from benchmarks.gpu_timing import device_seconds
from benchmarks.harness import Case, measure, passes
from xpufuse.llm.weights import QuantizedWeight
from xpufuse.ops.quantized import slices
from xpufuse.ops.quantized.linear import quantized_linear
from xpufuse.ops.quantized.matrix import BITS
from xpufuse.runtime.backends import backend_for

# Input and output features.
DECODED = [(576, 49152), (4096, 4096), (4096, 14336)]
DECODED_ON_GPUS = [(8192, 28672), (28672, 8192)]
# With the rows first.
PREFILLED = [(32, 1536, 576), (128, 576, 1536), (512, 2048, 2048)]
PREFILLED_ON_GPUS = [
    (128, 4096, 14336),
    (512, 4096, 4096),
    (2048, 4096, 14336),
    (2048, 8192, 28672),
]
ON_TILES = [(16, 4096, 14336), (64, 4096, 4096), *PREFILLED_ON_GPUS]
# Copies of a weight are read in turn, until this much lies between two readings of the same one.
BEYOND_CACHES = 256 << 20


def random_weight(kind: str, inner: int, outer: int, group_size: int, like: Tensor) -> Tensor:
    integers = partial(torch.randint, 1 << BITS[kind], dtype=torch.uint8, device=like.device)
    codes, table = integers((outer, inner)), (outer, math.ceil(inner / group_size))
    options = {"group_size": group_size, "dtype": like.dtype}
    if kind == "nf4":
        absmax = torch.rand(math.ceil(outer * inner / group_size), device=like.device)
        return QuantizedWeight.from_nf4(codes, absmax / inner**0.5, **options)
    scales = (torch.rand(table, device=like.device) / inner).half()
    zeros = integers(table) if kind == "int4" else None
    return QuantizedWeight.from_integers(codes, scales, zeros, bits=BITS[kind], **options)


def in_turn(work: Callable[[Tensor], object], first: Tensor, size: int) -> tuple[Callable, int]:
    """The work on each of enough copies, and their number."""
    copies = [first, *(first.clone() for _ in range(BEYOND_CACHES // size))]
    return lambda: [work(each) for each in copies], len(copies)


def seconds_of(case: Case, device: str, seconds: float) -> tuple[float, float]:
    if device.startswith("cuda"):
        return device_seconds(case.ours), device_seconds(case.theirs)
    return measure(case, device, seconds)[:2]


def bandwidth(device: str, seconds: float) -> float:
    """Bytes a second: the better of a sum, and of a copy's reading and writing together."""
    source, target = torch.ones(2, BEYOND_CACHES // 4, device=device)
    times = seconds_of(Case("", source.sum, partial(target.copy_, source)), device, seconds)
    return source.nbytes * max(1 / times[0], 2 / times[1])


def decoding(weight: QuantizedWeight, x: Tensor, peak: float, seconds: float) -> str:
    plain = torch.randn(weight.shape, dtype=x.dtype, device=x.device)
    ours, count = in_turn(partial(quantized_linear, x), weight, weight.stored_bytes)
    theirs, their_count = in_turn(partial(F.linear, x), plain, plain.nbytes)
    times = seconds_of(Case("", ours, theirs), x.device.type, seconds)
    own, other = times[0] / count, times[1] / their_count
    rate = weight.stored_bytes / own
    return (
        f"{own * 1e6:>8.0f} µs {rate / 1e9:>7.1f} GB/s {rate / peak:>4.0%} of bandwidth, "
        f"{other / own:.2f}× PyTorch's unquantized product"
    )


def prefill(weight: QuantizedWeight, x: Tensor, seconds: float) -> Iterator[str]:
    ours = partial(quantized_linear, weight=weight)
    if x.is_cuda:
        own = device_seconds(partial(ours, x))
        other = device_seconds(partial(F.linear, x, weight.dequantize()))
        yield f", on the device alone {own * 1e6:.0f} µs, {own / other:.2f} of PyTorch's"
    for name, product in (("PyTorch's", F.linear), ("ours", xpufuse.functional.linear)):
        for case in passes("", ours, partial(product, weight=weight.dequantize()), [x]):
            timing = measure(case, x.device.type, seconds)
            yield f"{case.name} {1 / timing.speedup:.2f} of {name}"


def on_tiles(weight: QuantizedWeight, x: Tensor, seconds: float) -> Iterator[str]:
    backend, plain = backend_for(x.device.type), weight.dequantize()
    y, grad_x = F.linear(x, plain), torch.empty_like(x)

    def time(work: Callable[[Tensor], object], first: Tensor = weight) -> float:
        turns, count = in_turn(work, first, plain.nbytes if first is plain else weight.stored_bytes)
        if x.is_cuda:
            return device_seconds(turns, repeats=2) / count
        return measure(Case("", turns, turns), x.device.type, seconds).ours / count

    def forward(each: Tensor) -> None:
        backend.on(x).quantized_linear_forward(x, each.fields(), None, {}, y)

    def backward(each: Tensor) -> None:
        backend.on(x).quantized_linear_backward(y, each.fields(), None, grad_x)

    def dequantized(given: Tensor, out: Tensor, each: Tensor) -> None:
        slices.multiply(backend, given, each.fields(), None, out, backward=out is grad_x)

    for name, ours, given, out, theirs in (
        ("forward", forward, x, y, partial(F.linear, x)),
        ("backward", backward, y, grad_x, y.mm),
    ):
        with xpufuse.portable_kernels():
            own = time(ours)
        yield (
            f"{name} {own * 1e6:>5.0f} µs, {own / time(partial(dequantized, given, out)):.2f} of "
            f"dequantizing first, {own / time(theirs, plain):.2f} of PyTorch's"
        )


def main(
    kind: Annotated[list[str] | None, typer.Option(help=", ".join(BITS))] = None,
    device: str = "cpu",
    group_size: int = 64,
    rows: Annotated[int, typer.Option(help="Of x, when decoding.")] = 1,
    seconds: Annotated[float, typer.Option(help="How long to time each case.")] = 0.3,
    tiles: Annotated[bool, typer.Option(help="Time only the kernel on matrix tiles.")] = False,
) -> None:
    if unknown := {*(kind or ())} - {*BITS}:
        raise typer.BadParameter(f"unknown kind: {', '.join(sorted(unknown))}")
    on_gpu = device != "cpu"
    if tiles and not on_gpu:
        raise typer.BadParameter("--tiles needs a GPU as --device")
    random = partial(torch.randn, device=device, dtype=torch.float16 if on_gpu else torch.float32)
    peak = bandwidth(device, seconds)
    print(f"{xpufuse.backend_info(device)}, {random(1).dtype}: {peak / 1e9:.1f} GB/s")
    for name in kind or BITS:
        if tiles:
            for many, inner, outer in ON_TILES:
                x = random(many, inner)
                results = on_tiles(random_weight(name, inner, outer, group_size, x), x, seconds)
                print(f"{name} {f'{many}×{inner}→{outer}':<16} {'; '.join(results)}")
            continue
        for inner, outer in DECODED + DECODED_ON_GPUS * on_gpu:
            x = random(rows, inner)
            result = decoding(random_weight(name, inner, outer, group_size, x), x, peak, seconds)
            print(f"{name} {f'{rows}×{inner}→{outer}':<16} {result}")
        for many, inner, outer in PREFILLED_ON_GPUS if on_gpu else PREFILLED:
            x = random(many, inner)
            results = prefill(random_weight(name, inner, outer, group_size, x), x, seconds)
            print(
                f"{name} {f'{many}×{inner}→{outer}':<16} time beside unquantized{''.join(results)}"
            )


if __name__ == "__main__":
    typer.run(main)
