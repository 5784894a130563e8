"""The one operator behind dense, variable-length and paged attention."""

from collections.abc import Collection
from functools import partial

import torch
from torch import Tensor

from xpufuse.ops.attention.arguments import UNBOUNDED, AttentionArgs
from xpufuse.ops.attention.reference import attend
from xpufuse.ops.attention.sampling import count_scores, sample
from xpufuse.ops.attention.tables import check_contents, is_capturing
from xpufuse.runtime import torch_internals
from xpufuse.runtime.backends import Backend, Fields, Plan
from xpufuse.runtime.gradients import Gradients, Needs, Tensors, filled
from xpufuse.runtime.layout import empty
from xpufuse.runtime.operator import Operator
from xpufuse.runtime.verdicts.samples import Sampler
from xpufuse.switches import switches

# For each query and head: the highest score, and 1 / the sum of the weights.
STATS = 2
MOST_TOKENS = 2**30 - 1
MASK = AttentionArgs._fields.index("mask")
TABLES = ("query_starts", "key_starts", "context_lengths", "block_tables")


class Attention(Operator[AttentionArgs]):
    arguments = AttentionArgs
    any_dtype = ("mask", "seed", "kept", *TABLES)
    saved = 2  # The output in fp32, or None to stand for the output itself, and the statistics.
    constants = ("slopes",)
    incidental = "trains", "unfused"

    def __init__(self, name: str) -> None:
        self.name = name

    def sample(self, args: AttentionArgs, draw: Sampler) -> AttentionArgs:
        return sample(args, draw)

    def trainable(self, args: AttentionArgs) -> dict[str, Tensor | None]:
        if args.block_tables is not None:
            return {}
        return super().trainable(args) | dict(mask=args.mask if args.learns_mask else None)

    def extent(self, args: AttentionArgs) -> int:
        return max(super().extent(args), count_scores(args))

    def has_rival(self, args: AttentionArgs) -> bool:
        """The reference reads the tables on the host, and takes a sequence at a time."""
        return args.is_dense

    def reference(self, args: AttentionArgs, spelled_out: bool = False) -> Tensors:
        check_contents(self.name, args)
        return (attend(args, spelled_out or torch_internals.is_forward_ad_active()),)

    def reference_forward(self, args: AttentionArgs, training: bool) -> Tensors:
        out, wide, stats = self.empty_results(None, args, training)
        # PyTorch gives no statistics. The plan that declined forward declines backward too.
        unknown = None if stats is None else stats.fill_(torch.nan)
        return *filled((out, wide), self.reference(args) * 2), unknown

    def differentiate(
        self, args: AttentionArgs, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        reference = partial(self.reference, spelled_out=torch.is_grad_enabled())
        return self.pull_back(reference, args, grads, needs)

    def to_save(self, args: AttentionArgs, results: Tensors) -> Tensors:
        out, wide, stats = results
        return super().to_save(args, (out, out if wide is None else wide, stats))

    def borrowed(self, args: AttentionArgs) -> Collection[int]:
        """PyTorch's math path keeps scaled copies, and its kernels make a boolean mask additive."""
        if args.unfused:
            return 0, 1, 2, 3
        return (3,) if args.mask is not None and args.mask.dtype == torch.bool else ()

    def borrowed_outputs(self, args: AttentionArgs) -> Collection[int]:
        return (0,) if args.unfused and not _keeps_wide_output(args) else ()

    def empty_results(
        self, backend: Backend | None, args: AttentionArgs, training: bool
    ) -> Tensors:
        x, features, wide, stats = args.x, args.value.shape[-1], None, None
        if training:
            rows = x.shape[:3] if x.dim() == 4 else (1, x.shape[1], x.shape[0])
            stats = x.new_empty((*rows, STATS), dtype=torch.float32)
            if _keeps_wide_output(args):
                wide = _empty_in_order(backend, x, features, torch.float32)
        return _empty_in_order(backend, x, features, x.dtype), wide, stats

    def empty_gradient(self, backend: Backend | None, args: AttentionArgs, position: int) -> Tensor:
        if position == MASK and args.mask is not None:
            return empty(backend, args.mask, args.mask.shape)
        tensor = args[:3][position]
        return _empty_in_order(backend, tensor, tensor.shape[-1], tensor.dtype)

    def plan(self, backend: Backend, args: AttentionArgs) -> Plan:
        x, left, right = args.x, args.left, args.right
        if is_dense := args.is_dense:
            sequences, heads, queries, features = x.shape
            most = keys = args.key.shape[2]
        else:
            tokens, heads, features = x.shape
            sequences = tokens if args.query_starts is None else args.query_starts.shape[0] - 1
            queries = -(-tokens // max(sequences, 1))
            if args.block_tables is None:
                most = args.key.shape[0]
                keys = most // max(sequences, 1)
            else:
                most = keys = args.block_tables.shape[1] * args.key.shape[2]
            most = max(most, tokens)
        if most > MOST_TOKENS or queries > MOST_TOKENS:
            return None, "there are 2^30 tokens or more"
        if features == 0 or args.value.shape[-1] == 0 or args.key.shape[1] == 0:
            return None, "there are no heads or no features"
        window = UNBOUNDED if left < 0 or right < 0 else min(left + right + 1, keys)
        kernel, objection = backend.plan(
            "attention",
            x,
            dtype=x.dtype,
            sequences=sequences,
            heads=heads,
            queries=queries,
            keys=keys,
            features=max(features, args.value.shape[-1]),
            window=window,
            is_dense=is_dense,
            bends_scores=args.softcap > 0 or args.slopes is not None,
            drops=args.dropout > 0,
            trains=args.trains,
            learns_mask=args.learns_mask,
        )
        # The reference reads the tables on the host, which a CUDA graph cannot.
        return kernel, None if objection and not is_dense and is_capturing(x) else objection

    def forward(self, backend: Backend, args: AttentionArgs, training: bool) -> Tensors:
        check_contents(self.name, args)
        results = out, wide, stats = self.empty_results(backend, args, training)
        written = out if wide is None else wide
        backend.on(args.x).attention_forward(_fields(args), out=written, stats=stats)
        if wide is not None:
            out.copy_(wide)
        return results

    def backward(
        self, backend: Backend, args: AttentionArgs, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        (out, stats), found = saved, self.empty_gradients(backend, args, needs)
        of_mask, of_scores = found[MASK], None
        if of_mask is not None:
            shape = *args.x.shape[:3], args.key.shape[2]
            is_whole = of_mask.shape == shape and of_mask.dtype == torch.float32
            of_scores = of_mask if is_whole else empty(backend, out, shape, dtype=torch.float32)
            of_scores.zero_()
        named = dict(query=found[0], key=found[1], value=found[2], mask=of_scores)
        backend.on(out).attention_backward(_fields(args), out, stats.contiguous(), grads[0], named)
        if of_mask is not None and of_scores is not None and of_scores is not of_mask:
            of_mask.copy_(of_scores.sum_to_size(of_mask.shape))
        return found


def _keeps_wide_output(args: AttentionArgs) -> bool:
    """Backward subtracts grad · out from terms like it, so a rounded output can leave only noise.

    PyTorch's fused kernel accepts that. Its unfused path, which we may be replacing, is in fp32.
    """
    x, key, value = args[:3]
    if x.dtype == torch.float32:
        return False
    on_gpu_kernels = not x.is_cpu or switches.portable_kernels
    bends_scores = args.softcap or args.slopes is not None
    if args.unfused or args.learns_mask or on_gpu_kernels or args.dropout or bends_scores:
        return True
    return value.shape[-1] != x.shape[-1] or any(each.stride(-1) != 1 for each in (x, key, value))


def _fields(args: AttentionArgs) -> Fields:
    """Those of the C++ Attention, with the tables on the device."""
    fields = args._asdict()
    del fields["trains"], fields["unfused"], fields["learns_mask"]
    fields["query"], tables = fields.pop("x"), {name: fields.pop(name) for name in TABLES}
    fields["sequences"] = {
        name: table.to(args.x.device, non_blocking=True)
        for name, table in tables.items()
        if table is not None
    }
    return fields


def _empty_in_order(
    backend: Backend | None, like: Tensor, features: int, dtype: torch.dtype
) -> Tensor:
    """With heads and tokens in the order that `like` has in memory, so no caller copies it."""
    is_swapped = like.dim() == 4 and like.stride(1) < like.stride(2)
    shape = (*like.shape[:-1], features)
    return empty(backend, like, shape, dtype=dtype, order=(0, 2, 1) if is_swapped else None)
