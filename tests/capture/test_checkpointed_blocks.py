"""A checkpoint inside a block's forward stays inside the block's one graph."""

import copy
from collections import Counter

import pytest
import torch
from judging import Net, refusals, traces_transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import xpufuse


class Scope:
    def __init__(self):
        self.sizes = None


def checkpoints_in(graphs):
    targets = (node.target for each in graphs for node in each.graph.nodes)
    return sum(getattr(each, "__name__", "") == "recomputed" for each in targets)


@pytest.mark.parametrize("is_put_back", [True, False])
def test_its_function_may_set_an_attribute_for_a_while(is_put_back, graphs):
    def scoped(m, x):
        before, m.scope.sizes = m.scope.sizes, [len(x)]
        try:
            return m.layer(x).relu() * m.scope.sizes[0]
        finally:
            m.scope.sizes = before if is_put_back else [*(before or ()), len(x)]

    def trained(model):
        model(torch.ones(3, 4)).sum().backward()
        return model.layer.weight.grad, model.scope.sizes

    model = Net(lambda m, x: checkpoint(scoped, m, x, use_reentrant=False), layer=nn.Linear(4, 4))
    model.scope = Scope()
    expected = trained(copy.deepcopy(model))
    torch.testing.assert_close(trained(xpufuse.optimize(model)), expected)
    assert checkpoints_in(graphs) == is_put_back
    assert bool(refusals(model)) != is_put_back


def test_a_store_that_changed_nothing_at_first_is_not_lost():
    def cleared(m, x):
        m.scope.sizes = None
        return m.layer(x)

    model = Net(lambda m, x: checkpoint(cleared, m, x, use_reentrant=False), layer=nn.Linear(4, 4))
    xpufuse.optimize(model).scope = Scope()
    for sizes in None, [3]:
        model.scope.sizes = sizes
        model(torch.ones(3, 4))
        assert model.scope.sizes is None


@traces_transformers
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("kind", "has_lora"), [("llama", False), ("qwen3", True)])
def test_a_decoders_block_is_one_graph(kind, has_lora, graphs):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 8, "vocab_size": 64}
    counts = {"num_hidden_layers": 8, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, **counts)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if has_lora:
        peft = pytest.importorskip("peft")
        lora = peft.LoraConfig(r=4, lora_dropout=0.25, init_lora_weights=False)
        model = peft.get_peft_model(model, lora)
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    model.enable_input_require_grads()
    tokens = torch.randint(64, (2, 16))

    def gradients():
        torch.manual_seed(1)
        trained = [each for each in model.parameters() if each.requires_grad]
        return torch.autograd.grad(model(tokens, labels=tokens).loss, trained)

    expected = gradients()
    xpufuse.optimize(model)
    with xpufuse.record() as calls:
        torch.testing.assert_close(gradients(), expected)
    assert refusals(model) == ""
    # Older versions put the checkpoint around the block's call.
    is_inside = "__call__" not in vars(transformers.modeling_layers.GradientCheckpointingLayer)
    assert checkpoints_in(graphs) == is_inside
    ran = Counter(call.operator for call in calls if call.implementation != "reference")
    assert ran["scaled_dot_product_attention"] == 16
    assert ran["rms_norm"] == (64 if kind == "qwen3" else 32) + 1


@traces_transformers
def test_a_message_that_is_logged_once_ends_no_graph(graphs, monkeypatch):
    logger, messages = pytest.importorskip("transformers").logging.get_logger(__name__), []
    monkeypatch.setattr(logger, "warning", messages.append)

    def function(m, x):
        x = m.layer(x)
        logger.warning_once("only once")
        return x.relu()

    model = xpufuse.optimize(Net(function, layer=nn.Linear(4, 4)))
    for _ in range(2):
        model(torch.ones(2, 4))
    assert (messages, len(graphs)) == (["only once"], 1)
