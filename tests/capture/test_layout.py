"""Channels-last inside a model cannot be noticed, but for its speed."""

import pytest
import torch
import torch.nn.functional as F
from judging import DEVICE, Net, fused, judge
from torch import nn

import xpufuse
from xpufuse.graph.nodes import example
from xpufuse.ops.conv.conv_operator import CONV2D
from xpufuse.runtime.plans import forget_plans


def two_convolutions(then, before=lambda x: x):
    layers = {"first": nn.Conv2d(8, 16, 3, padding=1), "second": nn.Conv2d(16, 16, 3, padding=1)}
    return Net(lambda m, x: then(m.second(m.first(before(x)).relu())), **layers)


@pytest.fixture
def layouts(monkeypatch):
    """For each convolution that runs, whether its input was channels-last."""
    seen, forward = [], CONV2D.forward

    def noting(backend, args, training):
        seen.append(args.x_channels_last)
        return forward(backend, args, training)

    monkeypatch.setattr(CONV2D, "forward", noting)
    forget_plans()
    return seen


class ViewsBothWays(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x.view(-1) * 2).view(x.shape)

    @staticmethod
    def backward(ctx, grad):
        return (grad.view(-1) * 2).view(grad.shape)


@pytest.mark.parametrize(
    "then",
    [
        lambda y: y,
        lambda y: y.view(2, -1),
        lambda y: y.transpose(1, 3),
        lambda y: y.view(y.dtype),
        lambda y: y.as_strided((4, 9), (3, 2)),
        lambda y: torch.view_as_real(torch.view_as_complex(y.view(-1, 2))),
        lambda y: ViewsBothWays.apply(y),
        lambda y: y.chunk(2, 1)[1] * 2,
        lambda y: F.silu(F.group_norm(y.flatten(2), 4)).view(2, -1),
        lambda y: y.mean((2, 3), keepdim=True).flatten(1).relu_(),
    ],
)
def test_code_after_the_convolutions_sees_its_own_strides(then, layouts):
    judge(two_convolutions(then), torch.randn(2, 8, 6, 6))
    assert layouts
    assert all(layouts)


def test_a_function_before_them_can_view_its_gradient(layouts):
    judge(two_convolutions(lambda y: y, ViewsBothWays.apply), torch.randn(2, 8, 6, 6))
    assert all(layouts)


def test_dropout_drops_the_same_elements():
    net = two_convolutions(lambda y: F.dropout(F.max_pool2d(y, 2), 0.5))
    x = torch.randn(2, 8, 6, 6)
    torch.manual_seed(3)
    expected = net(x)
    xpufuse.optimize(net)
    torch.manual_seed(3)
    assert torch.equal(net(x) == 0, expected == 0)


def test_writing_through_a_view_reaches_the_tensor(layouts):
    def then(y):
        y.view(2, -1)[:, :7] = 0
        return y

    judge(two_convolutions(then), torch.randn(2, 8, 6, 6))
    assert all(layouts)


def test_views_that_leave_together_still_share_their_memory():
    net = xpufuse.optimize(two_convolutions(lambda y: (y, y.view(2, -1))))
    image, rows = net(torch.randn(2, 8, 6, 6))
    assert image.data_ptr() == rows.data_ptr()


def test_a_sum_has_the_strides_of_its_first_operand():
    net = Net(lambda m, x: (x.t() + m.layer(x)).t().view(-1), layer=nn.Linear(8, 8))
    explanation, _ = judge(net, torch.randn(8, 8))
    assert fused(explanation) == ["linear + add"]


def test_a_batch_norm_of_a_transposed_tensor_can_be_viewed():
    net = Net(lambda m, x: m.norm(x.transpose(1, 2)).relu(), norm=nn.BatchNorm1d(8))
    explanation, _ = judge(net, torch.randn(4, 5, 8))
    assert fused(explanation) == ["batch_norm + relu"]


def test_a_single_convolution_keeps_its_layout(layouts):
    explanation, _ = judge(nn.Conv2d(8, 8, 3), torch.randn(2, 8, 6, 6))
    assert not any(layouts)
    assert "Channels-last is not used" in explanation.notes[0]


def test_it_can_be_turned_off_and_leaves_the_weights_alone(layouts):
    net = two_convolutions(F.silu)
    explanation, _ = judge(net, torch.randn(2, 8, 6, 6), channels_last=False)
    assert fused(explanation) == ["conv2d + relu", "conv2d + silu"]
    assert not any(layouts)
    xpufuse.optimize(net)(torch.randn(2, 8, 6, 6, device=DEVICE)).sum().backward()
    assert layouts[-1]
    assert all(each.is_contiguous() and each.grad.is_contiguous() for each in net.parameters())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_16_bit_weight_larger_than_its_images_is_not_given_their_layout(layouts, layout):
    net = two_convolutions(lambda y: y).bfloat16()
    x = torch.randn(1, 8, 8, 8).bfloat16().contiguous(memory_format=layout)
    expected = net(x)
    result = xpufuse.optimize(net)(x)
    assert layouts == [True, False]
    assert result.stride() == expected.stride()
    torch.testing.assert_close(result, expected, rtol=2**-7, atol=2**-8)


def test_a_16_bit_network_with_batch_norms_trains_validates_and_trains_again():
    layers = nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)
    net = xpufuse.optimize(nn.Sequential(*layers).to(DEVICE), dtype=torch.bfloat16)
    for trains in (True, False, True):
        with torch.set_grad_enabled(trains), xpufuse.record() as calls:
            net.train(trains)(torch.randn(2, 8, 8, 8, device=DEVICE))
        assert [call.operator for call in calls].count("conv2d") == 2


def test_the_passes_describe_what_they_add_as_it_is(graphs):
    """The layout is chosen from these examples, as are the later fusions."""

    def function(m, x, shift):
        y = m.second(m.norm(m.first(x)))
        return F.silu(F.group_norm(y, 4) + shift) @ m.mix

    layers = {"first": nn.Conv2d(8, 16, 1), "second": nn.Conv2d(16, 16, 1)}
    net = Net(function, **layers, norm=nn.BatchNorm2d(16), mix=torch.randn(6, 5)).eval()
    judge(net, torch.randn(2, 8, 6, 6), torch.randn(2, 16, 1, 1))
    nodes = (node for node in graphs[0].graph.nodes if example(node) is not None)
    added = [node for node in nodes if node.target in ("__getitem__", "flatten", "t")]
    assert [example(node).shape for node in added] == [(16, 8, 1, 1), (16,), (2, 16), (5, 6)]
