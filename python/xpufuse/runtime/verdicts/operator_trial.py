"""The trial of one of an operator's implementations, on made-up problems of a call's class."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from xpufuse.runtime import torch_internals
from xpufuse.runtime.backends import Backend
from xpufuse.runtime.gradients import Tensors
from xpufuse.runtime.operator import Implementation, Operator
from xpufuse.runtime.plans import prepared
from xpufuse.runtime.verdicts import accuracy
from xpufuse.runtime.verdicts.accuracy import Inconclusive, Result, find_fault
from xpufuse.runtime.verdicts.ledger import budget
from xpufuse.runtime.verdicts.samples import Sampler, mapped, tensors_in, widened
from xpufuse.runtime.verdicts.timing import host_seconds, race
from xpufuse.runtime.verdicts.verdict import Verdict

# The elements of a problem's largest tensor: where fp64 on the CPU is quick, and where it is timed.
SMALL = 1 << 16
LARGE_ON_CPU, LARGE_ON_GPU = 1 << 22, 1 << 25
# About the longest that a round of a race may take.
ROUND_SECONDS = 0.5
# A fault counts only if it shows on every draw. A rounding that crosses a kink does not repeat.
SMALL_DRAWS, LARGE_DRAWS = 5, 2

_CPU = torch.device("cpu")


@dataclass
class OperatorTrial:
    """First a small problem, judged against fp64. Then one of the call's size, which is timed."""

    operator: Operator[Any]
    backend: Backend
    args: Any
    trains: bool
    allows_tf32: bool
    kernel: str
    implementation: Implementation[Any]
    # What it is timed against, if not the reference.
    rival: Implementation[Any] | None

    def __call__(self, is_timed: bool) -> Verdict:
        # A recorded call's floats tell their plan of every use.
        self.args = mapped(_plain, self.args)
        fault, small = self._lasting_fault(SMALL, in_fp64=not self.operator.is_composite)
        if fault:
            return Verdict("wrong", fault)
        if not is_timed:
            return Verdict("ours", "it is right on a small problem, and was not timed")
        if self.operator.extent(self.args) <= SMALL:
            return self._race(small)
        most = self._affordable(small)
        for _ in range(2):
            with suppress(MemoryError, torch.OutOfMemoryError):
                return self._check_and_race(most)
            most = min(most, self.operator.extent(self.args)) // 8
        return self._check_and_race(most)

    def _affordable(self, small: "_Passes") -> int:
        """The extent at which the trial still ends in good time."""
        haste = 1 if budget.spent < budget.allowance / 2 else 4
        if not self.args[0].is_cpu:  # There a small problem's time is all the host's.
            return LARGE_ON_GPU // haste
        seconds = min(host_seconds(lambda: (small.ours(), small.reference())) for _ in range(2))
        # A product's work grows faster than its tensors.
        growth = max(ROUND_SECONDS / seconds, 1) ** 0.8
        return min(int(SMALL * growth), LARGE_ON_CPU // haste)

    def _check_and_race(self, most: int) -> Verdict:
        fault, passes = self._lasting_fault(most, in_fp64=False)
        return Verdict("wrong", fault) if fault else self._race(passes)

    def _race(self, passes: "_Passes") -> Verdict:
        rival: Callable[[], Tensors] = passes.reference
        name = "the separate calls" if self.operator.is_composite else "PyTorch"
        if self.rival is not None:
            rival, name = passes.native(self.rival), self.rival.name
            rival()
        return race(passes.ours, rival, name, self.args[0].device)

    def _lasting_fault(self, most: int, in_fp64: bool) -> tuple[str | None, "_Passes"]:
        longest = self._longest_for(most)
        for seed in range(SMALL_DRAWS if in_fp64 else LARGE_DRAWS):
            passes = _Passes(self, Sampler(self.args[0].device, longest, seed, self.trains))
            if (fault := passes.find_fault(in_fp64, self.allows_tf32)) is None:
                break
        return fault, passes

    def _longest_for(self, most: int) -> int:
        """The length to cut sizes to, so that the problem fits and still takes the same kernel."""
        best: tuple[int, int] | None = None
        for longest in (1 << bits for bits in (40, *range(20, 3, -1))):
            draw = Sampler(self.args[0].device, longest, None, self.trains)
            outline = self.operator.sample(self.args, draw)
            plan = self.implementation.plan(self.backend, outline)
            if self.backend.review(self.operator.name, plan)[0] != self.kernel:
                continue
            extent = self.operator.extent(outline)
            if extent <= most:
                return longest
            if best is None or 4 * extent <= 3 * best[0]:
                best = extent, longest
        if best is None or best[0] > LARGE_ON_GPU:
            raise Inconclusive("no smaller problem takes the same kernel")
        return best[1]


def _plain(value: Any) -> Any:
    return float.__float__(value) if isinstance(value, float) else value


class _Passes:
    """One drawn problem. Each way to run it gives the outputs, and then the wanted gradients."""

    def __init__(self, trial: OperatorTrial, draw: Sampler) -> None:
        operator = self.operator = trial.operator
        self.backend, self.args = trial.backend, operator.sample(trial.args, draw)
        inputs = operator.trainable(self.args) if trial.trains else {}
        trained = {name: each for name, each in inputs.items() if each is not None}
        self.needs = [name in trained for name in inputs]
        self.names = [f"the gradient of {name}" for name in trained]
        self.leaves = [each.requires_grad_() for each in trained.values()]
        self.grads: Tensors = ()
        outputs = operator.reference(self.args)
        if any(each is not None and each.requires_grad for each in outputs):
            with torch.no_grad():
                own = trial.implementation.forward(self.backend, self.args, True)
            draw.is_positive = False
            self.grads = tuple(
                draw.like(made, made.shape) if made is not None and out.requires_grad else None
                for made, out in zip(own, outputs, strict=False)
            )
        self.stock = self._with_gradients(outputs, self.leaves, self.grads)
        self.ours = self.native(trial.implementation)

    def reference(self) -> Tensors:
        return self._with_gradients(self.operator.reference(self.args), self.leaves, self.grads)

    def native(self, implementation: Implementation[Any]) -> Callable[[], Tensors]:
        """As a prepared call, so that the host's share is what it will be in use."""
        run = prepared(partial(_run, self.operator, implementation, self.backend, self.needs))
        return torch.no_grad()(lambda: run(self.args, self.grads))

    def find_fault(self, in_fp64: bool, allows_tf32: bool) -> str | None:
        """Judged against fp64, or else on the device: against fp32, which for fp32 is PyTorch."""
        ours, steady = self.ours(), self.operator.steadiness(self.args)
        stock = truth = self.stock
        tensors = [each for each in (self.args[0], *ours) if each is not None]
        eps = max(torch.finfo(each.dtype).eps for each in tensors if each.is_floating_point())
        is_narrow, floor = eps > accuracy.FP32_FLOOR, accuracy.FP32_AGREEMENT
        if in_fp64:
            truth = self._exact(torch.float64, _CPU)
        elif is_narrow and not self.operator.is_composite:
            truth = self._exact(torch.float32, self.args[0].device)
        if is_narrow:
            floor = eps if truth is not stock else accuracy.IN_ALL * eps
        elif in_fp64 and not allows_tf32:
            floor = accuracy.FP32_FLOOR
            if self.operator.extent(self.args) <= 2 * SMALL:  # Most draws then cross no kink.
                steady = steady[0], steady[0]

        outputs = len(ours) - (len(self.leaves) if self.grads else 0)
        names = ["the output", *(f"output {at}" for at in range(1, outputs)), *self.names]
        results = [
            Result(names[at], own, theirs, true, steady[at >= outputs] and own.is_floating_point())
            for at, (own, theirs, true) in enumerate(zip(ours, stock, truth, strict=True))
            if own is not None and true is not None
        ]
        return find_fault(results, floor)

    def _exact(self, dtype: torch.dtype, device: torch.device) -> Tensors:
        args, leaves, grads = widened((self.args, self.leaves, self.grads), dtype, device)
        return self._with_gradients(self.operator.reference(args), leaves, grads)

    @staticmethod
    def _with_gradients(outputs: Tensors, leaves: Sequence[Tensor], grads: Tensors) -> Tensors:
        if not grads:
            return outputs
        ends = [out for out, grad in zip(outputs, grads, strict=True) if grad is not None]
        found = torch_internals.run_engine(ends, tensors_in(grads), leaves)
        return *(None if out is None else out.detach() for out in outputs), *found


def _run(
    operator: Operator[Any],
    implementation: Implementation[Any],
    backend: Backend,
    needs: Sequence[bool],
    args: Any,
    grads: Tensors,
) -> Tensors:
    results = implementation.forward(backend, args, bool(grads))
    if not grads:
        return results if operator.is_composite else results[: operator.outputs]
    args, saved = operator.restored(operator.to_save(args, results), operator.options(args), grads)
    found = implementation.backward(backend, args, saved, grads, needs)
    return *results[: operator.outputs], *compress(found, needs)
