"""Our format in pickles: a call of xpufuse.unpickle, with a number, a kind and plain data."""

import pickle
import pkgutil
from typing import Any

# Raise it when a kind is added or its data changes, and convert the older data in unpickle().
FORMAT = 2

# What makes each kind of object from its data. These may move, but the kinds must stay.
_MAKERS = {
    "forward": "xpufuse.capture.forward:unpickled",
    "decoding forward": "xpufuse.llm.decoding.model:unpickled",
    "quantized saving": "xpufuse.llm.saving:_Redirection",
    "optimizer subclass": "xpufuse.optim.adoption:_blank",
    "saved dtypes": "xpufuse.ipex.inference:_SavedDtypes",
}


def reduction(kind: str, *data: Any) -> tuple[Any, ...]:
    """For a __reduce__ to return."""
    return unpickle, (FORMAT, kind, *data)


def unpickle(format: int, kind: str, /, *data: Any) -> Any:
    """Pickles of optimized models and optimizers call this as they load."""
    check_format(format)
    return pkgutil.resolve_name(_MAKERS[kind])(*data)


unpickle.__module__ = "xpufuse"


def check_format(format: int) -> None:
    if format > FORMAT:
        raise pickle.UnpicklingError(
            f"this pickle has format {format} of xpufuse, and the installed version reads formats "
            f"up to {FORMAT}; upgrade xpufuse"
        )
