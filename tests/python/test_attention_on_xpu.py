"""Who computes attention on an Intel GPU. CPU tensors pretend to be on one."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

import xpufuse
from xpufuse.functional import scaled_dot_product_attention
from xpufuse.ops.attention import dense
from xpufuse.ops.attention.arguments import AttentionArgs
from xpufuse.runtime import torch_internals
from xpufuse.runtime.plans import forget_plans

FUSED = [SDPBackend.OVERRIDEABLE, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


@pytest.fixture
def pytorch_would_take(monkeypatch):
    """Sets PyTorch's answer, and returns the questions that it is then asked."""
    monkeypatch.setattr(torch.Tensor, "is_xpu", True)

    def answer_with(answer):
        questions = []

        def choice(*arguments, **options):
            questions.append((arguments, options))
            if answer is None:
                raise NotImplementedError
            return answer.value

        monkeypatch.setattr(torch_internals, "sdpa_backend", choice)
        forget_plans()
        return questions

    yield answer_with
    forget_plans()


def who_runs(queries=128, **options):
    query, key = torch.randn(2, 4, queries, 32), torch.randn(2, 4, 128, 32)
    with xpufuse.record() as calls:
        scaled_dot_product_attention(query, key, key, **options)
    (call,) = calls
    return call.implementation


@pytest.mark.parametrize("kernel", FUSED)
def test_a_fused_kernel_is_left_its_work(pytorch_would_take, kernel):
    pytorch_would_take(kernel)
    assert who_runs() == who_runs(queries=1) == who_runs(window=64) == "reference"
    assert who_runs(dropout_p=0.1) == "reference"


@pytest.mark.parametrize("answer", [SDPBackend.MATH, None], ids=["math", "no_choice"])
def test_the_math_path_is_replaced(pytorch_would_take, answer):
    pytorch_would_take(answer)
    assert who_runs() == who_runs(dropout_p=0.1) == "tiled"
    assert who_runs(queries=1) == "decoding"


def test_forced_kernels_and_narrow_windows_are_ours(pytorch_would_take):
    pytorch_would_take(SDPBackend.OVERRIDEABLE)
    assert who_runs(window=4) == "tiled"
    with xpufuse.force_kernels():
        assert who_runs() == "tiled"
        assert who_runs(dropout_p=0.1) == "reference", "its numbers cannot be had"


def test_pytorch_is_asked_about_the_very_call(pytorch_would_take):
    query, key = torch.randn(2, 4, 128, 32, requires_grad=True), torch.randn(2, 2, 128, 32)
    mask = torch.randn(128, 128)
    options = {"scale": 0.5, "enable_gqa": True}
    pytorch_would_take(SDPBackend.OVERRIDEABLE)
    out = scaled_dot_product_attention(query, key, key, mask, **options)
    assert torch.equal(out, F.scaled_dot_product_attention(query, key, key, mask, **options))

    questions = pytorch_would_take(SDPBackend.MATH)
    out = scaled_dot_product_attention(query, key, key, mask, **options)
    assert out.grad_fn.next_functions[0][0].name().startswith("xpufuse::")
    assert questions[0] == ((query, key, key, mask, 0.0, False), options)


def test_16_bits_are_offered_where_a_trial_would_decide(pytorch_would_take, monkeypatch):
    pytorch_would_take(SDPBackend.OVERRIDEABLE)
    half = torch.randn(2, 4, 128, 32).half()

    def is_offered(x, **options):
        return dense.why_pytorchs(AttentionArgs(x, x, x, **options), False) is None

    assert not is_offered(half)
    assert is_offered(half, left=31, right=0) and not is_offered(half.float(), left=31, right=0)
    monkeypatch.setattr(dense, "is_measuring", lambda *_: True)
    assert is_offered(half)
    assert not is_offered(half.float()) and not is_offered(half, dropout=0.1)
    assert not is_offered(half.repeat(1, 1, 1, 5))
