"""When attention runs on the matrix tiles, and what only a device graph can ask of it."""

from functools import partial

import pytest
import torch

import xpufuse
from xpufuse.functional import paged_attention, scaled_dot_product_attention, varlen_attention

pytestmark = pytest.mark.usefixtures("hopper")


def random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def who_runs(function, *arguments, **options):
    with xpufuse.record() as calls:
        function(*arguments, **options)
    return calls[-1].implementation


def test_pytorch_keeps_what_it_does_faster():
    dense = [random(2, 4, 512, 64)] * 3
    assert who_runs(scaled_dot_product_attention, *dense, is_causal=True) == "reference"
    long, starts = [random(8192, 32, 128)] * 3, torch.tensor([0, 8192])
    assert who_runs(varlen_attention, *long, starts, starts) == "reference"


def test_windows_and_sequences_are_ours():
    dense = [random(2, 4, 512, 64)] * 3
    found = who_runs(scaled_dot_product_attention, *dense, is_causal=True, window=128)
    packed, starts = [random(2048, 16, 128)] * 3, torch.tensor([0, 700, 2048])
    assert found == who_runs(varlen_attention, *packed, starts, starts) == "matrix_tiles"


def test_bad_tables_are_clamped():
    """A capture cannot check them."""
    query, cache = random(50, 4, 64), random(6, 2, 16, 64)
    blocks, lengths, starts = (
        torch.tensor(each, device="cuda") for each in ([[0, 5], [5, 0]], [32, 32], [0, 1, 50])
    )
    call = partial(paged_attention, query, cache, cache, blocks, lengths, starts)
    assert who_runs(call) == "matrix_tiles"
    expected = call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = call()
    blocks.copy_(torch.tensor([[-7, 2**40], [6, -1]]))
    lengths.fill_(2**31)
    starts.copy_(torch.tensor([-3, 1, 99]))
    graph.replay()
    assert torch.equal(out, expected)
