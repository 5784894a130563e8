"""Asks each back end what it would run, and rewrites the table in docs/operators.md.

python tests/docs/support_table.py
"""

import re
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch
from planned_backends import DTYPES, ROOT, gpu_backends

import xpufuse
from xpufuse import functional as X
from xpufuse import llm, optim, recording
from xpufuse.runtime import backends
from xpufuse.runtime.backends.cpu import CpuBackend
from xpufuse.testing.conformance import sections

PAGE = ROOT / "docs/operators.md"
TABLE = re.compile(r"^\| Large calls of .*?\n(?=\n)", re.MULTILINE | re.DOTALL)

MATRIX, IMAGES, HEADS = (4096, 4096), (32, 128, 32, 32), (4, 16, 2048, 64)
TOKENS, CACHE, STARTS = (8192, 16, 64), (128, 16, 64, 64), torch.arange(5) * 2048
FUSED = {"activation": "silu"}


def _quantized(new):
    return llm.quantize(torch.ones(256, 256), "int4").to(new(1).device)


def _paged(new):
    tables, lengths = torch.arange(128).view(4, 32), STARTS.diff()
    X.paged_attention(new(4, 16, 64), new(*CACHE), new(*CACHE), tables, lengths)


def _step(kind):
    def step(new):
        # The optimizers read their tensors in C++, so these cannot be meta tensors.
        parameter = torch.zeros(8, dtype=new(1).dtype, requires_grad=True)
        parameter.grad = torch.zeros_like(parameter)
        kind([parameter], lr=0.1).step()

    return step


# The questions, without their answers. `new(*sizes)` makes a tensor on the device, in the dtype.
CALLS = {
    "`linear`": lambda new: X.linear(new(*MATRIX), new(*MATRIX), **FUSED),
    "`multi_linear`": lambda new: X.multi_linear(new(*MATRIX), [new(*MATRIX)] * 3),
    "`gated_linear`": lambda new: X.gated_linear(*[new(*MATRIX)] * 3),
    "`gated_mlp`": lambda new: X.gated_mlp(*[new(*MATRIX)] * 4),
    "`matmul`, batched": lambda new: X.matmul(new(*HEADS), new(*HEADS).mT, **FUSED),
    "`conv1d`": lambda new: X.conv1d(new(32, 128, 1024), new(128, 128, 3), **FUSED),
    "`conv2d`, 3×3": lambda new: X.conv2d(new(*IMAGES), new(128, 128, 3, 3), **FUSED),
    "`conv2d`, 1×1": lambda new: X.conv2d(new(*IMAGES), new(128, 128, 1, 1), **FUSED),
    "`conv2d`, other filters": lambda new: X.conv2d(new(*IMAGES), new(128, 128, 5, 5), **FUSED),
    "`conv2d`, depthwise": lambda new: X.conv2d(
        new(*IMAGES), new(128, 1, 3, 3), groups=128, **FUSED
    ),
    "`conv2d`, other groups": lambda new: X.conv2d(
        new(*IMAGES), new(128, 32, 3, 3), groups=4, **FUSED
    ),
    "`conv3d`": lambda new: X.conv3d(new(*IMAGES, 8), new(128, 128, 3, 3, 3), **FUSED),
    "`pointwise`": lambda new: X.pointwise(new(*MATRIX), [("mul", 2), ("tanh",)]),
    "`group_norm`": lambda new: X.group_norm(new(*IMAGES), 32, **FUSED),
    "`batch_norm`": lambda new: X.batch_norm(new(*IMAGES), None, None, training=True, **FUSED),
    "`layer_norm`": lambda new: X.layer_norm(new(*MATRIX), MATRIX[1:]),
    "`rms_norm`": lambda new: X.rms_norm(new(*MATRIX), MATRIX[1:]),
    **{label: call for section in sections() for label, call in section.support.items()},
    "`rotary_embedding`": lambda new: X.rotary_embedding(new(*HEADS), *[new(*HEADS[2:])] * 2),
    "`embedding`": lambda new: X.embedding(new(8).long(), new(*MATRIX)),
    "`cross_entropy`": lambda new: X.cross_entropy(new(*MATRIX), new(4096).long()),
    "`linear_cross_entropy`": lambda new: X.linear_cross_entropy(
        new(*MATRIX), new(*MATRIX), new(4096).long()
    ),
    "`scaled_dot_product_attention`": lambda new: X.scaled_dot_product_attention(
        *[new(*HEADS)] * 3
    ),
    "The same, in a narrow window": lambda new: X.scaled_dot_product_attention(
        *[new(*HEADS)] * 3, is_causal=True, window=64
    ),
    "`varlen_attention`": lambda new: X.varlen_attention(*[new(*TOKENS)] * 3, STARTS, STARTS),
    "`paged_attention`, one token each": _paged,
    "`write_paged_cache`": lambda new: X.write_paged_cache(
        *[new(5, 16, 64)] * 2, new(*CACHE), new(*CACHE), torch.arange(5)
    ),
    "`quantized_linear`": lambda new: X.quantized_linear(new(4096, 256), _quantized(new)),
    "The same, one row": lambda new: X.quantized_linear(new(1, 256), _quantized(new)),
    "`quantized_multi_linear`, one row": lambda new: X.quantized_multi_linear(
        new(1, 256), [_quantized(new)] * 3
    ),
    "`quantized_gated_linear`, one row": lambda new: X.quantized_gated_linear(
        new(1, 256), *[_quantized(new)] * 2
    ),
    **{f"`optim.{each.__name__}`": _step(each) for each in (optim.SGD, optim.Adam, optim.AdamW)},
}


def table():
    with tempfile.TemporaryDirectory() as folder:
        columns = {"CPU": CpuBackend(), **gpu_backends(Path(folder))}
    rows = [
        [label, *(_cell(backend, call) for backend in columns.values())]
        for label, call in CALLS.items()
    ]
    # Neighbours with the same answers share a row.
    merged = rows[:1]
    for label, *cells in rows[1:]:
        if cells == merged[-1][1:] and label[-1] == merged[-1][0][-1] == "`":
            merged[-1][0] += f", {label}"
        else:
            merged.append([label, *cells])
    lines = [f"| {' | '.join(row)} |\n" for row in (["Large calls of", *columns], *merged)]
    return "".join([lines[0], "|---" * (len(columns) + 1) + "|\n", *lines[1:]])


def _cell(backend, call):
    dtypes = defaultdict(list)
    for name, dtype in DTYPES.items():
        kernel = _first_choice(backend, call, dtype)
        dtypes["PyTorch" if kernel == "reference" else f"`{kernel}`"].append(name)
    if len(dtypes) == 1:
        return next(iter(dtypes))
    return "<br>".join(f"{', '.join(names)}: {kernel}" for kernel, names in dtypes.items())


class _Chosen(Exception):
    """A choice is announced before anything runs, so the call can end there."""


def _first_choice(backend, call, dtype):
    is_cpu = isinstance(backend, CpuBackend)
    device, chosen = "cpu" if is_cpu else "meta", []

    def stop(announced):
        chosen.append(announced.implementation)
        raise _Chosen

    with (
        mock.patch.dict(backends.loaded, {device: backend, "cpu": backend}),
        mock.patch.dict(recording.listeners, {"table": stop}),
        # What a CPU declines depends on the processor, and the page must not.
        xpufuse.force_kernels(is_cpu),
        xpufuse.measure_kernels(False),
        suppress(_Chosen),
    ):
        call(lambda *sizes: torch.empty(sizes, dtype=dtype, device=device))
    return chosen[0]


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(lambda _: table(), PAGE.read_text("utf-8")), "utf-8")
