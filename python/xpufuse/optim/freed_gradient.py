"""What stands in .grad between backward() and step() when the gradient itself is gone."""

from typing import Any, NoReturn

from torch import Tensor

from xpufuse.errors import ArgumentError
from xpufuse.runtime import torch_internals

SECOND_GRADIENT = (
    "a weight got a second gradient before optimizer.step(). Gradient accumulation, a shared "
    "weight and a layer that is used twice all need the gradient to be stored"
)


def refusal(cause: str) -> ArgumentError:
    return ArgumentError(f"step_in_backward: {cause}")


class SpentGradient(Tensor):
    """Has no memory, and refuses every use. None would make clipping skip the weight in silence."""

    __torch_function__ = torch_internals.disabled_torch_function

    @staticmethod
    def __new__(cls, parameter: Tensor) -> "SpentGradient":
        spent: SpentGradient = torch_internals.wrapper_subclass(
            cls, parameter.shape, dtype=parameter.dtype, device=parameter.device
        )
        return spent

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"SpentGradient({list(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        name = func.overloadpacket.__name__
        if name in ("add", "add_"):
            raise refusal(SECOND_GRADIENT)
        if name.startswith("_amp_"):
            raise refusal("GradScaler must check every gradient before any weight is stepped")
        raise refusal(
            f"a weight's gradient is not stored, but {name} was called on it. Gradient clipping, "
            "logging gradients and DistributedDataParallel all need it"
        )
