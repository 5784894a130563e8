"""What optimize() puts in place of a model's forward."""

from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from xpufuse import pickles
from xpufuse.capture import substitution
from xpufuse.capture.binding import BoundForward
from xpufuse.capture.capture import run_own_code
from xpufuse.capture.entries import Entry, Optimized
from xpufuse.capture.regions import Region, in_dtype
from xpufuse.graph.settings import Settings
from xpufuse.runtime.private_names import warn_if_unsupported
from xpufuse.runtime.torch_internals import is_replica


class Forward(BoundForward):
    """The model's own region. Without settings, it only runs the model's code in the dtype."""

    def __init__(
        self, module: nn.Module, settings: Settings | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(module)
        self.settings, self.dtype = settings, dtype
        self.region = self._new_region(module)

    def _new_region(self, module: nn.Module) -> Region | None:
        if warn_if_unsupported() or self.settings is None:
            return None
        return Region(Optimized(module, self.settings, self.dtype), is_root=True)

    def install(self) -> None:
        super().install()
        self.region = self.region or self._new_region(self.module)
        if self.region:
            self.region.optimized.attach(self.module)

    def uninstall(self) -> None:
        super().uninstall()
        self.region = None

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.compiler.is_dynamo_compiling() and self.region:
            return self.region.run(self.module, self.previous, args, kwargs)
        if self.dtype is None or not self.is_active:
            return self._run_own_code(args, kwargs)
        return in_dtype(self.dtype, self.module, partial(self._run_own_code, args, kwargs))

    def _run_own_code(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_dynamo_compiling() and self.is_active and substitution.is_wanted():
            with substitution.Substitution():
                return run_own_code(self.module, self.previous, *args, **kwargs)
        return run_own_code(self.module, self.previous, *args, **kwargs)

    def copy_for(self, module: nn.Module) -> Self:
        twin = super().copy_for(module)
        twin.is_part = self.is_part
        if self.is_active:
            twin.settings, twin.dtype = None if is_replica(module) else self.settings, self.dtype
            twin.region = twin._new_region(module)
        if twin.region and self.region:
            twin.region.optimized.captures = self.region.optimized.captures
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = super().__deepcopy__(memo)
        children = self.module.children()
        twin._attach([memo[id(each)] for each in children if id(each) in memo])
        return twin

    def _attach(self, children: list[nn.Module]) -> None:
        """Of a copy, which has no attributes as yet, and whose forward may never be called."""
        if self.region:
            # A child that refers to the model is unfinished too, and waits for the first call.
            with suppress(AttributeError):
                self.region.optimized.attach(nn.ModuleList(children))

    def __reduce__(self) -> tuple[Any, ...]:
        settings, dtype = (self.settings, self.dtype) if self.is_active else (None, None)
        data = self.module, self.previous, settings and asdict(settings), dtype, self.is_part
        return pickles.reduction("forward", *data, [*self.module.children()])

    def _take_data(
        self,
        module: nn.Module,
        previous: Any,
        settings: Any,
        dtype: Any,
        is_part: bool,
        children: list[nn.Module] | None = None,
    ) -> None:
        """Format 1 has no children."""
        Forward.__init__(self, module, settings and Settings(**settings), dtype)
        self.previous, self.is_part = previous, is_part
        self._attach(children or [])


def unpickled(*data: Any) -> Forward:
    forward = object.__new__(Forward)
    forward._take_data(*data)
    return forward


def detach(model: nn.Module) -> list[Forward | Entry]:
    """Returns what install() would put back."""
    detached: list[Forward | Entry] = []
    for module in model.modules():
        for found in (Forward.within(module), Entry.of(module)):
            if found and (isinstance(found, Entry) or found.is_active):
                if found.region and found.region.decoder:
                    found.region.decoder.forget()
                found.uninstall()
                detached.append(found)
    return detached


def region_of(module: nn.Module) -> Region | None:
    """If it is an optimized model, or a submodule of one that has layers."""
    found = Entry.of(module) or Forward.within(module)
    return found.region if found else None


def settings_of(module: nn.Module) -> Settings | None:
    return region.optimized.settings if (region := region_of(module)) else None
