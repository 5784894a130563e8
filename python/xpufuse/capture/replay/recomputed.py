"""A segment whose first pass under a non-reentrant checkpoint was replayed, and kept nothing.

In both passes it saves one empty tensor through the checkpoint's hooks. The recomputation's carries
the call, so the first pass's node finds it there. It lives as long as recomputed activations would.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from xpufuse.capture.replay.autograd import Call, gradients_of, new_link
from xpufuse.capture.replay.recording import Roles, without_cached_casts

Made = tuple[Roles, Sequence[Any]]


class Checkpointed(torch.autograd.Function):
    """As Replayed. `call` is None in the first pass."""

    @staticmethod
    def forward(
        ctx: Any, call: Call | None, run: Callable[[], Made], *inputs: Tensor
    ) -> tuple[Any, ...]:
        roles, results = run()
        link = new_link()
        if call:  # Autograd unpacks a new tensor, on the same storage.
            vars(link.untyped_storage())["call"] = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(link)
        ctx.outputs, ctx.higher = roles.outputs, {}
        if roles.constants:
            ctx.mark_non_differentiable(*[results[at] for at in roles.constants])
        return *results, link

    @staticmethod
    def backward(ctx: Any, *arrived: Tensor | None) -> tuple[Tensor | None, ...]:
        return gradients_of(ctx, arrived, _unpack)


def _unpack(ctx: Any) -> tuple[Call, Sequence[Tensor], Tensor]:
    (link,) = ctx.saved_tensors
    if (call := vars(link.untyped_storage()).get("call")) is None:
        raise mismatch()
    call.higher = ctx.higher
    return call, call.kept, link


def mismatch() -> Exception:
    return CheckpointError(
        "The checkpointed function made other calls when it was recomputed than in its first pass"
    )


def run_apart(
    forward: Callable[[Sequence[Any]], Sequence[Any]], args: Sequence[Any]
) -> tuple[Call, Made]:
    """A recomputation that no recording serves. It gets an autograd graph of its own."""
    wanted = [at for at, each in enumerate(args) if getattr(each, "requires_grad", False)]
    leaves = {at: args[at].detach().requires_grad_() for at in wanted}
    # These hide what it saves from the checkpoint.
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with without_cached_casts(), hooks:
        results = forward([leaves.get(at, each) for at, each in enumerate(args)])
    roles = Roles.of(leaves, results)
    call = Call([leaves[at] for at in roles.inputs], [results[at] for at in roles.outputs])
    return call, (roles, [x.detach() if isinstance(x, Tensor) else x for x in results])
