"""Files that an earlier release wrote give the results that it gave."""

from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

from xpufuse import llm

RELEASED = Path(__file__).parent / "released"
EXPECTED = load_file(RELEASED / "expected.safetensors")


@pytest.mark.parametrize("name", ["int8", "int4", "nf4"])
def test_a_checkpoint(name):
    model = llm.load(RELEASED / name, torch.float32)
    assert_close(model(EXPECTED["tokens"]).logits, EXPECTED[name])


def test_a_state_dict():
    config = transformers.AutoConfig.from_pretrained(RELEASED / "int4")
    model = llm.optimize(transformers.LlamaForCausalLM(config).eval(), weights="int4")
    model.load_state_dict(torch.load(RELEASED / "int4_state.pt", weights_only=True))
    assert_close(model(EXPECTED["tokens"]).logits, EXPECTED["int4_state.pt"])


def test_a_pickled_layer():
    layer = torch.load(RELEASED / "nf4_layer.pt", weights_only=False)
    assert_close(layer(EXPECTED["x"].repeat(1, 4)), EXPECTED["nf4_layer.pt"])
