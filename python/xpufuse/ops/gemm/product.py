"""What every product shares: out = activation(product(x, weight) + bias) + residual."""

import math
from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from xpufuse.ops.activations import ACTIVATIONS, activate
from xpufuse.runtime import torch_internals
from xpufuse.runtime.autocast import uncast
from xpufuse.runtime.backends import Backend, Fields, Plan
from xpufuse.runtime.gradients import Gradients, Needs, Tensors
from xpufuse.runtime.layout import dense, dense_or_none, empty, empty_like, rows
from xpufuse.runtime.operator import Implementation, Operator
from xpufuse.runtime.verdicts.samples import Sampler

# Its arguments start with x, weight and bias, and have a residual and an activation.
P = TypeVar("P", bound=Any)


class StepsAsActivation(str):
    """Takes a chain through a product's implementations, to which it is one more activation."""

    fields: Fields  # The `steps` and `truths` of the C++ Epilogue.


class Product(Operator[P]):
    """Forward saves the value before the activation, unless backward can do without.

    The defaults are a matrix product's, whose output is contiguous with the channels last.
    """

    adds_residual = True
    saved = intermediates = 1

    @abstractmethod
    def out_shape(self, args: P) -> Sequence[int]: ...

    @abstractmethod
    def multiply(self, args: P, bias: Tensor | None) -> Tensor:
        """The vendor's product."""

    def multiply_backward(
        self, backend: Backend | None, args: P, grad_z: Tensor, needs: Needs
    ) -> Gradients:
        """The vendor's gradients of x and weight, for the two passes below that need them."""
        raise NotImplementedError

    def layouts(self, args: P) -> tuple[bool, bool, bool]:
        """Whether the output and the gradients of x and weight are channels-last."""
        return False, False, False

    def roles(self, rank: int) -> str:
        """Those of the output's dimensions in a Frame."""
        return "p" * (rank - 1) + "c"

    def by_channel(self, tensor: Tensor) -> Tensor:
        """A view of a dense output with the bias's dimension second."""
        return rows(tensor)

    def unread(self, args: P) -> Collection[int]:
        """Each factor serves the other's gradient alone."""
        if args.weight.requires_grad:
            return (2,) if args.x.requires_grad else (1, 2)
        return (0, 2) if args.x.requires_grad else (0, 1, 2)

    def parameter_grad_dtype(self, args: P) -> torch.dtype:
        return torch.float32 if getattr(args, "float32_parameter_grads", False) else args.x.dtype

    def vendor_fuses_bias(self, args: P) -> bool:
        """Whether PyTorch adds the bias inside its product, and not in a pass of its own."""
        return True

    def saves_output(self, args: P) -> bool:
        activation = ACTIVATIONS.get(args.activation, ACTIVATIONS["none"])  # It may be a chain.
        return args.residual is None and activation.backward_takes_output

    def saves_pre_activation(self, args: P, training: bool) -> bool:
        return training and args.activation != "none" and not self.saves_output(args)

    def to_save(self, args: P, results: Tensors) -> Tensors:
        return *args[: self.inputs], results[0 if self.saves_output(args) else 1]

    def sample(self, args: P, draw: Sampler) -> P:
        made = self.sample_factors(args._replace(residual=None), draw)
        whole: P = made._replace(residual=draw.like(args.residual, self.out_shape(made)))
        return whole

    def sample_factors(self, args: P, draw: Sampler) -> P:
        """All but the residual."""
        return super().sample(args, draw)

    def extent(self, args: P) -> int:
        return max(super().extent(args), math.prod(self.out_shape(args)))

    def reference(self, args: P) -> Tensors:
        return (activate(self.multiply(args, args.bias), args.activation, args.residual),)

    def declined(self, args: P) -> Tensors:
        """PyTorch's own casts cost less, and a weight that is used again is cast only once."""
        return self.reference(self.arguments(*map(uncast, args)))

    def to_intermediates(self, args: P) -> Tensors:
        return (self.multiply(args, args.bias),)

    def from_intermediates(self, args: P, *intermediates: Tensor) -> Tensors:
        return (activate(intermediates[0], args.activation),)

    def reference_forward(self, args: P, training: bool) -> Tensors:
        channels_last = self.layouts(args)[0]
        z = dense(self.multiply(args, args.bias), channels_last)
        out = dense(activate(z, args.activation, args.residual), channels_last)
        return out, z if self.saves_pre_activation(args, training) else None

    def reference_backward(
        self, args: P, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        (z,), (grad,) = saved, grads
        grad_z = grad if z is None else ACTIVATIONS[args.activation].backward(grad, z)
        grad_z = dense(grad_z, self.layouts(args)[0])
        channels = self.by_channel(grad_z)
        others, dtype = [0, *range(2, channels.dim())], self.parameter_grad_dtype(args)
        grad_bias = channels.sum(others, dtype=dtype) if needs[2] else None
        return [*self.multiply_backward(None, args, grad_z, needs), grad_bias]

    def empty_results(self, backend: Backend | None, args: P, training: bool) -> Tensors:
        layout = (backend, args.x, self.out_shape(args), self.layouts(args)[0])
        return empty(*layout), empty(*layout) if self.saves_pre_activation(args, training) else None

    def empty_gradient(self, backend: Backend | None, args: P, position: int) -> Tensor:
        dtype = self.parameter_grad_dtype(args) if position else None
        channels_last = position < 2 and self.layouts(args)[1 + position]
        return empty_like(backend, args[position], channels_last, dtype)

    def for_epilogue(self, args: P, tensor: Tensor | None) -> Tensor | None:
        """One that has the output's shape, as the kernels take it."""
        return None if tensor is None else self.by_channel(dense(tensor, self.layouts(args)[0]))

    def epilogue(self, args: P, pre_activation: Tensor | None) -> Fields:
        """The fields of the C++ Epilogue."""
        fields = dict(activation=args.activation, residual=self.for_epilogue(args, args.residual))
        if isinstance(args.activation, StepsAsActivation):
            fields = args.activation.fields
        z = self.for_epilogue(args, pre_activation)
        return dict(fields, bias=dense_or_none(args.bias), pre_activation=z)

    def epilogue_grad(
        self, args: P, saved: Tensor | None, grad: Tensor, grad_bias: Tensor | None
    ) -> Fields:
        """The fields of the C++ EpilogueGrad."""
        activation, grad_out = args.activation, self.for_epilogue(args, grad)
        z = None if activation == "none" else self.for_epilogue(args, saved)
        return dict(grad_out=grad_out, activation=activation, pre_activation=z, grad_bias=grad_bias)

    def through_epilogue(
        self, backend: Backend, args: P, saved: Tensor | None, grad: Tensor, needs: Needs
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients of the product and of the bias."""
        channels_last = self.layouts(args)[0]
        grad = dense(grad, channels_last)
        grad_bias = self.empty_gradient(None, args, 2) if needs[2] else None
        grad_z = None if args.activation == "none" else empty_like(backend, grad, channels_last)
        if grad_z is not None or grad_bias is not None:
            fields = self.epilogue_grad(args, saved, grad, grad_bias)
            backend.on(grad).epilogue_backward(fields, grad_z=self.for_epilogue(args, grad_z))
        return grad if grad_z is None else grad_z, grad_bias

    # The vendor's product, then one kernel of ours for everything after it.

    @property
    def vendor(self) -> Implementation[P]:
        passes = self.vendor_plan, self.vendor_forward, self.vendor_backward
        return Implementation("vendor+epilogue", *passes)

    def vendor_plan(self, backend: Backend, args: P) -> Plan:
        elements = math.prod(self.out_shape(args))
        kernel, objection = backend.plan("epilogue", args.x, args.x.dtype, elements)
        separate_bias = args.bias is not None and not self.vendor_fuses_bias(args)
        if args.activation == "none" and args.residual is None and not separate_bias:
            objection = "there is nothing to fuse"
        return kernel, objection

    def vendor_forward(self, backend: Backend, args: P, training: bool) -> Tensors:
        channels_last = self.layouts(args)[0]
        # A 16-bit product that was rounded before its bias would be less accurate than PyTorch's.
        if args.x.dtype != torch.float32 and self.vendor_fuses_bias(args):
            z, args = self.multiply(args, args.bias), args._replace(bias=None)
        else:
            z = self.multiply(args, None)
        out = z = dense(z, channels_last)
        saved = z if self.saves_pre_activation(args, training) else None
        if saved is z or torch_internals.is_view(z):
            out = empty_like(backend, z, channels_last)
        epilogue = self.epilogue(args, None if args.bias is None else saved)
        backend.on(z).epilogue_forward(self.by_channel(z), epilogue, self.by_channel(out))
        return out, saved

    def vendor_backward(
        self, backend: Backend, args: P, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        grad_z, grad_bias = self.through_epilogue(backend, args, saved[0], grads[0], needs)
        return [*self.multiply_backward(backend, args, grad_z, needs), grad_bias]
