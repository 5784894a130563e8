"""The Python that Dynamo would capture with another meaning. Each function says why, or None."""

import inspect
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.utils.checkpoint import checkpoint_sequential

from xpufuse.capture import dynamo
from xpufuse.capture.tracer import reentrant
from xpufuse.capture.tracer.handlers import Handler, handlers_in
from xpufuse.runtime.torch_internals import qualified_name, tree_leaves

# These are written and tested to be traced. Their caches are of pure functions, and their
# clean-ups only undo their own bookkeeping.
_TRACEABLE = frozenset(
    {"accelerate", "diffusers", "einops", "kernels", "peft", "timm", "torch", "torchvision"}
    | {"transformers", "xpufuse"}
)
# They act for whoever calls them.
_AGENTS = sys.stdlib_module_names | {"torch"}

# The operators that raise for some values of their inputs, without "linalg_" or a last "_".
_FALLIBLE = frozenset(
    {"cholesky", "cholesky_inverse", "eig", "eigh", "eigvals", "eigvalsh", "inv", "inverse"}
    | {"cond", "ldl_factor", "lstsq", "lu", "lu_factor", "matrix_power", "matrix_rank", "pinv"}
    | {"pinverse", "solve", "svd", "svdvals", "tensorinv", "tensorsolve"}
    | {"bernoulli", "multinomial", "normal", "poisson", "histc", "_assert", "_assert_async"}
    | {"binary_cross_entropy", "cross_entropy", "ctc_loss", "multi_margin_loss", "nll_loss"}
    | {"embedding", "embedding_bag", "gather", "one_hot", "put", "take", "take_along_dim"}
    | {"index_add", "index_copy", "index_fill", "index_put", "index_reduce", "index_select"}
    | {"masked_scatter", "scatter", "scatter_add", "scatter_reduce"}
)
# And those that do if a later argument is a tensor of integers: an index, or a divisor.
_FALLIBLE_WITH_INTEGERS = frozenset(
    {"getitem", "setitem", "floor_divide", "floordiv", "fmod", "mod", "remainder"}
)
_NUMPY_CONSTANTS = "dtype", "finfo", "iinfo", "prod"

RANDOM = "a random number of Python or NumPy must be drawn anew for every call"
OTHER_CHECKPOINT = "this form of checkpoint cannot be traced"
_NUMPY = "NumPy's arithmetic would become PyTorch's"


def frames(innermost: Any) -> Iterator[Any]:
    while innermost is not None:
        yield innermost
        innermost = getattr(innermost, "parent", None)


def users_frame(innermost: Any) -> Any:
    """The frame on whose behalf the current instruction runs."""
    return next((each for each in frames(innermost) if _package(each) not in _AGENTS), innermost)


def is_traceable(frame: Any) -> bool:
    return _package(frame) in _TRACEABLE


def why_not_call(frame: Any, function: Any) -> str | None:
    value = _value_of(function)
    if not inspect.isroutine(value):
        return None
    owner = getattr(value, "__self__", value)
    module = str(getattr(owner, "__module__", type(owner).__module__))
    is_random = isinstance(owner, random.Random) or module == "random"
    return RANDOM if is_random or module.startswith("numpy.random") else None


def why_not_numpy(frame: Any, function: Any) -> str | None:
    """Arithmetic on single numbers, such as np.sqrt(width), comes out the same."""
    value = function.value
    is_plain = type(value).__name__ == "ufunc" or getattr(value, "__name__", "") in _NUMPY_CONSTANTS
    return why_not_call(frame, function) or (None if is_plain or is_traceable(frame) else _NUMPY)


def why_not_wrapped(frame: Any, function: Any) -> str | None:
    wrapper = function.wrapper_obj
    if hasattr(wrapper, "cache_info") and not _is_from_traceable(wrapper):
        return "the cache of an lru_cache would be ignored"
    return None


def why_not_function(frame: Any, function: Any) -> str | None:
    if torch.is_grad_enabled() and not _is_from_traceable(function.fn_cls):
        return f"{function.fn_cls.__name__}.backward would be frozen, and have no derivative"
    return None


def why_not_method(frame: Any, name: str) -> str | None:
    return "a tensor's hook would be frozen" if name == "register_hook" else None


def is_other_checkpoint(function: Any) -> bool:
    """checkpoint_sequential, or a function that checkpoint has decorated."""
    value = _value_of(function)
    return value is checkpoint_sequential or type(value).__name__ == "_CheckpointedFunction"


def reads_gradient_mode(frame: Any, function: Any) -> bool:
    """Diffusers asks only to choose whether to checkpoint, which changes no value."""
    return _value_of(function) is torch.is_grad_enabled and _package(frame) != "diffusers"


def why_not_checkpoint(args: list[Any], options: dict[str, Any]) -> str | None:
    if not args:
        return OTHER_CHECKPOINT
    is_reentrant = reentrant.is_reentrant(options)
    if is_reentrant is False:
        return None
    # PyTorch must warn of a missing kind, and refuse any other keyword.
    if is_reentrant is not True or options.keys() - {"use_reentrant", "preserve_rng_state"}:
        return OTHER_CHECKPOINT
    return reentrant.why_not_arguments(args[1:]) if torch.is_grad_enabled() else None


def why_not_stores(stores: Iterable[tuple[Any, Any]]) -> str | None:
    """Takes the first and last values of each attribute that a checkpoint's function has set."""
    if all(dynamo.are_the_same(*each) for each in stores):
        return None
    return "a checkpoint's function changes an object outside it"


def why_not_operator(frame: Any, target: Any, args: Any, has_side_effects: bool) -> str | None:
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    examples = [
        each.node.meta.get("example_value") for each in tree_leaves(args) if isinstance(each, Proxy)
    ]
    is_numpy = "numpy_" in name or type(target).__name__.startswith("numpy_")
    is_numpy = is_numpy and "numpy_T" not in name  # That is a tensor's own .T.
    if is_numpy and not is_traceable(frame) and not all(map(_is_number, examples)):
        return _NUMPY
    handlers = {
        handler
        for each in frames(frame)
        for handler, owner in handlers_in(each)
        if _package(owner) != "torch" and (handler is Handler.CATCHES or not is_traceable(owner))
    }
    if Handler.CATCHES in handlers:  # Any operator can run out of memory.
        return f"an error from {name} would miss its handler"
    if not _is_fallible(target, name, examples):
        return None
    if handlers:
        return f"an error from {name} would skip a clean-up"
    return f"an error from {name} would undo the Python before it" if has_side_effects else None


def _is_fallible(target: Any, name: str, examples: list[Any]) -> bool:
    if qualified := qualified_name(target):
        library, name = qualified.split("::")
        if library not in ("aten", "prims", "xpufuse"):
            return True
    name = name.removeprefix("linalg_").removesuffix("_")
    return name in _FALLIBLE or (
        name in _FALLIBLE_WITH_INTEGERS
        and any(isinstance(each, Tensor) and not each.is_floating_point() for each in examples[1:])
    )


def _is_number(example: object) -> bool:
    if not isinstance(example, Tensor):
        return True
    return example.dim() == 0 and example.dtype in (torch.float64, torch.int64)


def _value_of(function: Any) -> Any:
    return getattr(function, "value", getattr(function, "fn", None))


def _package(frame: Any) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_from_traceable(value: object) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] in _TRACEABLE
