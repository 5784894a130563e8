"""Says what a model's real calls so far have run, what they have not, and why."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn
from torch.optim import Optimizer

from xpufuse.capture.reports.census import Member, flops_of, members
from xpufuse.capture.reports.notes import listed, notes_on, segments_of, show, sites_of, table
from xpufuse.optim.fused_optimizer import FusedOptimizer
from xpufuse.optim.stepping import objections_to_group
from xpufuse.runtime.private_names import warn_if_unsupported, why_unsupported


@dataclass(frozen=True)
class RegionGroup:
    """Modules of one class that have fared alike."""

    kind: str
    names: tuple[str, ...]
    captured: int
    # By reason, the calls that ran the module's own code.
    unchanged: dict[str, int]
    # Why some of their Python is in no graph.
    refusals: tuple[str, ...]
    # The calls for one token that a recording ran.
    decoded: int = 0


@dataclass
class Report:
    model: str
    is_optimized: bool = False
    was_called: bool = False
    # Of the products' FLOPs. None until a call with products has been watched.
    captured_share: float | None = None
    regions: list[RegionGroup] = field(default_factory=list)
    # The number of calls: by pattern, by pattern and reason, and by operator and what ran it.
    fused: Counter[str] = field(default_factory=Counter)
    unfused: Counter[tuple[str, str]] = field(default_factory=Counter)
    operators: Counter[tuple[str, str]] = field(default_factory=Counter)
    replays: int = 0
    uncaptured_layers: list[str] = field(default_factory=list)
    unreached_layers: list[str] = field(default_factory=list)
    # None if optimize() was given no optimizer.
    has_fused_step: bool | None = None
    notes: list[str] = field(default_factory=list)
    # What this torch lacks, if that keeps every model from being optimized.
    unsupported: str | None = None

    @property
    def summary(self) -> str:
        if self.unsupported:
            return f"{self.model} runs unchanged, because {self.unsupported}."
        if not self.is_optimized:
            return f"{self.model} is not optimized. Call xpufuse.optimize(model) before training."
        if not self.was_called:
            return f"{self.model} is optimized, but no call has reached it or its submodules."
        if self.captured_share is None:
            return f"{self.model} has been called, but no products have been counted."
        return (
            f"{self.model}: {self.captured_share:.0%} of the products' FLOPs ran inside captured "
            "regions or our operators."
        )

    def print(self) -> None:
        headings = "Modules", "Captured", "Decoded", "Unchanged", "Why"
        operators = ((count, *key) for key, count in sorted(self.operators.items()))
        unfused = ((count, *key) for key, count in self.unfused.most_common())
        show(
            self.summary,
            table("Calls of regions", headings, map(_row, self.regions)),
            table("Fused", ("Calls", "Pattern"), map(reversed, self.fused.most_common())),
            table("Not fused", ("Calls", "Pattern", "Why"), unfused),
            table("Operators, in the calls watched", ("Calls", "Operator", "Ran in"), operators),
            *self.notes,
        )

    def __repr__(self) -> str:
        return f"<Report: {self.summary}>"


def _row(group: RegionGroup) -> tuple[object, ...]:
    kind, (first, *others) = group.kind, group.names
    modules = f"{1 + len(others)} × {kind}" if others else f"{kind} {first}"
    why = "\n".join([*group.unchanged, *group.refusals])
    return modules, group.captured, group.decoded, sum(group.unchanged.values()), why


def gather(model: nn.Module) -> Report:
    found = members(model)
    if warn_if_unsupported():
        return Report(type(model).__name__, unsupported=why_unsupported())
    tallies = [each.region.tally for each in found]
    report = Report(type(model).__name__, bool(found), any(each.calls for each in tallies))
    flops = flops_of(kind for each in tallies for kind in [*each.kinds.values()])
    report.captured_share = flops.share if flops.total else None
    report.regions = [*_groups(found)]
    for each in tallies:
        report.operators.update(dict(each.operators))
    _add_graphs(report, found)
    _add_layers(report, found)
    _add_decoders(report, found)
    if found:
        _add_optimizers(report, found)
    report.notes = [*dict.fromkeys(report.notes)]
    return report


def _groups(found: list[Member]) -> Iterator[RegionGroup]:
    alike = defaultdict(list)
    for name, module, region, _ in found:
        captured, unchanged = region.tally.captured, dict(region.tally.unchanged)
        if (decoded := region.tally.decoded) or captured or unchanged:
            fate = bool(captured), bool(decoded), frozenset(unchanged)
            key = type(module).__name__, region.refusals, fate
            alike[key].append((name, captured, decoded, Counter(unchanged)))
    for (kind, refusals, _), rows in alike.items():
        names, captures, tokens, others = zip(*rows, strict=True)
        unchanged = dict(sum(others, Counter()))
        yield RegionGroup(kind, names, sum(captures), unchanged, refusals, sum(tokens))


def _add_graphs(report: Report, found: list[Member]) -> None:
    calls = sum((Counter(dict(each.region.tally.graphs)) for each in found), Counter())
    for reference, count in calls.items():
        if (graph := reference()) is None:
            continue
        for pattern, reason in sites_of(graph):
            if reason is None:
                report.fused[pattern] += count
            else:
                report.unfused[pattern, reason] += count
        report.notes += notes_on(graph)
        report.replays += sum(each.replays for each in segments_of(graph))
    if report.replays:
        report.notes.append(f"Device graphs have been replayed {report.replays} times.")


def _add_layers(report: Report, found: list[Member]) -> None:
    layers = [each for each in found if each.is_layer]
    unreached = [each for each in layers if each.is_unreached]
    report.uncaptured_layers = [each.name for each in layers if each.is_uncaptured]
    report.unreached_layers = [each.name for each in unreached]
    for names, what in (
        (report.uncaptured_layers, "were called outside any graph"),
        (report.unreached_layers, "are unused, or are used without being called"),
    ):
        if names and report.was_called:
            report.notes.append(f"Layers that {what}: {len(names)} ({listed(names)})")
    if not report.was_called and any(each.is_traced for each in unreached):
        report.notes.append("Calls under your own torch.compile are not counted.")


def _add_decoders(report: Report, found: list[Member]) -> None:
    for _, module, region, _ in found:
        if why := region.decoder and region.decoder.objection:
            report.notes.append(f"{type(module).__name__} has not decoded every token: {why}.")


def _add_optimizers(report: Report, found: list[Member]) -> None:
    references = dict.fromkeys(each.region.optimized.ledger.optimizer for each in found)
    optimizers = [each for reference in references if reference and (each := reference())]
    if not optimizers:
        report.notes.append("The optimizer's step is not known: optimize() was not given one.")
    for optimizer in optimizers:
        reasons = _why_not_fused(optimizer)
        report.has_fused_step = report.has_fused_step is not False and not reasons
        verdict = f"is PyTorch's, at least in part: {'; '.join(reasons)}" if reasons else "is fused"
        report.notes.append(f"{type(optimizer).__name__}'s step {verdict}.")


def _why_not_fused(optimizer: Optimizer) -> list[str]:
    if not isinstance(optimizer, FusedOptimizer):
        return ["only those of SGD, Adam and AdamW are fused, unless they were replaced"]
    rules = (optimizer._rule_type(optimizer, group) for group in optimizer.param_groups)
    return [*dict.fromkeys(reason for rule in rules for reason in objections_to_group(rule))]
