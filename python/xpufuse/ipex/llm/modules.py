"""`ipex.llm.modules`"""

import torch
from torch import Tensor, nn

from xpufuse.ipex import successors
from xpufuse.ipex.llm import xpu_build
from xpufuse.ipex.llm.functional import fast_layer_norm, rms_norm
from xpufuse.ipex.llm.paged_attention import PagedAttention as PagedAttention
from xpufuse.ops.elementwise.pointwise import pointwise
from xpufuse.ops.elementwise.steps import Steps
from xpufuse.ops.quantized.forms import any_gated_linear, any_linear
from xpufuse.runtime.torch_internals import may_have_hooks

__getattr__ = successors.refusal(__name__)


def _is_plain(linear: nn.Module) -> bool:
    """Any other, such as one with an adapter or a hook, has to be called."""
    return type(linear).forward is nn.Linear.forward and not (
        may_have_hooks(linear) or "forward" in linear.__dict__  # Torch 2.5 cannot trace vars().
    )


def _run(linear: nn.Linear, x: Tensor, activation: str | None = None, then: Steps = ()) -> Tensor:
    if _is_plain(linear):
        return any_linear(x, linear.weight, linear.bias, activation=activation, then=then)
    return pointwise(linear(x), ((activation,), *then) if activation else then)


class _LinearFusion(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear = linear


class LinearSilu(_LinearFusion):
    def forward(self, x: Tensor) -> Tensor:
        return _run(self.linear, x, "silu")


class LinearRelu(_LinearFusion):
    def forward(self, x: Tensor) -> Tensor:
        return _run(self.linear, x, "relu")


class LinearGelu(_LinearFusion):
    def forward(self, x: Tensor) -> Tensor:
        return _run(self.linear, x, "gelu_tanh" if xpu_build.serves(x) else "gelu")


class LinearNewGelu(_LinearFusion):
    def forward(self, x: Tensor) -> Tensor:
        return _run(self.linear, x, "gelu_tanh")


class LinearSiluMul(_LinearFusion):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return _run(self.linear, x, "silu", (("mul", y),))


class LinearMul(_LinearFusion):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return _run(self.linear, x, then=(("mul", y),))


class LinearAdd(_LinearFusion):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return _run(self.linear, x, then=(("add", y),))


class LinearAddAdd(_LinearFusion):
    def forward(self, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
        return _run(self.linear, x, then=(("add", y), ("add", z)))


class Linear2SiluMul(nn.Module):
    def __init__(self, linear_s: nn.Linear, linear_m: nn.Linear) -> None:
        super().__init__()
        self.linear_1, self.linear_2 = linear_s, linear_m

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.linear_1, self.linear_2
        if _is_plain(gate) and _is_plain(up):
            return any_gated_linear(x, gate.weight, up.weight, gate.bias, up.bias)
        return _run(up, x, then=(("mul", _run(gate, x, "silu")),))


class RMSNorm(nn.Module):
    def __init__(self, hidden_size: int, eps: float = 1e-6, weight: Tensor | None = None) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(hidden_size)) if weight is None else weight

    apply_function = staticmethod(rms_norm)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class FastLayerNorm(nn.Module):
    def __init__(
        self,
        normalized_shape: tuple[int, ...],
        eps: float,
        weight: Tensor,
        bias: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.normalized_shape, self.eps = normalized_shape, eps
        self.weight, self.bias = weight, bias

    apply_function = staticmethod(fast_layer_norm)

    def forward(self, hidden_states: Tensor) -> Tensor:
        shape = self.normalized_shape
        return fast_layer_norm(hidden_states, shape, self.weight, self.bias, self.eps)
