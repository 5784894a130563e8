"""Follows a model's outermost calls, and has the first of each kind watched."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from xpufuse.capture.reports.alarm import Alarm
from xpufuse.capture.reports.tally import CallKind, Tally
from xpufuse.capture.reports.watching import Sample, has_nested_tensors, watch
from xpufuse.capture.running import runner

# For a region whose calls keep changing, as with dropped layers or a loop of varying length.
MOST_WATCHES = 12
# A kind of training call is judged when it first repeats, if that is within so many calls.
FIRST_STEPS = 8


class Ledger:
    """One for each optimized model."""

    def __init__(self, alarm: Alarm) -> None:
        self.alarm = alarm
        self.optimizer: weakref.ref[Optimizer] | None = None
        # Of all its regions.
        self.captured_calls = 0

    def expect_training(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        """Even if no call ever reaches us."""
        self.optimizer = None if optimizer is None else weakref.ref(optimizer)
        self.alarm.arm(model.parameters())

    def follow(self, tally: Tally, run: Callable[[], Any], module: nn.Module, inputs: Any) -> Any:
        trains, before, sample = torch.is_grad_enabled(), self.captured_calls, None
        if not tally.is_due[trains]:
            result = run()
        elif runner.instead:  # explain() is watching.
            return run()
        elif has_nested_tensors(module, inputs):
            result, sample = run(), Sample(None, [])
        else:
            result, sample = watch(run)
        kind = tally.kinds[trains, self.captured_calls - before]
        kind.calls += 1
        if sample or kind.calls <= 2 or kind.flops is None:
            self._review(tally, kind, trains, sample)
        return result

    def _review(self, tally: Tally, kind: CallKind, trains: bool, sample: Sample | None) -> None:
        if sample:
            tally.watches += 1
            tally.operators.update((call.operator, call.ran_in) for call in sample.calls)
            kind.flops = sample.flops or kind.flops
        tally.is_due[trains] = kind.flops is None and tally.watches < MOST_WATCHES
        if trains and kind.calls == 2:
            kinds = dict(tally.kinds).items()
            if sum(each.calls for (has_grad, _), each in kinds if has_grad) <= FIRST_STEPS:
                tally.training_kind = kind
                self.alarm.consider()
