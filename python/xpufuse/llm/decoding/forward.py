"""What llm.optimize() puts in place of the forwards of a block and of a whole model."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from xpufuse import pickles
from xpufuse.capture.capture import run_own_code
from xpufuse.capture.forward import Forward
from xpufuse.llm.decoding.decoder import Decoder
from xpufuse.runtime.torch_internals import APPLY


class DecodingForward(Forward):
    """Runs a call without gradients by its recording. Any other runs the module's own code."""

    decoder_type: type[Decoder]

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, None)
        self.decoder = self.decoder_type(module)

    @property
    def objection(self) -> str | None:
        return self.decoder.objection

    def install(self) -> None:
        super().install()
        vars(self.module)[APPLY] = self._apply

    def uninstall(self) -> None:
        super().uninstall()
        self.decoder.forget()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Without a look at the caller's locals, which takes a fiftieth of a small model's token.
        A copy by copy.copy or DataParallel has its own forward already."""
        return self.run(args, kwargs)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # If it is not active, a trainer's wrapper still calls it.
        may_decode = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        module, previous = self.module, self.previous
        call = (
            self.is_active and may_decode and self.decoder.prepare(module, previous, args, kwargs)
        )
        return call() if call else run_own_code(module, previous, *args, **kwargs)

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        """Behind `.to()`, after which the recordings would keep the old weights alive."""
        self.decoder.forget()
        return getattr(type(self.module), APPLY)(self.module, function, recurse)  # type: ignore[no-any-return]

    def copy_for(self, module: nn.Module) -> Self:
        twin = super().copy_for(module)
        twin.is_active = self.is_active
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.reduction("decoding forward", self.module, self.previous, self.is_active)
