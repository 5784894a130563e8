"""The verdict on an implementation of an operator, for a call that it is offered."""

from functools import partial
from typing import Any

from xpufuse.runtime import torch_internals
from xpufuse.runtime.backends import Backend, device_graphs
from xpufuse.runtime.eligibility import any_requires_grad
from xpufuse.runtime.operator import Operator
from xpufuse.runtime.recorder import setting
from xpufuse.runtime.verdicts import ledger, split_probe
from xpufuse.runtime.verdicts.classes import describe_arguments
from xpufuse.runtime.verdicts.operator_trial import OperatorTrial
from xpufuse.runtime.verdicts.samples import tensors_in

# kTooSmall in C++. Each such threshold comes from hardware that we have measured.
TOO_SMALL = "the problem is too small to repay the call"
# With fewer elements than this the host's time decides, which is much the same everywhere.
FEWEST_TRIED = 1 << 17


def review(
    operator: Operator[Any],
    backend: Backend,
    args: Any,
    place: int,
    kernel: str,
    objection: str | None,
    trains: bool,
) -> str | None:
    """The objection to the implementation at that place, in view of its plan's and its verdict."""
    if (call := operator.judged_as(args)) is None or args[0].numel() == 0:
        return objection
    judged, args = call
    if objection and (objection != TOO_SMALL or judged.extent(args) < FEWEST_TRIED):
        return objection

    like, has_rival = args[0], judged.has_rival(args)
    implementation, *later = judged.implementations[place:]
    words = backend.settings_in_verdicts(operator.name)
    settings = "".join(f", {each}" for each in words)
    arguments = describe_arguments(args, judged.incidental)

    def problem(in_training: bool) -> str:
        kind = "training" if in_training else "inference"
        return f"{judged.name}: {kernel}, {kind}{settings}, {arguments}"

    # Both of a checkpoint's passes must choose alike, though the first may want no gradients.
    needs_gradients = trains or any_requires_grad(tensors_in(args))
    trains = needs_gradients or setting(torch_internals.may_be_in_checkpoint)
    is_new = not ledger.find(backend, like, problem(trains))
    if is_new and not needs_gradients and ledger.is_capturing(like):
        # A graph is recorded in other modes than the calls before it ran in.
        trains ^= ledger.find(backend, like, problem(not trains)) is not None

    if split_probe.is_split(kernel):
        name = f"{kernel}: its arithmetic{settings}"
        probe = partial(split_probe.probe, backend, like.device)
        if fault := ledger.verdict_on(backend, like, name, probe, is_brief=True).objection:
            return fault
    rival = later[0] if later and not has_rival else None
    trial = OperatorTrial(
        judged, backend, args, trains, "TF32" in words, kernel, implementation, rival
    )
    verdict = ledger.verdict_on(backend, like, problem(trains), trial, has_rival)
    if verdict.outcome == "slower" and not (has_rival or later or like.is_cpu):
        # The reference cannot be captured.
        return None if setting(device_graphs.is_capturing) else verdict.objection
    return verdict.objection
