"""Outputs and gradients against fp64, over options, dtypes, layouts and the edges of blocks."""

import itertools

import torch

from xpufuse.testing.conformance.cases import ACTIVATIONS, DTYPES, HALF_DTYPES, OPERATORS, PATHS
from xpufuse.testing.conformance.check import Section, Target, named
from xpufuse.testing.conformance.harness import verify
from xpufuse.testing.conformance.problems import ALL_IMAGES, Problem, conv2d, group_norm, linear

section = Section("accuracy")

LAYOUTS = {"contiguous": (), "channels_last": ALL_IMAGES}

MATRICES = {
    "one_row": linear((1, 300), 70),
    "one_input": linear((70, 1), 50),
    "whole_tiles": linear((96, 256), 128),
    "deep": linear((29, 1100), 43),
    "tall": linear((1100, 27), 43),
    "wide": linear((29, 27), 1100),
    "over_256_each_way": linear((263, 259), 261),
    "over_1024_each_way": linear((1031, 1027), 1029),
    "large_output": linear((1500, 33), 1450),
    "large_weight": linear((13, 1450), 1500),
    "wide_weight_gradient": linear((300, 1100), 40),
    "vector": linear((300,), 70),
    "batched": linear((3, 5, 7, 45), 35),
}
IMAGES = {
    "more_tiles_than_filters": conv2d((2, 9, 22, 19), 13, padding=1),
    "fewer_tiles_than_filters": conv2d((1, 21, 7, 6), 150, padding=1),
    "many_channels": conv2d((2, 275, 9, 10), 19, padding=1),
    "many_channels_few_tiles": conv2d((1, 150, 6, 7), 139, padding=1),
    "many_tiles": conv2d((3, 7, 45, 50), 18, padding=1),
    "many_of_everything": conv2d((3, 133, 37, 41), 70, padding=1),
    "many_tiles_more_filters": conv2d((2, 10, 46, 47), 300, padding=1),
    "whole_tiles": conv2d((2, 32, 16, 16), 64, padding=1),
    "stem": conv2d((2, 3, 17, 18), 40, padding=1),
    "head": conv2d((2, 40, 17, 18), 3, padding=1),
    "one_pixel": conv2d((9, 20, 1, 1), 24, padding=1),
    "one_row": conv2d((3, 20, 1, 23), 24, padding=1),
    "one_output_pixel": conv2d((9, 20, 3, 3), 24),
    **{f"padding_{n}": conv2d((2, 11, 10, 13), 17, padding=n) for n in range(4)},
    "uneven_padding": conv2d((2, 11, 10, 13), 17, padding=(3, 0)),
    "same_padding": conv2d((2, 11, 10, 13), 17, padding="same"),
    "valid_padding": conv2d((2, 11, 10, 13), 17, padding="valid"),
    "unbatched": conv2d((11, 10, 13), 17, padding=1),
    "1x1_deep": conv2d((2, 300, 5, 7), 37, (1, 1)),
    "1x1_many_pixels": conv2d((2, 13, 25, 27), 37, (1, 1)),
    "1x1_strided": conv2d((2, 40, 9, 10), 37, (1, 1), stride=2),
    "3x3_strided": conv2d((3, 35, 15, 14), 21, stride=2, padding=1),
    "7x7_strided": conv2d((5, 3, 100, 97), 20, (7, 7), stride=2, padding=3),
    "depthwise_strided": conv2d((3, 117, 19, 35), 117, (5, 5), stride=2, padding=2, groups=117),
    "depthwise_long_rows": conv2d(
        (2, 20, 4, 290), 20, (2, 3), stride=(3, 2), padding=(0, 5), dilation=(1, 4), groups=20
    ),
}
VENDOR_IMAGES = {
    "strided": conv2d((2, 11, 15, 14), 21, stride=(2, 3), padding=1),
    "grouped": conv2d((2, 12, 9, 10), 20, padding=1, groups=4),
    "depthwise": conv2d((2, 21, 9, 10), 21, padding=1, groups=21),
    "dilated": conv2d((2, 11, 13, 14), 21, padding=2, dilation=(2, 3)),
    "5x5": conv2d((2, 7, 11, 12), 21, (5, 5), padding=2),
    "1x3": conv2d((2, 7, 11, 12), 21, (1, 3)),
    "3x3": conv2d((2, 7, 11, 12), 21),
    "strided_1x1_few_channels": conv2d((1, 12, 32, 32), 8, (1, 1), stride=2),
    "padded_1x1": conv2d((2, 7, 11, 12), 21, (1, 1), padding=1),
    "even_filter_same_padding": conv2d((2, 7, 11, 12), 21, (2, 4), padding="same"),
}
GROUPS = {
    "one_group": group_norm((3, 21, 7, 9), 1),
    "a_group_per_channel": group_norm((3, 21, 7, 9), 21),
    "unet": group_norm((2, 96, 16, 16), 8),
    "one_large_image": group_norm((1, 20, 150, 131), 2),
    "many_channels": group_norm((2, 1100, 3, 2), 4),
    "many_samples": group_norm((300, 20, 2, 3), 5),
    "rows": group_norm((9, 70), 2),
    "sequences": group_norm((3, 20, 37), 4),
    "volumes": group_norm((2, 20, 3, 5, 7), 4),
    "large_eps": group_norm((3, 21, 7, 9), 3, eps=0.5),
}
# PyTorch's own 16-bit products are too slow on many CPUs for anything larger.
HALF_SHAPES = {
    **{f"linear_{name}": MATRICES[name] for name in ("deep", "tall", "wide", "over_256_each_way")},
    **{
        f"conv2d_{name}": IMAGES[name].but(channels_last=ALL_IMAGES)
        for name in ("fewer_tiles_than_filters", "many_channels", "many_tiles", "1x1_deep")
    },
    "group_norm": GROUPS["one_large_image"].but(channels_last=ALL_IMAGES),
    "group_norm_contiguous": GROUPS["one_large_image"],
}


@section.check(PATHS, DTYPES, ACTIVATIONS)
def epilogues(target: Target, problem: Problem, dtype: torch.dtype, activation: str | None) -> None:
    problem = problem.but(dtype=dtype, activation=activation)
    verify(target, problem)
    verify(target, problem.without("residual"))


@section.check(MATRICES)
def linear_shapes(target: Target, problem: Problem) -> None:
    verify(target, problem)


@section.check({name: MATRICES[name] for name in ("wide", "large_output", "vector", "batched")})
def linear_vendor_shapes(target: Target, problem: Problem) -> None:
    verify(target, problem.but(vendor=True))


@section.check(IMAGES, LAYOUTS)
def conv2d_shapes(target: Target, problem: Problem, layout: tuple[str, ...]) -> None:
    verify(target, problem.but(channels_last=layout, activation="silu"))


@section.check(LAYOUTS, DTYPES)
def depthwise(target: Target, layout: tuple[str, ...], dtype: torch.dtype) -> None:
    problem = conv2d((3, 51, 7, 9), 51, padding=1, groups=51, channels_last=layout, dtype=dtype)
    verify(target, problem)
    verify(target, problem.but(activation="relu").without("bias", "residual"))


@section.check(VENDOR_IMAGES, LAYOUTS, DTYPES)
def conv2d_vendor_shapes(
    target: Target, problem: Problem, layout: tuple[str, ...], dtype: torch.dtype
) -> None:
    verify(target, problem.but(channels_last=layout, dtype=dtype, activation="silu", vendor=True))


@section.check(GROUPS, LAYOUTS)
def group_norm_shapes(target: Target, problem: Problem, layout: tuple[str, ...]) -> None:
    verify(target, problem.but(channels_last=layout, activation="silu"))


@section.check(HALF_SHAPES, HALF_DTYPES)
def half_precision_shapes(target: Target, problem: Problem, dtype: torch.dtype) -> None:
    verify(target, problem.but(dtype=dtype))


@section.check(named("conv2d", "conv2d_1x1", "conv2d_vendor", "group_norm"))
def mixed_layouts(target: Target, path: str) -> None:
    for choices in itertools.product((False, True), repeat=len(ALL_IMAGES)):
        verify(target, PATHS[path].but(channels_last=[*itertools.compress(ALL_IMAGES, choices)]))


@section.check(OPERATORS)
def positive_data(target: Target, problem: Problem) -> None:
    """Errors that share a sign add up, where those of centred data cancel."""
    problem = problem.with_batch(600)
    verify(target, problem, {n: each.abs() for n, each in problem.sample(target.device).items()})
