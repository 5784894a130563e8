"""What optimize() puts in place of a module's forward."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from xpufuse import pickles
from xpufuse.capture import caches, substitution
from xpufuse.capture.binding import BoundForward
from xpufuse.capture.capture import ABANDONED, Capture, run_own_code
from xpufuse.capture.head import Head, current
from xpufuse.capture.idle_regions import IdleCalls, signature_of
from xpufuse.capture.regions import kind_of, structure_of
from xpufuse.graph.settings import Settings
from xpufuse.runtime.eligibility import is_observed, why_transformed
from xpufuse.runtime.torch_internals import has_global_module_hooks, tree_map_only

_VALUES = (Tensor, bool, int, float, str, type(None), torch.dtype, torch.device)
_VALUE_TYPES = frozenset(_VALUES)


class Forward(BoundForward):
    """Either the module is captured whole, or its own code runs and its parts are captured."""

    # Its place in a stack of like blocks, and whether it is one of those or inside one.
    position: int | None = None
    is_repeated = False
    # The model's last Linear, which each module above it leaves to be called on its own.
    head: nn.Module | None = None
    is_root = True
    # A part that was copied or pickled with its module. It serves until the module above plans.
    is_stray = False
    # The values of `training` with which it could not be captured whole.
    _refused_modes: frozenset[bool] = frozenset()

    def __init__(
        self, module: nn.Module, settings: Settings | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(module)
        self.settings, self.dtype = settings, dtype
        # One for each kind of module, which the model's parts and copies share.
        self._captures: dict[object, Capture] = {}
        # These wait for the first call, as adapters and FSDP often come after optimize().
        self._whole: Capture | None = None
        self._parts: list[Forward] = []
        self._idle = IdleCalls()
        self._must_split = self._is_short_stack = self._uses_parts = False

    def uninstall(self) -> None:
        self._use_parts(False)
        super().uninstall()

    @property
    def refusals(self) -> list[str]:
        """Why some of the module's code is in no graph."""
        return list(self._whole.refusals) if self._whole else []

    def _use_parts(self, wanted: bool, to_the_leaves: bool = False) -> None:
        """While they are installed, Dynamo would tell each block from the others by them."""
        if wanted != self._uses_parts:
            self._uses_parts = wanted
            for part in self._parts:
                if wanted:
                    part._install_as_part(to_the_leaves)
                else:
                    part.uninstall()

    def _install_as_part(self, to_the_leaves: bool) -> None:
        self.install()
        # A model may call a grandchild, and never the child in between.
        if self.settings and (to_the_leaves or not self.is_repeated):
            self._whole = self._whole or self._plan(self.settings)
            self._use_parts(self._must_split or to_the_leaves, to_the_leaves)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.dtype is None:
            return self._run(args, kwargs)
        device = next((each.device.type for each in self.module.parameters()), "cpu")
        was_enabled = torch.is_autocast_enabled(device)
        with torch.autocast(device, self.dtype):
            out = self._run(args, kwargs)
        # The caller's loss would get fp32 from autocast too.
        return out if was_enabled else tree_map_only(Tensor, self._widen, out)

    def _widen(self, tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype == self.dtype else tensor

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = self.module
        if self.settings is None or is_watched(args[0] if args else None):
            if torch.compiler.is_dynamo_compiling() and substitution.is_wanted():
                with substitution.Substitution():
                    return run_own_code(module, self.previous, *args, **kwargs)
            return run_own_code(module, self.previous, *args, **kwargs)
        if self._whole is None:
            self._whole = self._plan(self.settings)
        run = self._run_block if self.is_repeated else self._run_whole_or_in_parts
        if head := current.head:
            args, kwargs = head.settled((args, kwargs))
        if self.is_root and self.head and module.training and torch.is_grad_enabled():
            head = Head(self.head, self.settings.keep_logits)
            return head.watch(partial(run, module, args, kwargs))
        if head and head.module is module and len(args) == 1 and self.previous is None:
            return head.logits(args[0], partial(run, module, args, kwargs))
        return run(module, args, kwargs)

    def _run_whole_or_in_parts(
        self, module: nn.Module, args: Sequence[Any], kwargs: Any, has_stand_in: bool = False
    ) -> Any:
        must_split = self._must_split and not (
            self._is_short_stack and not _objects_in((*args, *kwargs.values()))
        )
        if self._whole and not (must_split or module.training in self._refused_modes):
            if self._uses_parts:
                self._use_parts(False)
            signature = signature_of(module.training, args, kwargs)
            if is_idle := signature is not None and self._idle.is_idle(signature):
                return run_own_code(module, self.previous, *args, **kwargs)
            run: Callable[..., Any] = self._whole.run
            if is_idle is None:
                run = partial(self._idle.judge, signature, run)
            result = run(module, self.previous, args, kwargs, self._split, has_stand_in)
            if result is not ABANDONED:
                return result
        self._use_parts(True, to_the_leaves=not self._must_split)
        return run_own_code(module, self.previous, *args, **kwargs)

    def _split(self) -> None:
        self._refused_modes |= {self.module.training}
        self._use_parts(True, to_the_leaves=True)

    def _run_block(self, module: nn.Module, args: Sequence[Any], kwargs: Any) -> Any:
        """Blocks share no graph if they are handed an object, unless it is an empty cache."""
        objects = _objects_in((*args, *kwargs.values()))
        if not objects:
            return self._run_whole_or_in_parts(module, args, kwargs)
        cache, whole = objects[0], self._whole

        def call(instead: object, is_captured: bool = False) -> Any:
            values = [instead if each is cache else each for each in args]
            keywords = {name: instead if each is cache else each for name, each in kwargs.items()}
            if is_captured:
                return self._run_whole_or_in_parts(module, values, keywords, has_stand_in=True)
            return run_own_code(module, self.previous, *values, **keywords)

        # For a single token, graphs would cost more than they gain.
        is_one_token = bool(args) and isinstance(args[0], Tensor) and args[0].shape[1:-1] == (1,)
        is_split = self._must_split or module.training in self._refused_modes
        if (
            whole
            and not (is_one_token or len(objects) > 1 or is_split or whole.needs_cache)
            and self.position is not None
            and caches.is_empty(cache, self.position)
        ):
            try:
                return caches.run_with_stand_in(cache, call)
            except caches.NeedsTheCache:
                whole.needs_cache = True
        self._use_parts(not is_one_token)
        return call(cache)

    def _plan(self, settings: Settings) -> Capture:
        for each in itertools.islice(self.module.modules(), 1, None):
            if (found := Forward.of(each)) and found.is_stray:
                found.uninstall()
        parts, self._must_split, head, self._is_short_stack = structure_of(self.module)
        if self.is_root and (self._must_split or not settings.keep_logits):
            self.head = head
        if any(self.head in [*part.modules()] for part in parts):
            self._must_split, self._is_short_stack = True, False
        self._parts = []
        for module, position in parts.items():
            part = Forward(module, settings)
            part._captures, part.position, part.is_root = self._captures, position, False
            part.is_repeated = self.is_repeated or position is not None
            part.head = None if self.head is module else self.head
            self._parts.append(part)
        return self._captures.setdefault(kind_of(self.module), Capture(settings))

    def copy_for(self, module: nn.Module) -> Self:
        twin = super().copy_for(module)
        # The graphs take the parameters as inputs, so they serve a copy too. But DataParallel makes
        # its replicas anew for every call.
        twin._captures = self._captures
        twin.settings = None if getattr(module, "_is_replica", False) else self.settings
        twin.dtype, twin.position, twin.is_repeated = self.dtype, self.position, self.is_repeated
        twin.is_root, twin.is_stray = self.is_root, not self.is_root
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        settings = self.settings and asdict(self.settings)
        data = self.module, self.previous, settings, self.dtype, not self.is_root
        return pickles.reduction("forward", *data)

    def _take_data(
        self, module: nn.Module, previous: Any, settings: Any, dtype: Any, is_part: bool
    ) -> None:
        Forward.__init__(self, module, settings and Settings(**settings), dtype)
        self.previous, self.is_root, self.is_stray = previous, not is_part, is_part


def unpickled(*data: Any) -> Forward:
    forward = object.__new__(Forward)
    forward._take_data(*data)
    return forward


def detach(model: nn.Module) -> list[Forward]:
    """Returns those that were attached in their own right, and not as another's part."""
    detached = []
    for forward in filter(None, map(Forward.of, model.modules())):
        forward.uninstall()
        detached.append(forward)
    return detached


def is_watched(argument: object) -> bool:
    """Whether something follows the model's own calls, and would miss those of a graph."""
    is_traced = is_observed() or why_transformed() or isinstance(argument, Proxy)
    return bool(is_traced) or has_global_module_hooks()


def _objects_in(values: Sequence[Any]) -> list[Any]:
    """Those that are neither plain values, nor tuples or lists of them."""
    return [each for each in values if type(each) not in _VALUE_TYPES and _is_object(each)]


def _is_object(value: object) -> bool:
    if isinstance(value, (tuple, list)):
        return bool(_objects_in(value))
    return not isinstance(value, _VALUES)
