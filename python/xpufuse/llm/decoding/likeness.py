"""Whether what a snapshot watched has come back to its old values.

A snapshot compares objects by identity, which is quick. But code that restores a setting often
makes an equal object, as PEFT makes a new list of the active adapters' names.
"""

import operator
from types import MethodType
from typing import Any

from xpufuse.llm.decoding.leftovers import LOOSE_ATTRIBUTES, is_idle_hook

_MISSING = object()


def contents_of(item: Any) -> tuple[Any, ...]:
    """Of any item of a snapshot but a tensor."""
    if isinstance(item, dict):
        keys = [
            key for key, x in [*item.items()] if not (key in LOOSE_ATTRIBUTES or is_idle_hook(x))
        ]
        return *keys, *map(item.get, keys)
    if isinstance(item, list):
        return (*item,)
    if isinstance(item, tuple):
        owner, name = item
        is_dict = type(owner) is dict
        return (owner.get(name, _MISSING) if is_dict else getattr(owner, name, _MISSING),)
    return (item(),)


def are_alike(old: Any, new: Any, lists: dict[int, Any]) -> bool:
    """Of two sequences. Adds to `lists` those that have taken the place of an equal one."""
    if len(old) != len(new):
        return False
    if all(map(operator.is_, old, new)):
        return True
    return all(
        one is other or _is_like(one, other, lists) for one, other in zip(old, new, strict=True)
    )


def _is_like(old: Any, new: Any, lists: dict[int, Any]) -> bool:
    if (kind := type(old)) is not type(new):
        return False
    if kind is list:
        lists[id(new)] = new
    if kind in (list, tuple):  # A list in a list could be that very list.
        return not any(type(each) is list for each in new) and are_alike(old, new, lists)
    if kind is float:
        return bool(old.hex() == new.hex())
    return kind in (int, str, MethodType) and bool(old == new)
