"""Under another compiler's trace, swaps in our products, and leaves the fusing to that compiler."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from xpufuse import functional
from xpufuse.capture import dynamo
from xpufuse.runtime.private_names import why_unsupported

_OUR_BACKENDS = ("xpufuse", "ipex")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_wanted() -> bool:
    """Whether the trace under way is for another compiler, in a Dynamo that can trace a mode."""
    if torch.__version__ < "2.6" or why_unsupported():
        return False
    if torch.__version__ >= "2.7" and torch.compiler.is_exporting():
        return False
    try:
        return dynamo.backend_name() not in _OUR_BACKENDS
    except AttributeError:
        return False


class Substitution(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if not kwargs and func is F.linear:
            return functional.linear(*args)
        if not kwargs and func is F.conv2d:
            return functional.conv2d(*args)
        return func(*args, **(kwargs or {}))
