"""conv2d's implementations, which serve conv1d as images of one row. conv3d has the vendor's."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xpufuse.ops.conv.conv_shapes import out_shape
from xpufuse.ops.gemm.product import Product
from xpufuse.runtime import torch_internals
from xpufuse.runtime.backends import Backend, Fields, Plan, stock
from xpufuse.runtime.dispatch import register
from xpufuse.runtime.eligibility import wants_gradient
from xpufuse.runtime.gradients import Gradients, Needs, Tensors
from xpufuse.runtime.layout import dense, dense_or_none, empty_like
from xpufuse.runtime.operator import Implementation
from xpufuse.runtime.verdicts.samples import Sampler


class ConvolutionArgs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    residual: Tensor | None
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int
    x_channels_last: bool
    weight_channels_last: bool
    activation: str

    def geometry(self) -> Fields:
        """The fields of the C++ Conv2dGeometry."""
        return dict(
            stride=(1, *self.stride)[-2:],
            padding=(0, *self.padding)[-2:],
            dilation=(1, *self.dilation)[-2:],
            groups=self.groups,
        )

    def overruns_onednn(self) -> bool:
        """Then the vendor and the reference give the filter only its own pixels, and no stride."""
        return stock.conv_overruns_workspace(self.x, self.weight.shape, self.stride, self.padding)

    def pixels_read(self, image: Tensor) -> Tensor:
        """By a 1×1 filter without padding."""
        return image[tuple([slice(None, None, stride) for stride in (1, 1, *self.stride)])]


class Convolution(Product[ConvolutionArgs]):
    arguments = ConvolutionArgs

    def __init__(self, dims: int, convolve: Callable[..., Tensor]) -> None:
        self.name, self.dims, self.convolve = f"conv{dims}d", dims, convolve

    @property
    def implementations(self) -> Sequence[Implementation[ConvolutionArgs]]:
        return (self.vendor,) if self.dims == 3 else (self.implementation(), self.vendor)

    def out_shape(self, args: ConvolutionArgs) -> Sequence[int]:
        return out_shape(args.x.shape, args.weight.shape, args.stride, args.padding, args.dilation)

    def sample_factors(self, args: ConvolutionArgs, draw: Sampler) -> ConvolutionArgs:
        (samples, inputs, *sides), (outputs, each, *taps) = args.x.shape, args.weight.shape
        groups = args.groups
        if groups == 1:
            inputs = each = draw.size(inputs)
            outputs = draw.size(outputs)
        else:
            groups = draw.size(groups)
            inputs, outputs = groups * each, groups * (outputs // args.groups)
        spans = [size * gap for size, gap in zip(taps, args.dilation, strict=True)]
        sides = [min(x, max(draw.size(x), span)) for x, span in zip(sides, spans, strict=True)]
        return args._replace(
            x=draw.like(args.x, (draw.few(samples), inputs, *sides)),
            weight=draw.weight(args.weight, (outputs, each, *taps)),
            bias=draw.like(args.bias, (outputs,)),
            groups=groups,
        )

    def unread(self, args: ConvolutionArgs) -> Collection[int]:
        """PyTorch keeps both factors for any of the three gradients."""
        if not wants_gradient(args.x, args.weight, args.bias):
            return 0, 1, 2
        return () if args.bias is None else (2,)

    def layouts(self, args: ConvolutionArgs) -> tuple[bool, bool, bool]:
        x, weight = args.x_channels_last, args.weight_channels_last
        return x or weight, x, weight

    def roles(self, rank: int) -> str:
        return "nc" + "p" * self.dims

    def vendor_fuses_bias(self, args: ConvolutionArgs) -> bool:
        return stock.conv_fuses_bias(args.x, args.groups)

    def by_channel(self, tensor: Tensor) -> Tensor:
        return tensor.unsqueeze(2) if self.dims == 1 else tensor

    def multiply(self, args: ConvolutionArgs, bias: Tensor | None) -> Tensor:
        if args.overruns_onednn():
            return self.convolve(args.pixels_read(args.x), args.weight, bias, 1, 0, 1, args.groups)
        options = [args.stride, args.padding, args.dilation, args.groups]
        defaults = (1,) * self.dims, (0,) * self.dims, (1,) * self.dims, 1
        while options and options[-1] == defaults[len(options) - 1]:
            options.pop()  # PyTorch takes most of a microsecond to parse each.
        return self.convolve(args.x, args.weight, bias, *options)

    def multiply_backward(
        self, backend: Backend | None, args: ConvolutionArgs, grad_z: Tensor, needs: Needs
    ) -> Gradients:
        if args.overruns_onednn():
            unstrided = args._replace(x=args.pixels_read(args.x), stride=(1,) * self.dims)
            grads = self.multiply_backward(backend, unstrided, grad_z, needs)
            if (of_read := grads[0]) is not None:
                grads[0] = whole = empty_like(backend, args.x, args.x_channels_last).zero_()
                args.pixels_read(whole).copy_(of_read)
            return grads

        options = args.stride, args.padding, args.dilation, False, (0,) * self.dims, args.groups
        grad_x, grad_weight, _ = torch.ops.aten.convolution_backward.default(
            grad_z, args.x, args.weight, None, *options, (needs[0], needs[1], False)
        )
        return [
            dense_or_none(grad_x if needs[0] else None, args.x_channels_last),
            dense_or_none(grad_weight if needs[1] else None, args.weight_channels_last),
        ]

    def plan(self, backend: Backend, args: ConvolutionArgs) -> Plan:
        if backend.uses_onednn and args.overruns_onednn():
            return None, "on a CPU, oneDNN would overrun its workspace"
        shapes = self.by_channel(args.x).shape, self.by_channel(args.weight).shape
        problem = args.x.dtype, *shapes, args.geometry(), args.x_channels_last
        return backend.plan("conv2d", args.x, *problem)

    def _operands(self, args: ConvolutionArgs) -> tuple[Tensor, Tensor, Fields]:
        x = dense(args.x, args.x_channels_last)
        weight = dense(args.weight, args.weight_channels_last)
        return self.by_channel(x), self.by_channel(weight), args.geometry()

    def forward(self, backend: Backend, args: ConvolutionArgs, training: bool) -> Tensors:
        out, saved = self.empty_results(backend, args, training)
        backend.on(out).conv2d_forward(
            *self._operands(args), self.epilogue(args, saved), self.by_channel(out)
        )
        return out, saved

    def backward(
        self, backend: Backend, args: ConvolutionArgs, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        found = self.empty_gradients(backend, args, needs)
        of_x, of_weight = [None if each is None else self.by_channel(each) for each in found[:2]]
        given = *self._operands(args), self.epilogue_grad(args, saved[0], grads[0], found[2])
        backend.on(args.x).conv2d_backward(*given, grad_x=of_x, grad_weight=of_weight)
        return found

    def vendor_plan(self, backend: Backend, args: ConvolutionArgs) -> Plan:
        is_shared = self._is_shared(backend, args)
        return ("tf32+split", None) if is_shared else super().vendor_plan(backend, args)

    def vendor_forward(self, backend: Backend, args: ConvolutionArgs, training: bool) -> Tensors:
        if args.bias is None and args.residual is None and args.activation == "none":
            out = dense(self.multiply(args, None), self.layouts(args)[0])
            return torch_internals.unviewed(out), None
        return super().vendor_forward(backend, args, training)

    def vendor_backward(
        self, backend: Backend, args: ConvolutionArgs, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        if not (needs[1] and self._is_shared(backend, args)):
            return super().vendor_backward(backend, args, saved, grads, needs)
        grad_bias = None
        if needs[0] and args.activation != "none":
            # Both products need the derivative, so it is taken once, before them.
            grad_z, grad_bias = self.through_epilogue(backend, args, saved[0], grads[0], needs)
            args, grads, needs = args._replace(activation="none"), (grad_z,), (True, True, False)
        found = self.backward(backend, args, saved, grads, (False, *needs[1:]))
        if needs[0]:
            found[0] = super().vendor_backward(backend, args, saved, grads, (True, False, False))[0]
        return found if grad_bias is None else [*found[:2], grad_bias]

    def _is_shared(self, backend: Backend, args: ConvolutionArgs) -> bool:
        """Whether our kernel makes the weight's gradient, and the vendor's the other two passes."""
        if self.dims == 3 or not args.x_channels_last:
            return False
        return backend.shares_conv_with_vendor(self.plan(backend, args), args.weight.shape)


CONV1D = register(Convolution(1, F.conv1d))
CONV2D = register(Convolution(2, F.conv2d))
CONV3D = register(Convolution(3, F.conv3d))
