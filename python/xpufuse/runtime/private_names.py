"""Looks up torch's private names, and keeps account of those that this torch lacks.

torch_internals.py and capture/dynamo.py declare them, each by its full name. They get the objects
themselves, so a look-up costs nothing after the import.
"""

import importlib
import sys
import warnings
from collections.abc import Callable
from operator import attrgetter
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch

from xpufuse.errors import FallbackWarning

# Each name so far, and whether it is required.
declared: dict[str, bool] = {}
# The required ones that this torch lacks.
missing: list[str] = []

_warned_of: set[str] = set()
_MOST_NAMED = 5
_ABSENT = object()


def optional(name: str, fallback: Any = None) -> Any:
    """For a name without which we take another way, or lose only a lesser feature."""
    declared.setdefault(name, False)
    found = _find(name)
    return fallback if found is _ABSENT else found


def required(name: str, stand_in: Any = _ABSENT, sample: object = None) -> Any:
    """For a name without which PyTorch must do the work. If the code that hands it over reads the
    name too, it needs a stand-in. `sample` is an instance, if only those have the name."""
    declared[name] = True
    if (found := _find(name, sample)) is not _ABSENT:
        return found
    if name not in missing:
        missing.append(name)
    return _Missing(name, (Exception,), {}) if stand_in is _ABSENT else stand_in


def place(name: str, stand_in: Any = _ABSENT) -> tuple[Any, str]:
    """The owner and the attribute of a required name whose value changes."""
    found, (owner, _, last) = required(name, stand_in), name.rpartition(".")
    return SimpleNamespace(**{last: found}) if name in missing else _find(owner), last


def reader(name: str, sample: object = None, stand_in: Any = _ABSENT) -> Callable[[Any], Any]:
    """A function that gives a required attribute of an instance."""
    found: Callable[[Any], Any] = required(name, stand_in, sample)
    return found if name in missing else attrgetter(name.rpartition(".")[2])


def why_unsupported() -> str | None:
    """Dynamo's names count from when capture/dynamo.py is imported."""
    return _lack_of(missing) if missing else None


def warn_if_unsupported() -> bool:
    """Whether a required name is missing. A process is warned of each name once."""
    if new := [name for name in missing if name not in _warned_of]:
        _warned_of.update(new)
        warnings.warn(
            f"xpufuse: {_lack_of(new)}, so models run unchanged; use a newer xpufuse or an older "
            "torch",
            FallbackWarning,
            stacklevel=2,
        )
    return bool(missing)


def _lack_of(names: list[str]) -> str:
    rest = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return f"torch {torch.__version__} lacks {', '.join(names[:_MOST_NAMED])}{rest}"


class _Missing(type):
    """Its classes can be derived from, caught and asked for in isinstance(), so imports go on."""

    def __call__(cls, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(f"xpufuse cannot do this, because {_lack_of([cls.__name__])}")


def _find(name: str, sample: object = None) -> Any:
    if (module := sys.modules.get(name)) is not None:
        return module
    path, _, last = name.rpartition(".")
    owner = _find(path) if sample is None else sample
    if owner is _ABSENT:
        return _ABSENT
    try:
        found = getattr(owner, last, _ABSENT)
        is_package = isinstance(owner, ModuleType) and "__path__" in vars(owner)
        return importlib.import_module(name) if found is _ABSENT and is_package else found
    except ImportError:
        return _ABSENT
