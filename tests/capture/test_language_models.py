"""A deep stack's cache, output layer and loss, which lie outside its blocks' one graph."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from judging import DEVICE, Net, explained, fused, kernels_of, on_each_route, traces_transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import xpufuse
from xpufuse.capture import dynamo
from xpufuse.errors import ArgumentError
from xpufuse.testing.conformance.tolerance import require_accurate

VOCABULARY = 40
# An older Dynamo must see two blocks before it lets their number vary.
SPARE_GRAPHS = (0, 1) if torch.__version__ < "2.16" else (0,)


def gradients(model, run):
    model.zero_grad()
    out = run(model)
    out[0].backward()
    grads = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    return out, torch.cat(grads)


def judge(model, run, **options):
    """Returns our output, stock's, and the operators whose kernels ran."""
    stock, stock_grads = gradients(copy.deepcopy(model.to(DEVICE)), run)
    exact, exact_grads = gradients(copy.deepcopy(model).double(), run)
    xpufuse.optimize(model, **options)
    outputs = []

    def check():
        ours, grads = gradients(model, run)
        require_accurate("loss", ours[0], stock[0], exact[0])
        require_accurate("gradients", grads, stock_grads, exact_grads)
        outputs.append(ours)

    calls = on_each_route(model, check)
    return outputs[-1], stock, kernels_of(calls)


@pytest.fixture
def tokens():
    return torch.randint(3, VOCABULARY, (2, 12)).to(DEVICE)


@pytest.fixture
def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 6}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes, **heads)
    return transformers.LlamaForCausalLM(config).to(DEVICE).train()


def cache_of(out):
    return next(each for each in out.values() if hasattr(each, "layers"))


@pytest.mark.parametrize("keep_logits", [True, False])
@traces_transformers
def test_llama_as_it_comes(llama, tokens, keep_logits, graphs):
    ours, stock, kernels = judge(llama, lambda m: m(tokens, labels=tokens), keep_logits=keep_logits)
    loss = "cross_entropy" if keep_logits else "linear_cross_entropy"
    assert {"rms_norm", "rotary_embedding", "multi_linear", "gated_mlp", loss} <= kernels
    # The block, the last norm and the output layer.
    assert len(graphs) - (2 + keep_logits) in SPARE_GRAPHS
    if keep_logits:
        assert type(ours.logits) is torch.Tensor
        torch.testing.assert_close(ours.logits, stock.logits)
    else:
        assert ours.logits is None
    for layer, expected in zip(cache_of(ours).layers, cache_of(stock).layers, strict=True):
        torch.testing.assert_close((layer.keys, layer.values), (expected.keys, expected.values))


def test_logits_come_back_without_labels_and_in_eval(llama, tokens):
    expected = llama(tokens).logits
    xpufuse.optimize(llama, keep_logits=False)
    for logits in (llama(tokens).logits, llama.eval()(tokens, labels=tokens).logits):
        assert type(logits) is torch.Tensor
        assert logits.requires_grad
        torch.testing.assert_close(logits, expected)


def test_under_autocast_the_results_are_rounded_once(llama, tokens, graphs):
    with torch.autocast(DEVICE, torch.bfloat16):
        stock, stock_grads = gradients(llama, lambda m: m(tokens, labels=tokens, use_cache=False))
    _, exact = gradients(copy.deepcopy(llama).double(), lambda m: m(tokens, labels=tokens))
    xpufuse.optimize(llama, dtype=torch.bfloat16, keep_logits=False)
    ours, grads = gradients(llama, lambda m: m(tokens, labels=tokens, use_cache=False))
    assert ours.loss.dtype == stock.loss.dtype
    require_accurate("gradients", grads, stock_grads, exact)
    dtypes = [node.kwargs["dtype"] for node in graphs[0].graph.nodes if "dtype" in node.kwargs]
    assert dtypes == [torch.bfloat16] * 4


@traces_transformers
def test_other_sizes_are_captured_once_with_the_same_parts(llama, graphs):
    xpufuse.optimize(llama, keep_logits=False)
    found = []
    for shape in ((2, 12), (3, 7), (4, 9)):
        tokens = torch.randint(3, VOCABULARY, shape).to(DEVICE)
        found.append(fused(explained(llama, tokens, labels=tokens)))
    assert len(graphs) - 4 in SPARE_GRAPHS
    assert found[0] == found[1] == found[2]
    patterns = set(found[0])
    assert {"add + rms_norm", "multi_linear of 3", "gated_mlp + silu + add"} <= patterns


def loss_of(logits, tokens):
    return F.cross_entropy(logits.reshape(-1, VOCABULARY), tokens.flatten())


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def written_through_a_view(logits, tokens):
    rows = logits.view(-1, VOCABULARY)
    logits[..., 0] = -5
    return F.cross_entropy(rows, tokens.flatten())


def written_after_a_copy(logits, tokens):
    scaled = logits * 2
    logits[..., 0] = -5
    return loss_of(scaled, tokens)


def chosen(logits, tokens):
    return logits.log_softmax(-1).gather(-1, tokens.unsqueeze(-1)).squeeze(-1)


OTHER_USES = {
    "capped twice": lambda logits, tokens: loss_of(logits.tanh().tanh(), tokens),
    "negated": lambda logits, tokens: loss_of(logits * -2, tokens),
    "divided by a tensor": lambda logits, tokens: loss_of(
        logits / logits.new_ones(()).exp(), tokens
    ),
    "capped and smoothed": lambda logits, tokens: F.cross_entropy(
        logits.tanh().flatten(0, 1), tokens.flatten(), label_smoothing=0.1
    ),
    "gathered raw": lambda logits, tokens: logits.gather(-1, tokens[..., None]).square().sum(),
    "gathered": lambda logits, tokens: chosen(logits, tokens).sum(),
    "normalized over tokens": lambda logits, tokens: (
        logits.log_softmax(1).gather(-1, tokens[..., None]).sum()
    ),
    "scaled after the softmax": lambda logits, tokens: (
        (logits.log_softmax(-1) * 2).gather(-1, tokens[..., None]).sum()
    ),
    "a Function after a formula": lambda logits, tokens: (
        Doubled.apply((3 * (logits / 2).tanh()).log_softmax(-1)).square().mean()
    ),
    "written after a copy": written_after_a_copy,
    "read as well": lambda logits, tokens: loss_of(logits, tokens) + logits.logsumexp(-1).mean(),
    "fewer classes": lambda logits, tokens: F.cross_entropy(logits[0, :, :20], tokens[0] // 2),
    "classes first": lambda logits, tokens: F.cross_entropy(logits.transpose(1, 2), tokens),
    "weighted": lambda logits, tokens: F.cross_entropy(
        logits.flatten(0, 1), tokens.flatten(), logits.new_ones(VOCABULARY).cumsum(0)
    ),
    "a Function": lambda logits, tokens: loss_of(Doubled.apply(logits.flatten(0, 1)), tokens),
    "checkpointed": lambda logits, tokens: checkpoint(loss_of, logits, tokens, use_reentrant=False),
    "written through a view": written_through_a_view,
}


def with_loss(loss):
    def forward(m, tokens):
        m.logits = m.head(m.embedding(tokens))
        return loss(m.logits, tokens), m.logits

    return Net(forward, embedding=nn.Embedding(VOCABULARY, 8), head=nn.Linear(8, VOCABULARY))


@pytest.mark.parametrize("use", OTHER_USES)
def test_logits_that_have_another_use_are_kept(use, tokens):
    ours, stock, _ = judge(with_loss(OTHER_USES[use]), lambda m: m(tokens), keep_logits=False)
    assert type(ours[1]) is torch.Tensor
    torch.testing.assert_close(ours[1], stock[1])


def test_logits_that_were_not_kept_say_so(tokens):
    model = with_loss(loss_of)
    ours, _, kernels = judge(model, lambda m: m(tokens), keep_logits=False)
    assert ours[1] is None
    assert "linear_cross_entropy" in kernels
    with pytest.raises(ArgumentError, match="keep_logits is False"):
        model.logits.argmax(-1)


def test_stored_logits_are_never_made_from_later_weights(tokens):
    def stores(loss):
        inner = with_loss(loss)
        return xpufuse.optimize(
            Net(lambda m, x: m.inner(x)[0], inner=inner).to(DEVICE), keep_logits=False
        )

    spent, gathered = stores(loss_of), stores(lambda logits, x: chosen(logits, x).sum())
    with torch.no_grad():
        expected = F.linear(gathered.inner.embedding(tokens), *gathered.inner.head.parameters())
    for model in (spent, gathered):
        model(tokens).backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
    torch.testing.assert_close(gathered.inner.logits + 0, expected)
    with pytest.raises(ArgumentError, match="keep_logits is False"):
        spent.inner.logits.argmax(-1)


def test_what_is_made_of_the_logits_beside_the_loss_comes_back(tokens):
    def forward(m, tokens):
        logits = m.head(m.embedding(tokens))
        return loss_of(logits, tokens), logits / 2

    model = Net(forward, embedding=nn.Embedding(VOCABULARY, 8), head=nn.Linear(8, VOCABULARY))
    ours, stock, _ = judge(model, lambda m: m(tokens), keep_logits=False)
    torch.testing.assert_close(ours[1], stock[1])


def preference_loss(logits, tokens):
    rewards = chosen(logits[:, :-1].float() / 0.7, tokens[:, 1:]).sum(-1)
    return -F.logsigmoid(0.1 * (rewards[0] - rewards[1]))


def capped_loss(logits, tokens, reduction):
    labels = tokens.masked_fill(tokens % 3 == 0, 1).flatten()
    logits = 1.5 * torch.tanh(logits * 0.5 / 0.75)
    losses = F.cross_entropy(logits.flatten(0, 1), labels, ignore_index=1, reduction=reduction)
    return losses.square().sum()


# Each with the operator that it becomes.
FORMULAS = {
    "scaled": (lambda logits, tokens: loss_of(logits / 3, tokens), "linear_cross_entropy"),
    "capped mean": (partial(capped_loss, reduction="mean"), "linear_log_probs"),
    "capped rows": (partial(capped_loss, reduction="none"), "linear_log_probs"),
    "preference": (preference_loss, "linear_log_probs"),
    "several classes": (
        lambda logits, tokens: torch.gather(
            F.log_softmax(logits, dim=2), dim=2, index=torch.stack([tokens, tokens // 2], -1)
        ).sum(),
        "linear_log_probs",
    ),
}


@pytest.mark.parametrize("is_a_module", [True, False])
@pytest.mark.parametrize("formula", FORMULAS)
def test_a_formula_of_the_logits_does_without_them(formula, is_a_module, tokens):
    """An output layer that is no module is found in the graph."""
    loss, operator = FORMULAS[formula]

    def forward(m, tokens):
        x = m.embedding(tokens)
        return (loss(m.head(x) if is_a_module else F.linear(x, m.embedding.weight), tokens),)

    head = {"head": nn.Linear(8, VOCABULARY)} if is_a_module else {}
    model = Net(forward, embedding=nn.Embedding(VOCABULARY, 8), **head)
    _, _, kernels = judge(model, lambda m: m(tokens), keep_logits=False)
    assert operator in kernels
    assert "linear" not in kernels


def test_a_negative_index_is_refused_as_gather_refuses_it(tokens):
    model = with_loss(lambda logits, tokens: chosen(logits, torch.full_like(tokens, -100)))
    with pytest.raises(RuntimeError, match="-100"):
        xpufuse.optimize(model, keep_logits=False)(tokens.cpu())


@pytest.mark.parametrize(
    ("name", "options", "operator"),
    [
        ("Gemma2", {"final_logit_softcapping": 0.5, "head_dim": 8}, "linear_log_probs"),
        ("Cohere", {"logit_scale": 0.3}, "linear_cross_entropy"),
        ("Granite", {"logits_scaling": 3.0}, "linear_cross_entropy"),
    ],
)
@traces_transformers
def test_models_that_scale_or_cap_their_logits_drop_them(name, options, operator, tokens):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = getattr(transformers, f"{name}Config")(
        vocab_size=VOCABULARY, eos_token_id=2, bos_token_id=1, **sizes, **heads, **options
    )
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    ours, _, kernels = judge(
        model, lambda m: m(tokens, labels=tokens, use_cache=False), keep_logits=False
    )
    assert ours.logits is None
    assert operator in kernels


class Cache:
    def __init__(self):
        self.stored = {}

    def get_seq_length(self, number):
        return self.stored[number].size(1) if number in self.stored else 0

    def update(self, key, value, number):
        self.stored[number] = torch.cat([self.stored.get(number, key[:, :0]), key], 1)
        return self.stored[number], self.stored[number]


class Block(nn.Module):
    def __init__(self, number, reads_cache):
        super().__init__()
        self.number, self.reads_cache = number, reads_cache
        self.layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(8)))

    def forward(self, x, cache):
        key, _ = cache.update(self.layers(x), x, self.number)
        return x + key.sum(1, keepdim=True) * (len(cache.stored) if self.reads_cache else 1)


@pytest.mark.parametrize(
    ("numbers", "reads_cache"), [(range(5), False), (range(3), True), ((0, 0, 0), False)]
)
def test_a_block_gets_what_its_cache_would_give(numbers, reads_cache, graphs):
    def forward(m, x):
        cache, x = Cache(), m.first(x.to(m.first.weight))
        for block in m.blocks:
            x = block(x, cache)
        return x.square().sum(), cache.stored

    x = torch.randn(2, 3, 8)
    blocks = nn.ModuleList(Block(each, reads_cache) for each in numbers)
    model = Net(forward, first=nn.Linear(8, 8), blocks=blocks)
    ours, stock, _ = judge(model, lambda m: m(x))
    torch.testing.assert_close(ours[1], stock[1])
    assert len(graphs) <= 3


class KeysAndValues(Cache):
    def update(self, key, value, number):
        self.stored[number] = key.clone(), value.clone()
        return self.stored[number]

    def get_seq_length(self, number):
        return int(number in self.stored)


class PostNormBlock(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number, self.norm = number, nn.LayerNorm(8)
        self.projections = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x, cache):
        query, key, value = (each(x) for each in self.projections)
        key, value = cache.update(key, value, self.number)
        return self.norm(x + F.scaled_dot_product_attention(query, key, value))


@pytest.mark.skipif(not dynamo.HAS_FREE_NUMBERS, reason="blocks with a cache run in parts")
def test_projections_share_a_call_and_the_cache_has_their_gradients(graphs):
    def forward(m, x):
        cache, x = KeysAndValues(), m.first(x.to(m.first.weight))
        for block in m.blocks:
            x = block(x, cache)
        return (x[..., 0].sum() + sum((key * value).sum() for key, value in cache.stored.values()),)

    x = torch.randn(2, 3, 8)
    model = Net(forward, first=nn.Linear(8, 8), blocks=nn.ModuleList(map(PostNormBlock, range(6))))
    judge(model, lambda m: m(x))
    assert fused(explained(model, x)).count("multi_linear of 3") == 6


@traces_transformers
def test_a_warm_call_changes_none_of_dynamos_settings(llama, tokens, monkeypatch):
    xpufuse.optimize(llama)
    expected = llama(tokens, labels=tokens).loss
    monkeypatch.setattr(dynamo, "configured", lambda settings: pytest.fail(str(settings)))
    assert torch.equal(llama(tokens, labels=tokens).loss, expected)
