"""The operator behind quantized_linear, on a weight's plain tensors."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from xpufuse.ops.gemm.linear import LinearArgs
from xpufuse.ops.gemm.product import Product
from xpufuse.ops.quantized import slices
from xpufuse.ops.quantized.adapter import Adapter
from xpufuse.ops.quantized.matrix import RUN_COLUMNS, QuantizedMatrix
from xpufuse.runtime.backends import Backend, Plan
from xpufuse.runtime.dispatch import register
from xpufuse.runtime.eligibility import wants_gradient
from xpufuse.runtime.gradients import Gradients, Needs, Tensors
from xpufuse.runtime.layout import can_merge, dense, empty_like, rows
from xpufuse.runtime.operator import Operator
from xpufuse.runtime.verdicts.samples import Sampler


class QuantizedArgs(NamedTuple):
    x: Tensor
    weight: Tensor  # The codes.
    bias: Tensor | None
    scales: Tensor
    zeros: Tensor | None
    down: Tensor | None
    up: Tensor | None
    adapter_input: Tensor | None
    residual: Tensor | None
    activation: str
    kind: str
    out_features: int
    group_size: int
    adapter_scale: float


def matrix_of(args: QuantizedArgs) -> QuantizedMatrix:
    sizes = args.out_features, args.x.shape[-1], args.group_size
    return QuantizedMatrix(args.kind, *sizes, args.weight, args.scales, args.zeros).dense()


def adapter_of(args: QuantizedArgs) -> Adapter | None:
    if args.down is None or args.up is None:
        return None
    return Adapter(args.down, args.up, args.adapter_scale, args.adapter_input)


class QuantizedLinear(Product[QuantizedArgs]):
    name = "quantized_linear"
    arguments = QuantizedArgs
    any_dtype = ("weight", "zeros")
    # Where no kernel reads the codes, one writes the values for a plain product.
    vendor_name = "dequantized"
    unplanned_kernels = ("dequantize",)
    reference_backward = Operator.reference_backward
    constants = ("scales",)

    def out_shape(self, args: QuantizedArgs) -> Sequence[int]:
        return (*args.x.shape[:-1], args.out_features)

    def sample_factors(self, args: QuantizedArgs, draw: Sampler) -> QuantizedArgs:
        x, outputs = args.x, draw.size(args.out_features)
        columns, group_size = x.shape[-1], args.group_size
        if columns > (longest := max(draw.longest, RUN_COLUMNS)):
            group_size = min(group_size, longest)
            columns = longest // group_size * group_size
        sizes = outputs, columns, group_size
        matrix = QuantizedMatrix(args.kind, *sizes, args.weight, args.scales, args.zeros)
        matrix = matrix.sample(draw)
        shape = *map(draw.size, x.shape[:-1]), columns
        rank = 0 if args.down is None else len(args.down)
        return args._replace(
            x=draw.like(x, shape),
            weight=matrix.codes,
            bias=draw.like(args.bias, (outputs,)),
            scales=matrix.scales,
            zeros=matrix.zeros,
            down=draw.weight(args.down, (rank, columns)),
            up=draw.weight(args.up, (outputs, rank)),
            adapter_input=draw.like(args.adapter_input, shape),
            out_features=outputs,
            group_size=group_size,
        )

    def extent(self, args: QuantizedArgs) -> int:
        return max(super().extent(args), args.out_features * args.x.shape[-1])

    def has_rival(self, args: QuantizedArgs) -> bool:
        """The reference unpacks the whole weight in several passes."""
        return False

    def multiply(self, args: QuantizedArgs, bias: Tensor | None) -> Tensor:
        z = F.linear(args.x, matrix_of(args).dequantize().to(args.x.dtype), bias)
        return z + adapter.reference(args.x) if (adapter := adapter_of(args)) else z

    def unread(self, args: QuantizedArgs) -> Collection[int]:
        """Only an adapter's gradients read x."""
        if wants_gradient(args.down, args.up):
            return (2,) if args.adapter_input is None else (0, 2)
        is_passed = (adapter := adapter_of(args)) and adapter.source(args.x).requires_grad
        return (0, 2, 7) if is_passed else (0, 2, 5, 6, 7)

    def borrowed(self, args: QuantizedArgs) -> Collection[int]:
        """Backward makes the adapter's hidden value again, where PyTorch would have kept that."""
        if not (adapter := adapter_of(args)) or not wants_gradient(args.down, args.up):
            return ()
        x, positions = adapter.source(args.x), []
        if not (wants_gradient(args.down) and can_merge(x, x.dim() - 1)):
            positions += [0 if args.adapter_input is None else 7]
        if not x.requires_grad:
            positions += [5] if wants_gradient(args.down) else [5, 6]
        return positions

    def plan(self, backend: Backend, args: QuantizedArgs) -> Plan:
        return (self.vendor_name, None) if self.by_vendor else _plan(backend, args, False)

    def forward(self, backend: Backend, args: QuantizedArgs, training: bool) -> Tensors:
        x, matrix, adapter = args.x, matrix_of(args), adapter_of(args)
        if self.by_vendor and not adapter and matrix.rows * matrix.columns <= slices.MOST_ELEMENTS:
            whole = range(matrix.rows), range(matrix.columns)
            weight = slices.dequantize(backend, matrix, x, *whole)
            plain = LinearArgs(x, weight, args.bias, args.residual, args.activation)
            return slices.plain_forward(plain, training)

        factors, term = adapter.forward(backend, x) if adapter else (None, None)
        out, saved = self.empty_results(backend, args, training)
        kernels, z = backend.on(out), rows(out if saved is None else saved)
        if self.by_vendor:
            slices.multiply(backend, rows(x), matrix, factors, z, args.bias)
            if term is not None:
                z.add_(term)
        elif term is None:
            epilogue = self.epilogue(args, saved)
            kernels.quantized_linear_forward(rows(dense(x)), matrix, factors, epilogue, rows(out))
            return out, saved
        else:  # The term takes the residual's place, so the rest needs a pass of its own.
            epilogue = self.epilogue(args._replace(activation="none", residual=term), None)
            kernels.quantized_linear_forward(rows(dense(x)), matrix, None, epilogue, z)
        if args.activation != "none" or args.residual is not None:
            epilogue = self.epilogue(args._replace(bias=None), None)
            kernels.epilogue_forward(z, epilogue, rows(out))
        return out, saved

    def backward(
        self, backend: Backend, args: QuantizedArgs, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        grad_z, grad_bias = self.through_epilogue(backend, args, saved[0], grads[0], needs)
        grad_z, matrix, grad_x, factors = rows(grad_z), matrix_of(args), None, None
        of_adapter: Gradients = [None] * 3
        if adapter := adapter_of(args):
            of_adapter, factors = adapter.backward(backend, args.x, grad_z, needs[-3:])
        if needs[0]:
            grad_x = empty_like(backend, args.x)
            kernel, objection = backend.review(self.name, _plan(backend, args, True))
            if kernel and not (objection or self.by_vendor):
                backend.on(grad_z).quantized_linear_backward(grad_z, matrix, factors, rows(grad_x))
            else:
                slices.multiply(backend, grad_z, matrix, factors, rows(grad_x), backward=True)
        return [grad_x, None, grad_bias, None, None, *of_adapter]


def _plan(backend: Backend, args: QuantizedArgs, backward: bool) -> Plan:
    x = args.x
    sizes = math.prod(x.shape[:-1]), x.shape[-1], args.out_features
    return backend.plan("quantized_linear", x, x.dtype, args.kind, *sizes, backward)


QUANTIZED = register(QuantizedLinear())
