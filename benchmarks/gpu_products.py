"""python -m benchmarks.gpu_products: the speed and error of each way to multiply on a GPU."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.table import Table
from torch import Tensor

import xpufuse
from benchmarks.gpu_timing import device_seconds
from xpufuse import functional

SHAPES = ((8192, 4096, 4096), (128, 4096, 4096), (4096, 64, 4096), (512, 65536, 512))


def with_tf32(x: Tensor, weight: Tensor) -> Tensor:
    torch.backends.cuda.matmul.allow_tf32 = True
    out = F.linear(x, weight)
    torch.backends.cuda.matmul.allow_tf32 = False
    return out


def on_tiles(x: Tensor, weight: Tensor) -> Tensor:
    with xpufuse.portable_kernels():
        return functional.linear(x, weight)


def error(linear: Callable[[Tensor, Tensor], Tensor], x: Tensor, weight: Tensor) -> float:
    exact = x.double() @ weight.double().T
    return float((linear(x, weight) - exact).norm() / exact.norm())


def float32_table() -> Table:
    table = Table("fp32, rows × in × out", "Product", "TFLOP/s", "Error", "On positive data")
    for rows, inputs, outputs in SHAPES:
        x, weight = (torch.randn(size, inputs, device="cuda") for size in (rows, outputs))
        for name, linear in {
            "split": functional.linear,
            "split_tiles": on_tiles,
            "SGEMM": F.linear,
            "TF32": with_tf32,
        }.items():
            rate = 2 * rows * inputs * outputs / device_seconds(partial(linear, x, weight))
            errors = error(linear, x, weight), error(linear, x.abs(), weight.abs())
            shape = f"{rows} × {inputs} × {outputs}"
            table.add_row(shape, name, f"{rate / 1e12:.0f}", *(f"{each:.1e}" for each in errors))
    return table


def range_table(side: int = 4096) -> Table:
    """The split product's guard makes some sums again in plain fp32, or all of them."""
    x, weight = torch.randn(2, side, side, device="cuda")
    scales = torch.ones(side, device="cuda")
    scales[::64] = 1e9
    with_infinity = x.clone()
    with_infinity[0, 0] = torch.inf
    table = Table(f"fp32, {side} each way", "split, µs", "split_tiles, µs", "SGEMM, µs")
    for name, operands in {
        "normal data": (x, weight),
        "after GELU, from a spread of 3": (F.gelu(3 * x), weight),
        "one infinity": (with_infinity, weight),
        "features 1e9 larger, and their weights smaller": (x * scales, weight / scales),
    }.items():
        ways = functional.linear, on_tiles, F.linear
        times = (device_seconds(partial(each, *operands)) for each in ways)
        table.add_row(name, *(f"{each * 1e6:.0f}" for each in times))
    return table


def bfloat16_table(side: int = 4096) -> Table:
    x, weight = torch.randn(2, side, side, device="cuda", dtype=torch.bfloat16) / side**0.25
    bias = torch.randn_like(x[0])
    ways = {
        "the product alone": lambda: F.linear(x, weight, bias),
        "cuBLASLt's tanh epilogue": lambda: torch._addmm_activation(
            bias, x, weight.T, use_gelu=True
        ),
        "then our epilogue": lambda: functional.linear(x, weight, bias, activation="gelu"),
        "then PyTorch's gelu": lambda: F.gelu(F.linear(x, weight, bias)),
    }
    table = Table(f"bf16 Linear + GELU, {side} each way", "µs")
    for name, work in ways.items():
        table.add_row(name, f"{device_seconds(work) * 1e6:.0f}")
    return table


def main() -> None:
    Console().print(torch.cuda.get_device_name(), float32_table(), range_table(), bfloat16_table())


if __name__ == "__main__":
    main()
