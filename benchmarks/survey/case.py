"""One architecture in one precision, with one kind of checkpointing: train, evaluate, train."""

import time
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

import xpufuse
from benchmarks.survey.architecture import Checkpointing
from benchmarks.survey.catalogue import ARCHITECTURES
from benchmarks.survey.judging import differences
from benchmarks.survey.trial import Fusion, Trial
from xpufuse.errors import FallbackWarning
from xpufuse.testing.conformance.check import exact_cudnn
from xpufuse.testing.random_cases.judging import MOST_DRAWS

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
PHASES = {"train": True, "evaluate": False, "train again": True}
LEAST_SHARE = 0.9
# Before the watched one. A GPU replays from the fourth.
STEPS_ON_A_CPU, STEPS_ON_A_GPU = 1, 4
# A flip in a Hardswish's tail is rare, and can outweigh the errors of a hundred other steps.
MOST_STEPS_WITH_FLIPS = 128
# An evaluation folds a BatchNorm into the layer before it, has no dropout, and after a deep stack
# leaves the loss to PyTorch.
ONLY_IN_TRAINING = ("batch_norm", "pointwise", "cross_entropy")

JOINABLE = ("linear", "linear_backward", "multi_linear", "multi_linear_backward")


class Case(NamedTuple):
    architecture: str
    precision: str
    checkpointing: Checkpointing

    def __str__(self) -> str:
        return "/".join(self)


@dataclass
class Outcome:
    # By kind: "raises", "falls back", "differs", "unfused" or "crashes".
    failures: dict[str, list[str]] = field(default_factory=dict)
    fusion: dict[str, Fusion] = field(default_factory=dict)
    steps: int = 0
    seconds: float = 0

    def fail(self, kind: str, *reasons: str) -> None:
        if reasons:
            self.failures.setdefault(kind, []).extend(reasons)


def run_case(case: Case, device: str, plain: Outcome | None = None) -> Outcome:
    """`plain` is that of the same case without checkpointing."""
    outcome, start = Outcome(), time.monotonic()
    with warnings.catch_warnings(record=True) as caught, xpufuse.force_kernels(), exact_cudnn():
        warnings.simplefilter("always", FallbackWarning)
        try:
            _run_phases(case, device, outcome)
        except Exception as error:
            summary = traceback.format_exception_only(error)[0].strip()
            outcome.fail("raises", f"{summary}\n{traceback.format_exc()}")
    fallbacks = (str(each.message) for each in caught if issubclass(each.category, FallbackWarning))
    outcome.fail("falls back", *dict.fromkeys(fallbacks))
    outcome.fail("unfused", *lost_fusion(outcome.fusion, plain.fusion if plain else {}))
    outcome.seconds = time.monotonic() - start
    return outcome


def _run_phases(case: Case, device: str, outcome: Outcome) -> None:
    dtype = DTYPES[case.precision]
    trial = Trial(ARCHITECTURES[case.architecture], dtype, case.checkpointing, device)
    unwatched = STEPS_ON_A_CPU if device == "cpu" else STEPS_ON_A_GPU
    for phase, is_training in PHASES.items():
        # The latest first, since that is the one that a GPU has replayed.
        steps = [trial.step(is_training) for _ in range(unwatched)][::-1]
        steps.append(trial.step(is_training, is_watched=True))
        outcome.fusion[phase] = steps[-1].fusion
        # The error of a few numbers is luck, for PyTorch as for us. No step is ever left out.
        most = MOST_STEPS_WITH_FLIPS if trial.has_flips else MOST_DRAWS
        while (found := differences(steps, trial)) and len(steps) < most:
            steps += [trial.step(is_training) for _ in steps[: most - len(steps)]]
        outcome.steps += len(steps)
        outcome.fail("differs", *(f"{phase}: {each}" for each in found))


def lost_fusion(phases: dict[str, Fusion], plain: dict[str, Fusion]) -> list[str]:
    """Each phase is held to the first one without checkpointing."""
    found = []
    for phase, fusion in phases.items():
        if fusion.share < LEAST_SHARE:
            found.append(f"{phase}: {fusion.share:.0%} of the products' FLOPs are captured")
        if not fusion.forward:
            found.append(f"{phase}: none of our kernels ran")
        ours, first = (
            _counted(each, PHASES[phase]) for each in (fusion, (phases | plain)["train"])
        )
        if ours["multi_linear"] > first["multi_linear"]:
            # Layers that were apart have been joined, which makes for fewer calls.
            for name in JOINABLE:
                del ours[name], first[name]
        if ours.total() < first.total():
            lacking = ", ".join(f"{count} {name}" for name, count in (first - ours).items())
            found.append(f"{phase}: {ours.total()} calls for {first.total()}, without {lacking}")
    return found


def _counted(fusion: Fusion, is_training: bool) -> Counter[str]:
    if not is_training:
        return Counter(name for name in fusion.forward if name not in ONLY_IN_TRAINING)
    # What a checkpoint recomputes would make up for calls that it has lost.
    return Counter(fusion.forward + [name for name in fusion.backward if "backward" in name])
