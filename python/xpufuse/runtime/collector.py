"""Control of Python's garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def paused_collector(then_collect: int | None = None) -> Iterator[None]:
    """The block's cycles stay young, so collecting up to that generation afterwards is cheap."""
    with ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        if then_collect is not None:
            stack.callback(gc.collect, then_collect)
        yield
