"""The guard on shared memory remembers its verdicts, and is never wrong for it."""

import random

import pytest
import torch
from judging import DEVICE, Net, explained, fused
from torch.fx import Graph

import xpufuse
from xpufuse.capture.aliasing import AliasGuard
from xpufuse.graph import effects


def doubled_before_a_count(m, x):
    doubled = m.seen * 2
    m.count.add_(1)
    return doubled + x


def test_a_buffer_may_come_to_share_memory():
    model = Net(doubled_before_a_count)
    for name in ("seen", "count"):
        model.register_buffer(name, torch.ones(2, device=DEVICE))
    x = torch.zeros(2, device=DEVICE)
    xpufuse.optimize(model)
    assert fused(explained(model, x)) == ["pointwise + mul + add"]
    assert fused(explained(model, model.count[:])) == []
    model.seen.data = model.count.data
    assert fused(explained(model, x)) == []
    assert model(x).tolist() == [2, 2]


def guard_for(names, written):
    graph = Graph()
    inputs = [graph.placeholder(name) for name in names]
    for node in inputs:
        node.meta["example_value"] = torch.empty(2)
    for at in written:
        graph.call_method("relu_", (inputs[at],)).meta = dict(inputs[at].meta)
    effects.annotate(graph)
    return AliasGuard(graph, fallback=None)


def test_random_placements():
    dice = random.Random(0)
    array = torch.zeros(12).numpy()
    # Storages that lie apart, overlap, and start at one address, each with two views.
    spans = [(0, 3), (3, 6), (6, 9), (9, 12), (2, 5), (0, 6)]
    views = [(span, torch.from_numpy(array[slice(*span)])) for span in spans]
    views = [(span, whole[at : at + 2]) for span, whole in views for at in (0, 1)]
    verdicts = []
    for _ in range(40):
        names = [dice.choice(["l_buffers_", "l_parameters_", "x"]) + str(at) for at in range(3)]
        written = dice.sample(range(3), dice.randint(1, 2))
        guard, chosen = guard_for(names, written), dice.sample(views, 3)
        for _ in range(60):
            chosen[dice.randrange(3)] = dice.choice(views)
            places, tensors = zip(*chosen, strict=True)
            pairs = [(places[one], places[at]) for one in written for at in range(3) if at != one]
            verdicts.append(all(a[1] <= b[0] or b[1] <= a[0] for a, b in pairs))
            assert guard.holds(tensors) == verdicts[-1], (names, written, places)
    assert 100 < sum(verdicts) < len(verdicts) - 100


def test_an_error_leaves_no_mode_on_in_the_graph_for_shared_memory():
    def function(m, x, y, index):
        x.add_(1)
        with torch.autocast("cpu"):
            return y[index]

    model, x = xpufuse.optimize(Net(function)), torch.ones(2)
    model(x, torch.ones(2), torch.tensor([1]))
    with pytest.raises(IndexError):
        model(x, x.detach(), torch.tensor([2]))
    assert not torch.is_autocast_enabled("cpu")
