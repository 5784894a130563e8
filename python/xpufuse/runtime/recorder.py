"""Writes down what a call does: PyTorch's calls, our launches, and the settings that it reads.

Code that runs under the recorder may branch on its arguments' signature. It reads any other state
through setting(), and reads values or has other effects only in an each_time() function. A call
that reads a value elsewhere gets no plan, and runs its Python every time.
"""

import functools
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from xpufuse.runtime import torch_internals
from xpufuse.runtime.numbers import Numbers

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")

_paused = torch_internals.without_innermost_function_mode
_DEVICES = "cpu", "cuda", "xpu"
_PLACEMENT = {"dtype", "device", "memory_format"}


def _functions(names: str, owner: Any = Tensor) -> set[object]:
    """As a mode is given them."""
    found = [getattr(owner, name) for name in names.split()]
    return {each if callable(each) else each.__get__ for each in found}


# Their results follow from the signature.
_METADATA = torch_internals.METADATA | _functions(
    "shape ndim dtype device layout requires_grad nbytes is_cpu is_cuda is_xpu is_meta is_nested "
    "size stride dim numel element_size get_device is_contiguous is_floating_point is_complex "
    "is_neg __len__"
)
_METADATA |= _functions("device promote_types is_floating_point", torch)
# They have no effect, and the signature decides their results' layouts and whether they are views.
_PURE = {torch.unflatten} | _functions(
    "to float long contiguous detach data view view_as reshape flatten "
    "unflatten as_strided expand expand_as t T mT transpose permute movedim squeeze unsqueeze "
    "narrow select split chunk unbind __getitem__"
)
_ALLOCATIONS = {torch.empty, torch.empty_like, torch.empty_strided}
_ALLOCATIONS |= {Tensor.new_empty, Tensor.new_empty_strided}
# Values decide their results' sizes, or they reach into autograd.
_UNREPEATABLE = {torch.autograd.grad} | _functions("nonzero masked_select unique backward")
_UNREPEATABLE |= _functions("nonzero masked_select unique", torch)


class _Recorder(TorchFunctionMode):
    def __init__(self, draft: Any) -> None:
        self.draft = draft  # The kernels look for this name, and add their launches.
        self.numbers = Numbers(draft)
        self.modes = _modes()
        self.guarded: set[object] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs) if kwargs else func(*args)
        if func in _METADATA:
            return result
        draft = self.draft
        if not _can_repeat(func, args):
            draft.is_repeatable = False
        elif func in _ALLOCATIONS and type(result) is Tensor and {*(kwargs or ())} <= _PLACEMENT:
            # In a form that needs no other tensor.
            layout = (*result.shape,), result.stride(), result.dtype
            draft.add_allocation(self._allocator(result.device), layout, result)
        elif draft.is_repeatable:
            if args and result is args[0]:  # For another number it may be a new tensor.
                self.numbers.fix((args, kwargs))
            add = draft.add_pure if func in _PURE else draft.add_call
            add(self.in_present_modes(func), args, kwargs, result)
        return result

    def _allocator(self, device: torch.device) -> Callable[..., Tensor]:
        read_index = torch_internals.device_index_reader(device.type)
        is_current = read_index is None or self.guard(read_index) == device.index
        return torch_internals.allocator(device, is_current)

    def in_present_modes(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For a step under no_grad(), or with autocast turned off."""
        modes = _modes()
        return function if modes == self.modes else functools.partial(_under, modes, function)

    def guard(self, read: Callable[..., Result], *args: Any) -> Result:
        value = read(*args)
        if (read, args) not in self.guarded:
            self.guarded.add((read, args))
            self.draft.add_guard(read, args, value)
        return value


def record(draft: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls the function, and finishes the draft unless its calls cannot be watched.

    The native caller takes the recorder off PyTorch's stack, whatever happens.
    """
    recorder = _Recorder(draft)
    for device in _DEVICES if recorder.modes[1] else ():
        if recorder.guard(torch.is_autocast_enabled, device):
            recorder.guard(torch.get_autocast_dtype, device)
    args, kwargs = recorder.numbers.substituted((args, kwargs))
    recorder.__enter__()  # type: ignore[no-untyped-call]
    is_watched = torch_internals.is_function_mode_enabled() and not is_compiling()
    result = function(*args, **kwargs)
    del args, kwargs
    recorder.numbers.fix_those_kept()
    if is_watched:
        draft.finish(result)
    return result


def setting(read: Callable[..., Result], *args: Any) -> Result:
    """read(*args). The plan holds only while that gives the same."""
    recorder = _current()
    return read(*args) if recorder is None else recorder.guard(read, *args)


def each_time(function: Function) -> Function:
    """A function that plans call as it is. Its result must have the same layout every time."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        recorder = _current()
        if recorder is None:
            return function(*args)
        with _paused():
            result = function(*recorder.numbers.plain(args))
            recorder.draft.add_opaque(recorder.in_present_modes(function), args, None, result)
        return result

    return cast(Function, call)


def deciding(function: Function) -> Function:
    """One that only looks at the signature and at settings, which is faster unwatched."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _current() is None:
            return function(*args, **kwargs)
        with torch_internals.no_torch_function():
            return function(*args, **kwargs)

    return cast(Function, call)


def each_time_if(condition: Sized, function: Callable[[], None]) -> None:
    """Calls the function now and in the plan, whenever the collection is not empty."""
    recorder = _current()
    if recorder is not None:
        recorder.draft.add_conditional(condition, function, ())
    if condition:
        with unrecorded():
            function()


def nesting(
    function: Callable[..., Result], args: Sequence[Any], nested: Callable[[Any], Any]
) -> Result:
    """function(*args, nested), which calls `nested` once. Only that is recorded, not the rest."""
    recorder = _current()
    if recorder is None:
        return function(*args, nested)
    draft, step = recorder.draft, recorder.in_present_modes(function)

    def recorded(argument: Any) -> Any:
        draft.begin_nested(argument)
        outer, recorder.modes = recorder.modes, _modes()
        recorder.__enter__()  # type: ignore[no-untyped-call]
        result = nested(argument)
        recorder.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        recorder.modes = outer
        draft.end_nested(result)
        return result

    with _paused():
        result = function(*args, recorded)
        draft.add_nesting_call(step, (*args,), result)
    return result


@contextmanager
def unrecorded() -> Iterator[None]:
    """For what is done once and remembered, such as loading a back end."""
    with ExitStack() if _current() is None else _paused():
        yield


def _current() -> _Recorder | None:
    """PyTorch takes a mode off its stack during each call, so hooks find no recorder."""
    mode = None if is_dynamo_compiling() else torch_internals.innermost_function_mode()
    return mode if isinstance(mode, _Recorder) else None


def _modes() -> tuple[bool, list[torch.dtype | None]]:
    """Gradient mode, and if autocast is on anywhere, its dtype on each kind of device."""
    devices = _DEVICES if torch_internals.is_any_autocast_enabled() else ()
    return torch.is_grad_enabled(), [
        torch.get_autocast_dtype(each) if torch.is_autocast_enabled(each) else None
        for each in devices
    ]


def _under(modes: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch.set_grad_enabled(modes[0]), ExitStack() as stack:
        for device, dtype in zip(_DEVICES, modes[1] or [None] * len(_DEVICES), strict=True):
            if dtype or torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, dtype, dtype is not None))
        return function(*args, **kwargs)


def _can_repeat(function: Any, args: Any) -> bool:
    if function in _PURE:
        return function is not Tensor.__getitem__ or not _has_mask(args[1])
    # An attribute such as grad_fn is no part of the signature.
    is_attribute = getattr(function, "__name__", "") in ("__get__", "__set__")
    return not is_attribute and function not in _UNREPEATABLE


def _has_mask(index: Any) -> bool:
    """Or a bound of a slice that is read from a tensor."""
    parts = index if isinstance(index, tuple) else (index,)
    return any(
        (isinstance(each, Tensor) and (each.dtype in (torch.bool, torch.uint8) or not each.dim()))
        or (isinstance(each, slice) and Tensor in map(type, (each.start, each.stop, each.step)))
        for each in parts
    )
