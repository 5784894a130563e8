"""Ordinary loops, which keep what they are handed."""

import pytest
import torch
from comparing import (
    DEVICE,
    FROM_STOCK,
    STEPS,
    Net,
    Subject,
    assert_replayed,
    compare,
    counting,
    explained,
)
from torch import nn
from training import (
    CONVNET,
    DROPOUT,
    MLP,
    batch,
    descend,
    gradients,
    images,
    infer,
    loss_of,
    step,
    train,
    warm_up,
)

import xpufuse
from xpufuse.capture.replay import partition


def test_a_warm_step_is_one_replay_each_way():
    model = MLP.optimized()
    list(warm_up(model))
    with counting() as counts:
        list(train(model))
    assert counts == {"forward": STEPS, "backward": STEPS}


def test_outputs_and_gradients_outlast_later_steps():
    assert_replayed(compare(MLP, train))


@pytest.mark.skipif(DEVICE == "cpu", reason="the emulation records other kernels")
@pytest.mark.parametrize(("subject", "make"), [(MLP, batch), (DROPOUT, batch), (CONVNET, images)])
def test_replay_changes_no_bit(subject, make):
    assert_replayed(compare(subject, lambda model: train(model, make), tolerances=(0, FROM_STOCK)))


def test_the_inputs_gradient():
    def script(model):
        for _ in range(STEPS):
            x = batch(requires_grad=True)
            yield step(model, x), x.grad

    assert_replayed(compare(MLP, script))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(mode):
    def script(model):
        for _ in range(STEPS):
            with mode():
                out = model(batch())
            yield out

    assert_replayed(compare(MLP, script), backward=False)


def test_inference_mode_and_no_grad_in_turn():
    def script(model):
        for mode in [torch.inference_mode] * 4 + [torch.no_grad, torch.inference_mode] * 4:
            with mode():
                out = model(batch())
            yield out

    assert_replayed(compare(MLP, script), backward=False)


def test_an_output_may_be_overwritten():
    def script(model):
        for _ in range(STEPS):
            out = model(batch()).mul_(2)
            out[0] = 1
            loss_of(out).backward()
            yield out
        yield gradients(model)

    assert_replayed(compare(MLP, script))


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("place", ["before forward", "before backward", "after the step", "never"])
def test_accumulation_and_zero_grad(set_to_none, place):
    def script(model):
        def clear(here, is_due):
            if here == place and is_due:
                model.zero_grad(set_to_none)

        for is_first, is_last in [(i == 0, i == n - 1) for n in (1, 3, 1, 1, 3) for i in range(n)]:
            clear("before forward", is_first)
            loss = loss_of(model(batch()))
            clear("before backward", is_first)
            loss.backward()
            yield loss, gradients(model), [each.grad.clone() for each in model.parameters()]
            if is_last:
                descend(model)
            clear("after the step", is_last)

    assert_replayed(compare(MLP, script))


def test_the_fused_optimizer_with_clipping():
    def script(model):
        is_stock = "forward" not in vars(model)
        optimizers = torch.optim if is_stock else xpufuse.optim
        optimizer = optimizers.SGD(model.parameters(), lr=0.05, momentum=0.9)
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss_of(model(batch())).backward()
            yield torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        yield model.state_dict()

    assert_replayed(compare(MLP, script))


def test_batch_norm_counts_each_batch_once():
    def script(model):
        for _ in range(2):
            for results in train(model.train(), images):
                yield results, [each.clone() for each in model.buffers()]
            yield from infer(model.eval(), images)
        yield from infer(model.train(), images)
        yield model.state_dict()

    assert_replayed(compare(CONVNET, script))


def random_state():
    return torch.get_rng_state() if DEVICE == "cpu" else torch.cuda.get_rng_state()


def test_dropout_draws_stocks_numbers_and_leaves_its_state():
    def script(model):
        for results in train(model):
            yield results, random_state(), torch.rand(3, device=DEVICE)

    assert_replayed(compare(DROPOUT, script))


def test_seeds_and_saved_states_repeat_a_mask():
    def script(model):
        x = batch()
        yield from warm_up(model)
        for seed in (5, 6, 5):
            torch.manual_seed(seed)
            yield step(model, x)
        for _ in range(3):
            with torch.random.fork_rng([] if DEVICE == "cpu" else [0]):
                yield step(model, x)
            yield step(model, x), random_state()

    assert_replayed(compare(DROPOUT, script))


def test_the_switch_works_in_the_middle_of_a_loop():
    model = MLP.optimized()
    list(warm_up(model))
    with xpufuse.replay(False), counting() as counts:
        list(train(model))
        assert "replay is switched off" in explained(model, batch())
    assert not counts
    with counting() as counts:
        step(model, batch())
    assert counts == {"forward": 1, "backward": 1}


def test_a_residual_network_is_replayed_when_it_is_cut_between_blocks(monkeypatch):
    def forward(net, x):
        for block in (net.a, net.b, net.c):
            x = (block(x) + x).relu()
        return x

    def block():
        layers = [(nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4)) for _ in range(2)]
        return nn.Sequential(*layers[0], nn.SiLU(), *layers[1])

    monkeypatch.setattr(partition, "MOST_GRADIENT_BYTES", 200)  # One block has 192.
    subject = Subject(lambda: Net(forward, a=block(), b=block(), c=block()))
    assert_replayed(compare(subject, lambda model: train(model, images)))
