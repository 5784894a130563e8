"""The two kinds of tensor subclass."""

from typing import Any

from torch import Tensor

from xpufuse.runtime.torch_internals import disabled_torch_function, tree_map_only, wrapper_subclass


class Tagged(Tensor):
    """An ordinary tensor whose type passes on to results, through __torch_function__."""

    @staticmethod
    def wrap(tensor: Tensor) -> Tensor:
        return tensor.as_subclass(Tagged)


class Boxed(Tensor):
    """Like DTensor and quantized weights, it has no memory of its own for a kernel to read."""

    contents: Tensor
    __torch_function__ = disabled_torch_function

    @staticmethod
    def wrap(tensor: Tensor) -> Tensor:
        box: Boxed = wrapper_subclass(
            Boxed, tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
        )
        box.contents = tensor
        return box

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Boxed, unboxed, (args, kwargs or {}))
        return tree_map_only(Tensor, cls.wrap, func(*args, **kwargs))


def unboxed(tensor: Tensor) -> Tensor:
    return tensor.contents if isinstance(tensor, Boxed) else tensor.as_subclass(Tensor)
