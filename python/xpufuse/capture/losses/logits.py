"""Follows an output layer's result through a model's own code, as far as its loss."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xpufuse import functional
from xpufuse.graph.passes.losses import CASTS, RESHAPES
from xpufuse.ops.loss.cross_entropy import CROSS_ENTROPY
from xpufuse.runtime.saving import exposing
from xpufuse.runtime.torch_internals import (
    holders_of,
    is_alias_of,
    is_recomputed,
    no_subclass_functions,
    raw_saved_tensors,
    tree_leaves,
    version,
)

_BEFORE_A_LOSS = (*CASTS, *RESHAPES, "__getitem__")
_cross_entropy = exposing(functional.cross_entropy, frozenset())


class Loan:
    """Puts off the copy of the logits that our cross-entropy saves, since most are soon dropped.

    It must be settled before anything overwrites them. From then on, the node owns its logits.
    """

    logits: Tensor
    version: int

    def __init__(self, node: Any) -> None:
        self.is_settled = self.is_spoilt = False
        raw_saved_tensors(node)[0].register_hooks(self._pack, Loan._unpack)
        CROSS_ENTROPY.give_logits_to(node)

    def settle(self) -> None:
        if not self.is_settled:
            self.is_settled, self.is_spoilt = True, version(self.logits) != self.version
            if holders_of(self.logits) != 1:
                self.logits = self.logits.clone()

    def _pack(self, logits: Tensor) -> "Loan":
        self.logits = logits.detach()
        self.version = version(logits)
        return self

    def _unpack(self) -> Tensor:
        self.settle()
        if self.is_spoilt:  # Autograd does not check a tensor that has hooks.
            raise RuntimeError("cross_entropy: the logits were overwritten before backward")
        return self.logits


class LogitsViews:
    """An output layer's result, and then the views and casts that were made of it."""

    def __init__(self) -> None:
        self.members: list[Tensor] = []
        self.loan: Loan | None = None

    def mark(self, tensor: Tensor) -> None:
        if type(tensor) is Tensor:
            tensor.__class__ = TrackedLogits
            vars(tensor)["views"] = self
            self.members.append(tensor)

    def unmark(self) -> None:
        """From now on, we would not see a write."""
        while self.members:
            self.members[-1].__class__ = Tensor
            del vars(self.members.pop())["views"]
        if self.loan:
            self.loan.settle()
            self.loan = None

    def loss(self, logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        members = [*self.members]
        self.unmark()
        if not _is_private_cast(logits, members):
            return functional.cross_entropy(logits, *args, **kwargs)
        others = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        loss: Tensor = _cross_entropy(others, logits, *args, **kwargs)
        if raw_saved_tensors(loss.grad_fn):  # PyTorch's own nodes keep no logits.
            self.loan = Loan(loss.grad_fn)
            for each in members:
                self.mark(each)
        return loss


def _is_private_cast(logits: Tensor, members: list[Tensor]) -> bool:
    """Models return the layer's own result, but seldom the fp32 copy that they make for a loss."""
    shares = [is_alias_of(logits, each) for each in members]
    return not shares[0] and sum(shares) == holders_of(logits)


class TrackedLogits(Tensor):
    """Ordinary logits, whose cross-entropy is ours. They wear this class for one call."""

    views: LogitsViews

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not torch.compiler.is_compiling():
            for each in tree_leaves((args, kwargs)):
                if isinstance(each, cls) and each.views.loan:
                    each.views.unmark()
        first = args[0] if args and not torch.compiler.is_compiling() else None
        if func is F.cross_entropy and isinstance(first, cls) and not is_recomputed():
            return first.views.loss(*args, **kwargs or {})
        with no_subclass_functions():
            result = func(*args, **kwargs or {})
        if isinstance(first, cls) and getattr(func, "__name__", "") in _BEFORE_A_LOSS:
            first.views.mark(result)
        return result
