"""activation(conv(x, weight) + bias) + residual, in one, two and three dimensions."""

import torch.nn.functional as F
from torch import Tensor

from xpufuse.errors import ArgumentError
from xpufuse.ops import arguments
from xpufuse.ops.activations import activate
from xpufuse.ops.conv.conv_operator import CONV1D, CONV2D, CONV3D, Convolution, ConvolutionArgs
from xpufuse.ops.conv.conv_shapes import WORDS, Sizes, checked_geometry
from xpufuse.ops.elementwise.pointwise import finish
from xpufuse.ops.elementwise.steps import Steps, checked_steps
from xpufuse.ops.gemm.epilogue_chain import EpilogueChain
from xpufuse.runtime.autocast import autocast_all
from xpufuse.runtime.layout import prefers_channels_last
from xpufuse.runtime.plans import prepared


class _Convolve:
    def __init__(self, operator: Convolution) -> None:
        self.__name__ = self.__qualname__ = name = operator.name
        self.__doc__ = f"activation({name}(x, weight) + bias) + residual, then each step."
        self._dims, self._call = operator.dims, EpilogueChain(operator)

    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: str | Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        *,
        activation: str | None = None,
        residual: Tensor | None = None,
        then: Steps = (),
    ) -> Tensor:
        name, rank = self._call.name, self._dims + 2
        activation, then = arguments.activation_name(name, activation), checked_steps(name, then)
        if x.dim() not in (rank - 1, rank) or weight.dim() != rank:
            raise ArgumentError(
                f"{name}: x needs {WORDS[rank - 1]} or {WORDS[rank]} dimensions and weight "
                f"{WORDS[rank]} (x is {list(x.shape)}, weight is {list(weight.shape)})"
            )
        options = stride, padding, dilation, groups
        if x.dim() < rank:
            out = self(x[None], weight, bias, *options, activation=activation)[0]
            if residual is not None:
                arguments.check_addable(name, "residual", residual, x, out.shape)
            return finish(name, activate(out, "none", residual), then)

        x, weight, bias = autocast_all(x, weight, bias)
        stride, padding, dilation, extra, shape = checked_geometry(x.shape, weight.shape, *options)
        objection = "PyTorch defines what an empty filter does" if 0 in weight.shape else None
        if 0 in x.shape[2:]:
            objection = "PyTorch defines what an empty image does"
        if extra:
            x = F.pad(x, extra)
        arguments.check_matches(name, "weight", weight, x)
        arguments.check_matches(name, "bias", bias, x, (shape[1],))
        layouts = prefers_channels_last(x), prefers_channels_last(weight)
        geometry = stride, padding, dilation, groups
        args = ConvolutionArgs(x, weight, bias, residual, *geometry, *layouts, activation)
        return self._call(args, then, shape, objection)


conv1d, conv2d, conv3d = (prepared(_Convolve(each)) for each in (CONV1D, CONV2D, CONV3D))
