"""The losses in a CUDA graph, and the memory that a head takes."""

import pytest
import torch

import xpufuse
from xpufuse.functional import cross_entropy, linear_cross_entropy, linear_log_probs

LOSSES = {
    "logits": lambda x, weight, labels: cross_entropy(x @ weight.T, labels),
    "head": lambda x, weight, labels: linear_cross_entropy(x, weight, labels, chunk_rows=128),
    "log_probs": lambda *given: -linear_log_probs(*given, chunk_classes=256).log_probs.mean(),
}


def sample(rows, features, classes, dtype):
    torch.manual_seed(0)
    x, weight = (
        torch.randn(size, features, device="cuda", dtype=dtype).div(4).requires_grad_()
        for size in (rows, classes)
    )
    return x, weight, torch.randint(classes, (rows,), device="cuda")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", LOSSES)
def test_a_graph_replays_with_new_labels(target, name, dtype):
    x, weight, labels = sample(300, 64, 1000, dtype)

    def step():
        with xpufuse.record() as calls:
            loss = LOSSES[name](x, weight, labels)
            results = loss.detach(), *torch.autograd.grad(loss, (x, weight))
        assert [call.backend for call in calls] == ["cuda"] * 2
        return results

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    labels[::3] = -100
    graph.replay()
    torch.testing.assert_close(replayed, step())

    labels[1] = 1000
    graph.replay()
    assert replayed[0].isnan()
    with pytest.raises(IndexError, match=r"\[1000\] at rows \[1\]"):
        step()


@pytest.mark.parametrize(
    "loss", [linear_cross_entropy, lambda *given: linear_log_probs(*given)[0].sum()]
)
def test_a_head_holds_one_chunk_of_logits(target, loss):
    x, weight, labels = sample(16384, 64, 16384, torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss(x, weight, labels).backward()
    all_the_logits = 16384 * 16384 * 2
    assert torch.cuda.max_memory_allocated() - before < all_the_logits / 3
