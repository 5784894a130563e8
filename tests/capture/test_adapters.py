"""LoRA and QLoRA with PEFT, and quantized layers in optimize()'s graphs."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from judging import DEVICE, Net, kernels_of, on_each_route, results, traces_transformers
from torch import nn

import xpufuse
from xpufuse.llm.quantizers import quantize
from xpufuse.llm.weights import QuantizedWeight
from xpufuse.testing.conformance.tolerance import require_accurate


def quantize_layers(model, kind, *names):
    """Returns a copy that has the same values in plain weights."""
    plain = copy.deepcopy(model)
    for name, layer in model.named_modules():
        if name.endswith(names):
            turned = not isinstance(layer, nn.Linear)
            weight = quantize(layer.weight.t() if turned else layer.weight, kind)
            layer.weight = nn.Parameter(weight.t() if turned else weight, requires_grad=False)
            values = layer.weight.dequantize().contiguous()
            plain.get_submodule(name).weight = nn.Parameter(values, requires_grad=False)
    return plain


def judge(model, plain, x):
    """Returns the optimized model's calls."""
    theirs = results(plain, [x], x.dtype)
    exact = results(copy.deepcopy(plain).double(), [x], torch.float64)

    def check():
        ours = results(model, [x], x.dtype)
        assert ours.keys() == exact.keys()
        for name, result in ours.items():
            if exact[name] is not None:
                require_accurate(name, result, theirs[name], exact[name])

    return on_each_route(xpufuse.optimize(model), check)


def adapted(after):
    def forward(net, x):
        return after(net.base(x), net.up(net.down(x)) * 0.5, x)

    layers = {"down": nn.Linear(64, 8, bias=False), "up": nn.Linear(8, 64, bias=False)}
    return Net(forward, base=nn.Linear(64, 64), **layers).to(DEVICE)


@pytest.mark.parametrize("kind", [None, "nf4"])
@pytest.mark.parametrize(
    ("after", "pattern"),
    [
        (lambda base, term, x: F.silu(base + term) + x, "linear + adapter + silu + add"),
        (lambda base, term, x: (x + (term + base)).tanh(), "linear + adapter + add + tanh"),
        (lambda base, term, x: (base + term) * base, None),
    ],
)
def test_adapter_joins_the_epilogue(graphs, kind, after, pattern):
    model = adapted(after)
    plain = quantize_layers(model, kind, *["base"] * bool(kind))
    calls = judge(model, plain, torch.randn(30, 64, device=DEVICE))
    sites = [node.meta["site"].pattern for node in graphs[0].graph.nodes if "site" in node.meta]
    assert [each for each in sites if "adapter" in each] == [pattern] * bool(pattern)
    assert ("quantized_linear" in kernels_of(calls)) == bool(kind)


@pytest.mark.parametrize("kind", [None, "nf4"])
def test_a_scaled_adapter_joins_in_fp16(graphs, kind):
    model = adapted(lambda base, term, x: base + term + x).half()
    plain = quantize_layers(model, kind, *["base"] * bool(kind))
    judge(model, plain, torch.randn(30, 64, device=DEVICE).half())
    assert sum("adapter" in node.kwargs for node in graphs[0].graph.nodes) == 1


def test_quantized_layers_share_their_input():
    def forward(net, x):
        return net.down(F.silu(net.gate(x)) * net.up(x)) + x, net.q(x), net.k(x)

    names = ("gate", "up", "down", "q", "k")
    model = Net(forward, **{name: nn.Linear(64, 64) for name in names}).to(DEVICE)
    plain, x = quantize_layers(model, "int4", *names), torch.randn(3, 64, device=DEVICE)
    with torch.no_grad(), xpufuse.record() as calls:
        torch.testing.assert_close(xpufuse.optimize(model)(x), plain(x))
    assert [call.operator for call in calls] == [
        f"quantized_{each}linear" for each in ("gated_", "", "multi_")
    ]


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config), ("_proj",)


def gpt2():
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(vocab_size=50, n_embd=64, n_layer=1, n_head=2, **dropouts)
    return transformers.GPT2LMHeadModel(config), ("c_attn", "c_proj", "c_fc")


@pytest.mark.parametrize("optimized", [False, pytest.param(True, marks=traces_transformers)])
@pytest.mark.parametrize("make", [llama, gpt2])
def test_qlora_trains_and_its_adapters_load_in_peft(graphs, tmp_path, make, optimized):
    model, names = make()
    plain = quantize_layers(model.to(DEVICE), "nf4", *names)
    layers = sum(type(each) is QuantizedWeight for each in model.parameters())
    tokens = torch.randint(50, (2, 9), device=DEVICE)

    def train(base, optimized):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=4, target_modules="all-linear", fan_in_fan_out=make is gpt2)
        adapted = peft.get_peft_model(base, config).train()
        adapted = xpufuse.optimize(adapted) if optimized else adapted
        optimizer = torch.optim.SGD(adapted.parameters(), lr=0.5)
        losses = []
        for _ in range(3):
            losses.append(adapted(input_ids=tokens, labels=tokens).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return adapted, torch.stack(losses).detach()

    _, expected = train(copy.deepcopy(plain), False)
    with xpufuse.record() as calls:
        ours, losses = train(model, optimized)
    torch.testing.assert_close(losses, expected)
    assert losses[-1] < losses[0] - 0.01
    assert sum(call.operator == "quantized_linear" for call in calls) == 3 * layers
    fused = [node for each in graphs for node in each.graph.nodes if "adapter" in node.kwargs]
    assert len(fused) == layers * optimized

    ours.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(plain, tmp_path)
    with torch.no_grad():
        torch.testing.assert_close(loaded(input_ids=tokens).logits, ours(input_ids=tokens).logits)


def test_another_compiler_runs_the_kernel():
    layer, x = nn.Linear(64, 24).to(DEVICE), torch.randn(5, 64, device=DEVICE)
    plain = quantize_layers(layer, "int8", "")
    with xpufuse.record() as calls:
        ours = results(torch.compile(layer, backend="aot_eager", fullgraph=True), [x])
    assert kernels_of(calls) == {"quantized_linear", "quantized_linear_backward"}
    torch.testing.assert_close([*ours.values()], [*results(plain, [x]).values()])


def test_switching_between_adapters_captures_each_once(graphs):
    base = nn.Sequential(nn.Linear(64, 64), nn.ReLU()).to(DEVICE)
    quantize_layers(base, "nf4", "0")
    config = peft.LoraConfig(r=4, target_modules=["0"], init_lora_weights=False)
    stock, x = peft.get_peft_model(base, config), torch.randn(30, 64, device=DEVICE)
    stock.add_adapter("other", config)
    model, counts = xpufuse.optimize(copy.deepcopy(stock)), []
    for _ in range(3):
        for name in ("default", "other"):
            for each in (model, stock):
                each.set_adapter(name)
            torch.testing.assert_close(model(x), stock(x))
        with torch.no_grad(), model.disable_adapter(), stock.disable_adapter():
            torch.testing.assert_close(model(x), stock(x))
        counts.append(len(graphs))
    assert counts[0] == counts[-1] >= 3
