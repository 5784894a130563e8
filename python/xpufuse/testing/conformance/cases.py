"""The axes that checks share."""

import torch

from xpufuse.testing.conformance.check import named
from xpufuse.testing.conformance.problems import (
    ALL_IMAGES,
    STOCK_ACTIVATIONS,
    conv2d,
    group_norm,
    linear,
)

DTYPES = named(torch.float32, torch.bfloat16, torch.float16)
HALF_DTYPES = named(torch.bfloat16, torch.float16)
ACTIVATIONS = named(*STOCK_ACTIVATIONS)

# A small problem for each way through the library. No size is a multiple of a tile or a vector.
PATHS = {
    "linear": linear((37, 45), 35),
    "linear_vendor": linear((37, 45), 35, vendor=True),
    "conv2d": conv2d((3, 19, 7, 9), 21, padding=1, channels_last=ALL_IMAGES),
    "conv2d_contiguous": conv2d((3, 19, 7, 9), 21, padding=1),
    "conv2d_1x1": conv2d((3, 19, 7, 9), 21, (1, 1), channels_last=ALL_IMAGES),
    "conv2d_vendor": conv2d(
        (3, 18, 9, 11), 21, stride=2, padding=1, groups=3, channels_last=ALL_IMAGES, vendor=True
    ),
    "conv2d_vendor_contiguous": conv2d((3, 5, 9, 11), 21, (5, 5), padding=1, vendor=True),
    "group_norm": group_norm((3, 21, 7, 9), 3, channels_last=ALL_IMAGES),
    "group_norm_contiguous": group_norm((3, 21, 7, 9), 3),
}
OPERATORS = {name: PATHS[name] for name in ("linear", "conv2d", "group_norm")}
PRODUCTS = {name: each for name, each in PATHS.items() if each.operator != "group_norm"}
NORMS = {name: each for name, each in PATHS.items() if each.operator == "group_norm"}
