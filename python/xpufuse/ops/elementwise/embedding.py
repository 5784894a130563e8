"""weight[input], whose gradient on the CPU lies in the buffer pool.

It is as large as the table and nearly all zeros, so fresh pages are most of what it costs.
"""

from collections.abc import Collection
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from xpufuse.runtime.backends import Backend, Plan
from xpufuse.runtime.dispatch import register, route
from xpufuse.runtime.gradients import Gradients, Needs, Tensors
from xpufuse.runtime.layout import empty_like, rows
from xpufuse.runtime.operator import Operator
from xpufuse.runtime.plans import prepared

# The C library keeps no freed block of this size.
SMALLEST_BYTES = 32 << 20


@prepared
def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """F.embedding, with a dense gradient."""
    objection = None if weight.dim() == 2 else "weight is not a matrix"
    return route(EMBEDDING, EmbeddingArgs(weight, input, padding_idx), objection)[0]


class EmbeddingArgs(NamedTuple):
    weight: Tensor
    indices: Tensor
    padding_idx: int | None


class Embedding(Operator[EmbeddingArgs]):
    name = "embedding"
    arguments = EmbeddingArgs
    any_dtype = ("indices",)

    def judged_as(self, args: EmbeddingArgs) -> None:
        return None

    def unread(self, args: EmbeddingArgs) -> Collection[int]:
        return (0,)

    def reference(self, args: EmbeddingArgs) -> Tensors:
        return (F.embedding(args.indices, args.weight, args.padding_idx),)

    def reference_forward(self, args: EmbeddingArgs, training: bool) -> Tensors:
        return self.reference(args)

    def plan(self, backend: Backend, args: EmbeddingArgs) -> Plan:
        if not args.weight.is_cpu:
            return None, "PyTorch's allocator already reuses a GPU's memory"
        return "pooled", "the table is small" if args.weight.nbytes < SMALLEST_BYTES else None

    def backward(
        self, backend: Backend, args: EmbeddingArgs, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        grad = empty_like(backend, args.weight).zero_()
        # Row by row, in the order of the indices.
        grad.index_add_(0, args.indices.reshape(-1), rows(grads[0]))
        if args.padding_idx is not None:
            grad[args.padding_idx] = 0
        return [grad, None]


EMBEDDING = register(Embedding())
