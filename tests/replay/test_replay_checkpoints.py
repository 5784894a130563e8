"""Activation checkpoints of both kinds, around a captured call and inside one."""

from functools import partial

import pytest
import torch
from comparing import DEVICE, STEPS, Subject, assert_replayed, compare, counting, explained
from test_replay_memory import pooled_bytes
from torch import nn
from torch.utils import checkpoint as checkpoints
from training import (
    CONVNET,
    DROPOUT,
    ROWS,
    STACK,
    WIDTH,
    Stack,
    batch,
    descend,
    error_of,
    gradients,
    images,
    loss_of,
    subject_of,
    train,
)

import xpufuse

checkpoint = partial(checkpoints.checkpoint, use_reentrant=False)

pytestmark = pytest.mark.skipif(
    torch.__version__ < "2.8", reason="PyTorch does not say whose the saved-tensor hooks are"
)


def steps(model, call=checkpoint, count=STEPS, make=None):
    for _ in range(count):
        model.zero_grad()
        x = make() if make else batch(requires_grad=True)
        out = call(model, x)
        loss_of(out).backward()
        descend(model)
        yield out, x.grad, gradients(model), torch.rand(3, device=DEVICE)


def assert_all_replayed(counts, segments=1, count=STEPS):
    """From the third step on: a first pass, and in backward a recomputation and a backward pass."""
    replays = segments * (count - 2)
    assert counts == {"recordings": 3 * segments, "forward": replays, "backward": 2 * replays}


@pytest.mark.parametrize(
    "options", [{"use_reentrant": True}, {}, {"preserve_rng_state": False}], ids=str
)
def test_around_a_call(options):
    assert_all_replayed(compare(DROPOUT, partial(steps, call=partial(checkpoint, **options))))


def _inside(net, x):
    hidden = net.before(x)
    return net.after(checkpoint(lambda y: nn.functional.dropout(net.inside(y)), hidden) + hidden)


def test_inside_a_graph():
    counts = compare(subject_of(_inside, "before", "inside", "after"), train)
    assert counts == {"recordings": 7, "forward": 3 * (STEPS - 2), "backward": 4 * (STEPS - 2)}


@pytest.mark.parametrize("stops_early", [True, False])
def test_several_segments_and_other_code_in_one_checkpoint(stops_early):
    def script(first, second):
        def both(_, x):
            return second(first(x).sin() * x).cos()

        def call(models, x):
            with checkpoints.set_checkpoint_early_stop(stops_early):
                return checkpoint(both, models, x)

        return steps(nn.ModuleList([first, second]), call)

    assert_all_replayed(compare(DROPOUT, script, STACK), segments=2)


@pytest.mark.parametrize(("outer", "inner"), [(False, False), (False, True), (True, False)])
def test_nested(outer, inner):
    def script(first, second):
        def both(x):
            return second(checkpoint(first, x.sin(), use_reentrant=inner))

        def call(_, x):
            return checkpoint(both, x, use_reentrant=outer)

        return steps(nn.ModuleList([first, second]), call)

    assert_replayed(compare(DROPOUT, script, STACK))


@pytest.mark.parametrize("between", ["dropped", "switched off", "recorded"])
def test_the_recomputation_follows_its_first_pass(between):
    def script(model):
        yield from steps(model, count=0 if between == "recorded" else 4)
        x = batch(requires_grad=True)
        out = checkpoint(model, x)
        if between == "dropped":
            xpufuse.empty_cache()
        for _ in range(4 * (between == "recorded")):
            loss_of(checkpoint(model, batch(requires_grad=True))).backward()
        model.zero_grad()
        with xpufuse.replay(False) if between == "switched off" else torch.enable_grad():
            loss_of(out).backward()
        yield out, x.grad, gradients(model)

    forward = 2 if between == "recorded" else 3
    assert compare(DROPOUT, script) == {"recordings": 3, "forward": forward, "backward": 4}


def test_backward_twice_and_in_part():
    def script(model):
        for _ in range(5):
            model.zero_grad()
            x = batch(requires_grad=True)
            loss = loss_of(checkpoint(model, checkpoint(model, x)))
            yield torch.autograd.grad(loss, x, retain_graph=True)
            loss.backward()
            yield gradients(model), error_of(loss.backward)

    assert_replayed(compare(DROPOUT, script))


@pytest.mark.parametrize("is_dropped", [False, True])
def test_second_derivatives(is_dropped):
    def script(model):
        yield from steps(model, count=4)
        for _ in range(2):
            model.zero_grad()
            x = batch(requires_grad=True)
            loss = loss_of(checkpoint(model, checkpoint(model, x)))
            if is_dropped:
                xpufuse.empty_cache()
            (slope,) = torch.autograd.grad(loss, x, create_graph=True)
            (loss + slope.square().sum()).backward()
            yield slope, x.grad, gradients(model)

    assert compare(DROPOUT.fresh(), script)["forward"] >= 4


def test_a_gradient_that_is_taken_inside_the_checkpoint():
    def with_slope(model, x):
        out = model(x)
        return out * torch.autograd.grad(out.sum(), x, retain_graph=True)[0]

    assert_replayed(compare(STACK, partial(steps, call=partial(checkpoint, with_slope))))


@pytest.mark.filterwarnings("ignore::xpufuse.FallbackWarning")
def test_a_selective_checkpoint_sees_each_operator():
    products = [torch.ops.aten.mm.default]

    def script(model):
        yield from steps(model, count=4)
        contexts = partial(checkpoints.create_selective_checkpoint_contexts, products)
        yield from steps(model, partial(checkpoint, context_fn=contexts), count=4)

    assert_all_replayed(compare(DROPOUT, script), count=4)


@pytest.mark.parametrize("is_inside", [False, True])
def test_with_other_hooks(is_inside):
    """Those around a checkpoint see only its inputs. Those inside it see all that is saved."""

    def offloaded(function, *args):
        with torch.autograd.graph.save_on_cpu():
            return function(*args)

    call = partial(checkpoint, offloaded) if is_inside else partial(offloaded, checkpoint)
    counts = compare(DROPOUT, partial(steps, call=call))
    assert counts["backward"] == (0 if is_inside else 2 * (STEPS - 2))


def test_running_statistics_move_in_both_passes():
    def script(model):
        yield from steps(model, count=5, make=images)
        yield model.state_dict()

    assert_all_replayed(compare(CONVNET, script), count=5)


def test_a_write_after_the_last_saved_tensor_is_not_repeated():
    class Counting(Stack):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            out = super().forward(x)
            self.calls.add_(1)
            return out

    def script(model):
        yield from steps(model)
        yield model.calls

    subject = Subject(Counting)
    assert not compare(subject, script)
    assert "ends with a write" in explained(subject.optimized(), batch(requires_grad=True))


def test_a_part_that_saves_nothing_recomputes_nothing():
    def forward(net, x):
        net.unused(x)
        return x + net.unused.a[0] + net.unused.b[0]

    def call(model, x):
        out = checkpoint(model, hidden := x.clone())
        hidden.zero_()  # A recomputation would refuse this.
        return out

    assert not compare(subject_of(forward, "unused"), partial(steps, call=call))


def test_a_part_whose_result_takes_no_gradient():
    def script(teacher, student):
        def call(_, x):
            return checkpoint(lambda y: student(y + teacher(y)), x)

        return steps(student, call)

    teacher = subject_of(lambda net, x: net.stack(x).detach(), "stack")
    assert_all_replayed(compare(teacher, script, STACK))


def test_a_recomputation_that_makes_other_calls_is_an_error():
    model, rows = STACK.optimized(), [ROWS]

    def call(model, x):
        return checkpoint(lambda y: model(y[: rows[0]].clone()), x)

    list(steps(model, call))
    out = call(model, batch(requires_grad=True))
    rows[0] -= 1
    with pytest.raises(checkpoints.CheckpointError, match="other calls"):
        loss_of(out).backward()


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("recycles", [False, True])
def test_all_blocks_share_one_blocks_activations(use_reentrant, recycles, request):
    if recycles:
        request.getfixturevalue("recycling")

    def pooled_by(depth):
        def call(blocks, x):
            for block in blocks:
                x = checkpoint(block, x, use_reentrant=use_reentrant)
            return x

        xpufuse.empty_cache()
        blocks = nn.ModuleList(STACK.optimized() for _ in range(depth))
        # On a GPU, a pool grows by megabytes.
        make = partial(batch, ROWS if DEVICE == "cpu" else 2**15, WIDTH, requires_grad=True)
        with counting() as counts:
            list(steps(blocks, call, 4, make))
        assert_all_replayed(counts, depth, count=4)
        return pooled_bytes()

    assert pooled_by(4) <= pooled_by(1)
