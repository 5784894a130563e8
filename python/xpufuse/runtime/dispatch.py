"""Routes a call to a kernel, to the registered operator or to the reference.

An eager call goes straight to its implementation through an autograd.Function, which spares it two
trips through PyTorch's dispatcher. A call that something observes (torch.compile, a dispatch mode)
goes through torch.ops.xpufuse, whose operators choose an implementation when they run.
"""

from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from xpufuse.runtime.backends import LOADERS
from xpufuse.runtime.choice import Choice, announce_declined, choose, infer
from xpufuse.runtime.derivative import Derivative
from xpufuse.runtime.eligibility import (
    any_requires_grad,
    is_lazy,
    is_observed,
    why_not_plain,
    why_transformed,
)
from xpufuse.runtime.flop_marks import marked
from xpufuse.runtime.gradients import Tensors
from xpufuse.runtime.operator import A, Operator
from xpufuse.runtime.registration import register_backward, register_forward, without_stand_ins
from xpufuse.runtime.saving import with_copied_outputs, with_copies

AnOperator = TypeVar("AnOperator", bound=Operator[Any])


def register(operator: AnOperator) -> AnOperator:
    """Joins an operator to autograd and to torch.ops.xpufuse, so that route() can call it."""
    operator.backward_op = register_backward(operator)
    derivative = Derivative(operator)
    operator.forward_op = register_forward(operator, derivative)
    operator.apply = derivative.apply
    return operator


def route(
    operator: Operator[A], args: A, objection: str | None = None, originals: Tensors = ()
) -> Tensors:
    """The outputs, for checked arguments. `objection` is a reason why only the reference will do.

    `originals` are the first tensors as they were before autocast: an eager call hands those their
    fp32 gradients, which saves converting them back.
    """
    if torch.compiler.is_compiling():
        return _route(operator, args, objection, originals)
    return marked(operator.name, args, partial(_route, operator, args, objection, originals))


def _route(operator: Operator[A], args: A, objection: str | None, originals: Tensors) -> Tensors:
    # Dynamo cannot trace a named tuple's _replace in torch 2.5, nor its slices in 2.8.
    values = [*args]
    tensors = values[: operator.tensors]
    objection = objection or why_not_plain(tensors, operator.any_dtype_positions)
    if objection := objection or why_transformed():
        return run_reference(operator, args, objection)
    if is_observed() or is_lazy(tensors):
        if tensors[0].device.type not in LOADERS:
            return run_reference(operator, args, "there is no back end for the device")
        return run_registered(operator, values)[: operator.outputs]

    choice = choose(operator, args)
    if choice.implementation is None:
        choice.announce(operator.name)
        return operator.declined(args)
    if not any_requires_grad(tensors):
        return infer(operator, choice, args)
    if originals:
        tensors[: len(originals)] = originals
        args = operator.for_originals(args, originals)
    return apply(operator, (*tensors,), args, choice)


def apply(operator: Operator[A], tensors: Tensors, args: A, choice: Choice) -> Tensors:
    """Under autograd, where `tensors` get the gradients."""
    copied = args
    if borrowed := operator.borrowed(args):
        copied = operator.arguments(*with_copies(choice.backend, args, borrowed))
        copied = operator.for_copies(args, copied)
    results = operator.apply(tensors, copied, choice)
    if borrowed := operator.borrowed_outputs(args):
        results = with_copied_outputs(results, borrowed)
    return results[: operator.outputs]


def run_registered(operator: Operator[A], values: list[Any]) -> Tensors:
    """The outputs and what is saved, from torch.ops.xpufuse."""
    training = any_requires_grad(values[: operator.inputs])
    # A compiler drops copies, and decides for itself what backward keeps.
    copies = training and not torch.compiler.is_compiling()
    if copies:
        args = operator.arguments(*values)
        values = with_copies(None, values, operator.borrowed(args))
    found = operator.forward_op(*values, training)
    results = without_stand_ins((found,) if isinstance(found, Tensor) else found)
    return with_copied_outputs(results, operator.borrowed_outputs(args)) if copies else results


def run_reference(operator: Operator[A], args: A, reason: str) -> Tensors:
    announce_declined(operator, reason)
    return operator.reference(args)
