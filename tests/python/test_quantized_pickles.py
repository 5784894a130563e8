"""A QuantizedWeight from a file, which may have been damaged."""

import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from xpufuse import ArgumentError
from xpufuse.llm import QuantizedWeight, quantize
from xpufuse.testing.conformance.quantized_problems import Layer

RELEASED = Path(__file__).parents[1] / "llm" / "released" / "int4_state.pt"


def reordered():
    return Layer("int4", 24, 96, 32, shuffled=True).on("cpu")[0]


def through_a_file(value, map_location=None, is_zip=True):
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=is_zip)
    return torch.load(io.BytesIO(file.getvalue()), map_location, weights_only=is_zip)


@pytest.mark.slow
def test_importing_xpufuse_is_enough(tmp_path):
    torch.save({"weight": quantize(torch.ones(4, 64), "nf4")}, tmp_path / "new.pt")
    script = """import sys, torch, xpufuse
for path in sys.argv[1:]:
    state = torch.load(path, weights_only=True)
    assert any(type(each).__name__ == "QuantizedWeight" for each in state.values())
assert not {"transformers", "peft", "torch._dynamo"} & sys.modules.keys()"""
    command = [sys.executable, "-c", script, RELEASED, tmp_path / "new.pt"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("kind", ["int8", "int4", "nf4"])
def test_every_layout_loads(kind, is_zip):
    for columns, size, shuffled in [(1, 7, 0), (40, 7, 0), (40, 64, 0), (96, 32, 1), (100, 96, 1)]:
        weight, values = Layer(kind, 17, columns, size, shuffled=shuffled).on("cpu")
        loaded = through_a_file(weight.t(), is_zip=is_zip)
        assert loaded.dequantize().equal(values.t())
    assert through_a_file(weight, "meta").codes.is_meta


DAMAGE = [
    ("kind", lambda _: "int3", "kind is 'int3'"),
    ("kind", lambda _: "int8", "codes is uint8"),
    ("kind", lambda _: "nf4", "nf4 has no zeros"),
    ("out_features", lambda _: 1 << 20, "codes is uint8"),
    ("out_features", lambda _: 30, r"parts make a floating-point \[30, 96\]"),
    ("in_features", lambda _: -1, "in_features is -1"),
    ("transposed", lambda _: True, r"parts make a floating-point \[96, 24\]"),
    ("group_size", lambda _: 0, "group_size is 0"),
    ("stored_group_size", lambda _: 64, "must be 32"),
    ("codes", lambda codes: codes[:1], "codes is uint8"),
    ("codes", lambda _: None, "codes must be a plain tensor"),
    ("codes", lambda codes: codes[:1].expand_as(codes), "be contiguous"),
    ("scales", torch.Tensor.double, "scales is float64"),
    ("scales", torch.Tensor.to_sparse, "scales must be a plain tensor"),
    ("scales", lambda scales: scales.to("meta"), "with the codes"),
    ("zeros", lambda zeros: torch.full_like(zeros, 16), "zeros has 16"),
    ("order", lambda order: order + 1, "order has 96"),
    ("order", lambda order: order.clamp(max=94), "each of the 96 features once"),
    ("order", lambda _: None, "order must be a plain tensor"),
    ("g_idx", lambda g_idx: g_idx - 1, "g_idx has -1"),
    ("g_idx", lambda g_idx: g_idx.flip(0), "mixes"),
    ("fields", lambda _: torch.Size, "may not set its fields"),
]


@pytest.mark.filterwarnings("ignore:.*[Ss]parse")
@pytest.mark.parametrize(("name", "change", "words"), DAMAGE)
def test_parts_that_do_not_fit_are_refused(name, change, words):
    weight = reordered()
    setattr(weight, name, change(getattr(weight, name)))
    with pytest.raises(ArgumentError, match=words):
        through_a_file(weight)


def test_a_file_that_calls_the_class_is_checked_too():
    class Call:
        def __reduce__(self):
            return QuantizedWeight, (vars(reordered()) | {"out_features": 99}, torch.float32)

    with pytest.raises(ArgumentError, match="codes is uint8"):
        through_a_file(Call())
