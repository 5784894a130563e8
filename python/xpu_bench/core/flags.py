"""Lets several Typer commands share a group of flags, declared once as a dataclass."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any


def flags_from_dataclasses(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each dataclass parameter of `command` as one flag per field."""
    groups: dict[str, Any] = {}
    flags: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            flags += inspect.signature(groups[parameter.name]).parameters.values()
        else:
            flags.append(parameter)

    def run(**values: Any) -> None:
        for name, group in groups.items():
            fields = {field.name: values.pop(field.name) for field in dataclasses.fields(group)}
            values[name] = group(**fields)
        command(**values)

    run.__doc__ = command.__doc__
    run.__annotations__ = {flag.name: flag.annotation for flag in flags}
    run.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    return run
