"""A forward in a module's __dict__ that behaves as a method does.

Python binds a method anew at each look-up. So a method neither ties its object into a reference
cycle, nor follows the __dict__ into a copy and goes on running the original. A plain entry of the
__dict__ would do both, and the module must keep its class.
"""

import copy
import functools
import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from xpufuse.runtime.torch_internals import FORWARD_CALLERS, REPLICATE

_HELD_ONCE = 2  # By a dictionary, and as the argument of getrefcount.


class BoundForward:
    """Holds its module weakly, and the module's __dict__ strongly, so that it can outlive it."""

    # Once it is uninstalled it only passes calls on, for a trainer's forward that still holds it.
    is_active = True
    # Pickles of format 1 and before have one on each part, until the model above is called.
    is_part = False
    _was_removed = False

    def __init__(self, module: nn.Module) -> None:
        self._reference = weakref.ref(module, self._outlive)
        self._kind, self._attributes = type(module), vars(module)
        self.__qualname__ = f"{self._kind.__qualname__}.forward"
        if not hasattr(self._kind, "__copy__"):
            self._kind.__copy__ = _shallow_copy  # type: ignore[attr-defined]
        # One that something else had put on this very object.
        self.previous: Callable[..., Any] | None = None

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            module = self._reference()
            # Nothing announces that a __dict__ is copied, but the copy holds our method too. Only
            # then is it worth a look at whose call this is.
            holders = sys.getrefcount(self._attributes.get(REPLICATE))
            if holders != _HELD_ONCE or self._was_removed:
                caller = sys._getframe(1)
                called = caller.f_locals["self"] if id(caller.f_code) in FORWARD_CALLERS else None
                if called is not None and called is not module:
                    return (self.of(called) or self).run(args, kwargs)
            if module is not None:
                self._kind, self._attributes = type(module), vars(module)
        return self.run(args, kwargs)

    @classmethod
    def of(cls, module: nn.Module) -> Self | None:
        """The module's own, if it has one. A copy that has its original's gets its own now."""
        attributes = vars(module)
        found = attributes.get("forward")
        if not isinstance(found, cls):
            return None
        if found._reference() is module:
            return found
        if not found._is_behind(attributes.get(REPLICATE)):
            return None  # As after `module.forward = other.forward`.
        found._remove_from(attributes)
        own = found.copy_for(module)
        own.install()
        return own

    @classmethod
    def within(cls, module: nn.Module) -> Self | None:
        """The module's own, even if a trainer has since put a forward of its own around it."""
        buried = getattr(vars(module).get(REPLICATE), "__self__", None)
        is_own = isinstance(buried, cls) and buried._reference() is module
        return cls.of(module) or (buried if is_own else None)

    @property
    def module(self) -> nn.Module:
        module = self._reference()
        if module is None:  # As in `Net().forward(x)`. Its attributes get a new body.
            module = object.__new__(self._kind)
            object.__setattr__(module, "__dict__", self._attributes)
        return module

    def install(self) -> None:
        module, self.is_active = self._reference(), True
        if module is not None and BoundForward.within(module) is not self:
            attributes = vars(module)
            self.previous = attributes.get("forward")
            attributes.update({"forward": self, REPLICATE: self._replicate_for_data_parallel})

    def uninstall(self) -> None:
        self.is_active = False
        self._was_removed = True  # A copy may hold the method of this installation.
        self._remove_from(vars(self.module))

    def _outlive(self, _: object) -> None:
        """Ends the cycle through the __dict__, which then goes unless someone holds us."""
        self._remove_from(self._attributes)

    def _remove_from(self, attributes: dict[str, Any]) -> None:
        if attributes.get("forward") is self:
            for name in [name for name, each in attributes.items() if self._is_behind(each)]:
                del attributes[name]
            del attributes["forward"]
            if self.previous is not None:
                attributes["forward"] = self.previous

    def _is_behind(self, attribute: Any) -> bool:
        """Whether it is a method of ours. As Python exits, this module's globals may be gone."""
        method: Any = type(self.install)
        return isinstance(attribute, method) and attribute.__self__ is self

    def copy_for(self, module: nn.Module) -> Self:
        """With the same settings, and nothing that calls have left."""
        twin = type(self)(module)
        twin.previous = self.previous
        return twin

    def _replicate_for_data_parallel(self) -> nn.Module:
        """DataParallel's replica, which is without its parameters as yet."""
        module = self.module
        replica: nn.Module = getattr(type(module), REPLICATE)(module)
        BoundForward.of(replica)
        return replica

    # A pickle names the methods that we put on the module, so they have the names of Module's own.
    # Those from before pickles.py have this one.
    _replicate = _replicate_for_data_parallel

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        module = copy.deepcopy(self.module, memo)
        if id(self) not in memo:  # Copying the module may have come here already.
            memo[id(self)] = self.copy_for(module)
            memo[id(self)].previous = copy.deepcopy(self.previous, memo)
        twin: Self = memo[id(self)]
        return twin

    # A __getattr__ for these would slow down every other look-up.
    __code__ = property(operator.attrgetter("__wrapped__.__code__"))
    __name__ = property(operator.attrgetter("__wrapped__.__name__"))
    __self__ = property(operator.attrgetter("__wrapped__.__self__"))

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The module's own forward, whose signature inspect then reports."""
        module = self.module
        return self.previous or type(module).forward.__get__(module)

    @property
    def __func__(self) -> Callable[..., Any]:
        """Accelerate wraps this and binds it to the module again, and a deep copy binds it anew."""

        @functools.wraps(type(self.module).forward)
        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if module is self._reference():
                return self(*args, **kwargs)
            kept = vars(module).get("_original_forward")
            is_own = isinstance(kept, BoundForward) and kept._reference() is module
            return (kept if kept and is_own else self.copy_for(module))(*args, **kwargs)

        return forward


def _shallow_copy(module: nn.Module) -> nn.Module:
    """What copy.copy does by default. It looks for this on the class alone."""
    twin: nn.Module = copy._reconstruct(module, None, *module.__reduce_ex__(4))  # type: ignore[attr-defined]
    BoundForward.of(twin)
    return twin
