"""A quantized matrix as the kernels read it. include/xpufuse/quantized_matrix.h has the layout."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xpufuse.runtime.layout import dense_or_none
from xpufuse.runtime.verdicts.samples import Sampler

BITS = {"int8": 8, "int4": 4, "nf4": 4}
PANEL_ROWS = 16
# A group is a whole number of these runs of columns, and so is a stored row.
RUN_COLUMNS = 32
_WORD_BYTES = 4

# Quantiles of the normal distribution, as the QLoRA paper lists them.
NF4_LEVELS = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)


def middle_code(kind: str) -> int:
    """The code of 0 where there are no zero points."""
    return NF4_LEVELS.index(0.0) if kind == "nf4" else 1 << (BITS[kind] - 1)


class QuantizedMatrix(NamedTuple):
    """The fields of the C++ struct."""

    kind: str
    rows: int
    columns: int
    group_size: int
    codes: Tensor  # uint8 [panels, words, 16 · 4]
    scales: Tensor  # [panels, groups, 16]
    zeros: Tensor | None  # uint8, like the scales

    def dense(self) -> "QuantizedMatrix":
        """For a kernel, which takes the codes and zeros as plain memory."""
        kind, rows, columns, group_size, codes, scales, zeros = self
        tensors = codes.contiguous(), scales.contiguous(), dense_or_none(zeros)
        return QuantizedMatrix(kind, rows, columns, group_size, *tensors)

    def sample(self, draw: Sampler) -> "QuantizedMatrix":
        """With made-up tensors for its sizes, whose products with a normal x are about 1."""
        bits, panels = BITS[self.kind], -(-self.rows // PANEL_ROWS)
        words = -(-self.columns // RUN_COLUMNS) * RUN_COLUMNS * bits // (8 * _WORD_BYTES)
        tables = panels, -(-self.columns // self.group_size), PANEL_ROWS
        scale = (1 if self.kind == "nf4" else 2 ** (1 - bits)) / self.columns**0.5
        return self._replace(
            codes=draw.integers((panels, words, PANEL_ROWS * _WORD_BYTES), 256, torch.uint8),
            scales=draw.like(self.scales, tables, scale, positive=True),
            zeros=None if self.zeros is None else draw.integers(tables, 1 << bits, torch.uint8),
        )

    def unpacked_codes(self, rows: Tensor | None = None) -> Tensor:
        words = from_panels(self.codes.unflatten(2, (PANEL_ROWS, _WORD_BYTES)), self.rows, rows)
        if BITS[self.kind] == 4:
            words = torch.cat((words & 15, words >> 4), 2)
        return words.flatten(1)[:, : self.columns]

    def dequantize(self, rows: Tensor | None = None) -> Tensor:
        """In fp32, with PyTorch's operators: every row, or those that a vector lists."""
        codes = self.unpacked_codes(rows)

        def by_column(table: Tensor) -> Tensor:
            by_group = from_panels(table, self.rows, rows).float()
            return by_group.repeat_interleave(self.group_size, 1)[:, : self.columns]

        if self.kind == "nf4":
            levels = torch.tensor(NF4_LEVELS, dtype=torch.float32, device=codes.device)[codes.int()]
        else:
            zeros = middle_code(self.kind) if self.zeros is None else by_column(self.zeros)
            levels = codes.float() - zeros
        return levels * by_column(self.scales)


def to_panels(table: Tensor) -> Tensor:
    """[rows, n, ...] as [panels, n, 16, ...], padded with zeros."""
    padded = F.pad(table, (0, 0) * (table.dim() - 1) + (0, -len(table) % PANEL_ROWS))
    return torch.unflatten(padded, 0, (-1, PANEL_ROWS)).transpose(1, 2).contiguous().detach()


def from_panels(panels: Tensor, count: int, rows: Tensor | None = None) -> Tensor:
    """The inverse: the first `count` rows, or those that a vector lists."""
    if rows is None:
        return panels.transpose(1, 2).flatten(0, 1)[:count]
    return panels[rows // PANEL_ROWS, :, rows % PANEL_ROWS]


def pack_codes(codes: Tensor, kind: str) -> Tensor:
    """Of uint8 [rows, columns]."""
    words = F.pad(codes, (0, -codes.shape[1] % RUN_COLUMNS)).unflatten(1, (-1, _WORD_BYTES))
    if BITS[kind] == 4:
        words = words[:, 0::2].add(words[:, 1::2], alpha=16)
    # Whole words move several times faster than their bytes.
    return to_panels(words.contiguous().view(torch.int32)).view(torch.uint8).flatten(2).detach()
