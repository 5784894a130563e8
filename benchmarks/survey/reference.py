"""The fp64 pass. It takes stock's random draws, and looks for choices that rounding decides."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xpufuse.testing.conformance.tolerance import ELEMENT_DEVIATIONS, in_fp64

Function = Callable[..., Any]

DRAWS = {torch.rand, torch.randn, torch.rand_like, torch.randn_like, Tensor.bernoulli_}
# Where each one's derivative jumps.
KINKS = {
    **dict.fromkeys((F.relu, torch.relu, Tensor.relu), (0,)),
    **dict.fromkeys((F.hardswish, F.hardsigmoid), (-3, 3)),
}
POOLS = {F.max_pool2d}
ROUTERS = {torch.topk, Tensor.topk}
CHOICES = {*KINKS, *POOLS, *ROUTERS}


class Notes(TorchFunctionMode):
    """What a stock pass drew, and what its choices depended on, in order."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []

    def __torch_function__(
        self, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in CHOICES:
            self.tensors.append(args[0].detach().clone())
        elif _dropout_rate(function, kwargs):
            kept = _kept_elements if function is F.dropout else _kept_weights
            self.tensors.append(kept(*args, **kwargs))
        result = function(*args, **kwargs)
        if function in DRAWS:
            self.tensors.append(result.clone())
        return result


class Exact(TorchFunctionMode):
    """Gives fp64 wherever a model asks for fp32, or it would share the rounding of stock's
    sinusoids. The same seed would draw other numbers in fp64, so those come from the notes."""

    def __init__(self, notes: Notes, floor: float, minds_kinks: bool) -> None:
        super().__init__()
        self._notes = map(in_fp64, notes.tensors)
        self._floor, self._minds_kinks = floor, minds_kinks
        self.has_near_tie = self.has_unminded_kinks = False

    def __torch_function__(
        self, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in CHOICES:
            self._look_for_ties(function, args, kwargs, next(self._notes))
        elif rate := _dropout_rate(function, kwargs):
            factors = next(self._notes) / (1 - rate)
            if function is F.dropout:
                return args[0] * factors
            return _attention(factors, *args, **kwargs)
        function = Tensor.double if function is Tensor.float else function
        result = function(*map(_widened, args), **{k: _widened(v) for k, v in kwargs.items()})
        return result.copy_(next(self._notes)) if function in DRAWS else result

    @torch.no_grad()
    def _look_for_ties(self, function: Function, args: Any, kwargs: Any, stock: Tensor) -> None:
        if function not in ROUTERS and not self._minds_kinks:
            self.has_unminded_kinks = True
            return
        exact = args[0]
        noise = max(_rms(stock - exact), self._floor * _rms(exact))
        gaps = _gaps(function, *args, **kwargs)
        self.has_near_tie |= bool((gaps < ELEMENT_DEVIATIONS * noise).any())


def in_double(model: nn.Module) -> nn.Module:
    """A copy on the CPU, since some GPUs have no fp64."""
    twin: Any = copy.deepcopy(model).cpu().double()
    if hasattr(twin, "set_experts_implementation"):
        twin.set_experts_implementation("eager")  # A grouped product takes no fp64.
    return twin


def _widened(argument: object) -> object:
    return torch.float64 if argument is torch.float32 else argument


def _rms(tensor: Tensor) -> float:
    return float(tensor.square().mean().sqrt())


def _gaps(function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """How far each choice is from going the other way. An exact tie stays one in any precision."""
    if function in KINKS:
        gaps = torch.stack([(x - kink).abs() for kink in KINKS[function]])
    elif function in POOLS:
        spacing = {name: kwargs[name] for name in ("stride", "padding", "dilation")}
        windows = F.unfold(x.flatten(0, 1)[:, None], *args, **spacing)
        gaps = windows.topk(2, dim=1).values.diff(dim=1).abs()
    else:
        count = args[0] if args else kwargs["k"]
        gaps = x.sort(descending=True).values[..., count - 1 : count + 1].diff().abs()
    return gaps[gaps != 0]


def _dropout_rate(function: Function, kwargs: dict[str, Any]) -> float:
    if function is F.dropout:
        return kwargs["p"] * kwargs["training"]
    return kwargs.get("dropout_p", 0) if function is F.scaled_dot_product_attention else 0


@contextlib.contextmanager
def _peeking(device: torch.device) -> Iterator[None]:
    """The block's random numbers will be drawn again, and no checkpoint sees what it saves."""
    gpus = [] if device.type == "cpu" else [device]
    # Gradients stay on, since they bear on which attention kernel is chosen.
    unseen = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.random.fork_rng(gpus, device_type=device.type), unseen:
        yield


def _kept_elements(x: Tensor, **options: Any) -> Tensor:
    with _peeking(x.device):
        return F.dropout(torch.ones_like(x), **options) != 0


def _kept_weights(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """A fused attention never shows its mask. But with one-hot values its output is its weights."""
    length, width = value.shape[-2:]
    identity = torch.eye(length, length + -length % width).to(value)
    weights = []
    for columns in identity.split(width, dim=1):
        one_hot = torch.empty_like(value).copy_(columns)
        with _peeking(query.device):
            weights.append(F.scaled_dot_product_attention(query * 0, key, one_hot, **options))
    return torch.cat(weights, dim=-1)[..., :length] != 0


def _attention(
    factors: Tensor, query: Tensor, key: Tensor, value: Tensor, dropout_p: float, **options: Any
) -> Tensor:
    length = key.shape[-2]
    identity = torch.eye(length).to(key).expand(*key.shape[:-1], length)
    weights = F.scaled_dot_product_attention(query, key, identity, **options)
    return (weights * factors) @ value.repeat_interleave(query.shape[1] // value.shape[1], dim=1)
