"""Finds a model's regions, and from their tallies the layers that no graph has held."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from torch import nn

from xpufuse.capture.reports.flops import Flops
from xpufuse.capture.reports.tally import IDLE, ONE_TOKEN, CallKind, Tally
from xpufuse.runtime.torch_internals import Convolution, has_met_dynamo

if TYPE_CHECKING:
    from xpufuse.capture.regions import Region


class Member(NamedTuple):
    name: str
    module: nn.Module
    region: "Region"
    # Of its own region and of those around it, the innermost first, if they have been called.
    called: tuple[Tally, ...]

    @property
    def is_layer(self) -> bool:
        return isinstance(self.module, nn.Linear | Convolution)

    @property
    def is_uncaptured(self) -> bool:
        """Whether some of its calls have run outside any graph."""
        bypassed = (IDLE in each.unchanged or ONE_TOKEN in each.unchanged for each in self.called)
        return bool(self.region.tally.unchanged) or any(bypassed)

    @property
    def is_unreached(self) -> bool:
        """Whether it has neither been called, nor been part of a captured call."""
        is_held = any(each.captured or each.decoded for each in self.called)
        return not (self.region.tally.calls or is_held or self.is_uncaptured)

    @property
    def is_traced(self) -> bool:
        """Whether Dynamo has met its parameters. If we have not, a torch.compile has."""
        return any(map(has_met_dynamo, self.module.parameters()))


def members(model: nn.Module) -> list[Member]:
    """The modules that have a region, outermost first. The model may be a wrapper without one."""
    from xpufuse.capture.forward import region_of  # Regions import this.

    found, seen = [], set()
    waiting: list[tuple[str, nn.Module, tuple[Tally, ...]]] = [("", model, ())]
    while waiting:
        name, module, called = waiting.pop()
        if module in seen:
            continue
        seen.add(module)
        if region := region_of(module):
            called = (region.tally, *called) if region.tally.calls else called
            found.append(Member(name, module, region, called))
        for own, child in reversed([*module.named_children()]):
            waiting.append((f"{name}.{own}" if name else own, child, called))
    return found


def flops_of(kinds: Iterable[CallKind]) -> Flops:
    """Of all the calls of those kinds that have been watched."""
    found = Flops()
    for kind in kinds:
        if flops := kind.flops:
            found.captured += flops.captured * kind.calls
            found.total += flops.total * kind.calls
    return found
