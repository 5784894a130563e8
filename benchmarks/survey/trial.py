"""One model three times: optimized, stock and in fp64. Only the first is trained, and before each
step the others take its state, so that errors do not compound."""

import contextlib
import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import keystr, tree_flatten_with_path

import xpufuse
from benchmarks.survey.architecture import Architecture, Batch, Checkpointing
from benchmarks.survey.reference import Exact, Notes, in_double
from xpufuse.testing.conformance.tolerance import FP32_FLOOR, WINOGRAD_FLOOR

Tensors = dict[str, Tensor]

RATE = 1e-3
MOST_BATCHES_WITH_TIES = 200


class Fusion(NamedTuple):
    # Of the products' FLOPs, the share inside captured regions.
    share: float
    # The operators that our kernels ran.
    forward: list[str]
    backward: list[str]
    optimizer: list[str]


class Step(NamedTuple):
    """Each side's loss, outputs, gradients and buffers, on the CPU."""

    ours: Tensors
    stock: Tensors
    exact: Tensors
    fusion: Fusion | None


class Trial:
    def __init__(
        self,
        architecture: Architecture,
        dtype: torch.dtype,
        checkpointing: Checkpointing,
        device: str,
    ) -> None:
        self._architecture, self.dtype, self._device = architecture, dtype, torch.device(device)
        self._seed = 0
        torch.manual_seed(self._seed)
        model = _with_varied_constants(architecture.build())
        self._exact = in_double(model)
        self._stock, self._ours = copy.deepcopy(model).to(device), model.to(device)
        if checkpointing != Checkpointing.NONE:
            for each in (self._stock, self._ours):
                architecture.checkpoint(each, checkpointing == Checkpointing.REENTRANT)
        self._optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
        filters = {each.kernel_size for each in model.modules() if isinstance(each, nn.Conv2d)}
        self.floor = WINOGRAD_FLOOR if (3, 3) in filters else FP32_FLOOR
        tables = (name for name, each in model.named_modules() if isinstance(each, nn.Embedding))
        self.embedding_gradients = {f"{name}.weight.grad" for name in tables}
        # Whether its gradients have ReLUs or pools behind them that rounding has flipped.
        self.has_flips = False
        xpufuse.optimize(model, self._optimizer, dtype=dtype)

    def step(self, is_training: bool, is_watched: bool = False) -> Step:
        """A watched step measures the fusion, and is not replayed."""
        for model in (self._ours, self._stock, self._exact):
            model.train(is_training)
        batch, stock, exact = self._batch_without_ties()
        record = xpufuse.record if is_watched else contextlib.nullcontext
        with xpufuse.testing.captured_flops() if is_watched else contextlib.nullcontext() as flops:
            with record() as forward:
                loss, outputs = self._forward(self._ours, batch)
            with record() as backward:
                ours = _results(self._ours, loss, outputs)
        with record() as update:
            self._optimizer.step()  # An evaluation leaves it no gradients.
        if not is_watched:
            return Step(ours, stock, exact, None)
        kernels = (
            [call.operator for call in calls if call.implementation != "reference"]
            for calls in (forward, backward, update)
        )
        return Step(ours, stock, exact, Fusion(flops.share, *kernels))

    def _batch_without_ties(self) -> tuple[Batch, Tensors, Tensors]:
        """Either side of a tie is right, and the two give very different gradients. Our model
        has no say in the choice. In 16 bits ReLUs flip so often that stock's error shows it."""
        is_16_bit = self.dtype != torch.float32
        state = _state(self._ours)
        state_on_cpu = _on_cpu(state)
        for _ in range(MOST_BATCHES_WITH_TIES):
            self._seed += 1
            torch.manual_seed(self._seed)
            batch = self._architecture.batch()
            _load(self._stock, state)
            _load(self._exact, state_on_cpu)
            notes, autocast = Notes(), torch.autocast(self._device.type, self.dtype, is_16_bit)
            with self._architecture.for_stock():
                loss, outputs = self._forward(self._stock, batch, autocast, notes)
                stock = _results(self._stock, loss, outputs)
            mode = Exact(notes, self.floor, minds_kinks=self._stock.training and not is_16_bit)
            with _as_many_updates(self._exact, self._stock):
                loss, outputs = self._forward(self._exact, batch, mode)
            self.has_flips = mode.has_unminded_kinks
            if not mode.has_near_tie:
                return batch, stock, _results(self._exact, loss, outputs)
        raise RuntimeError(f"each of {MOST_BATCHES_WITH_TIES} batches had a near tie")

    def _forward(
        self, model: nn.Module, batch: Batch, *contexts: AbstractContextManager[Any]
    ) -> tuple[Tensor, Any]:
        weight = next(model.parameters())
        inputs = {
            name: each.to(weight.device, weight.dtype if each.is_floating_point() else None)
            for name, each in batch.items()
        }
        model.zero_grad()
        torch.manual_seed(self._seed + (1 << 32))
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(model.training))
            for context in contexts:
                stack.enter_context(context)
            return self._architecture.run(model, inputs)


@torch.no_grad()
def _with_varied_constants(model: nn.Module) -> nn.Module:
    """A weight of zeros would hide the gradients behind it, and one of ones its own omission."""
    for parameter in model.parameters():
        if parameter.min() == parameter.max():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


@contextlib.contextmanager
def _as_many_updates(exact: nn.Module, stock: nn.Module) -> Iterator[None]:
    """A checkpoint updates a BatchNorm's statistics again as it recomputes."""
    momenta = {}
    for name, norm in exact.named_modules():
        if isinstance(norm, _BatchNorm):
            updates = stock.get_submodule(name).num_batches_tracked.cpu() - norm.num_batches_tracked
            momenta[norm], norm.momentum = norm.momentum, 1 - (1 - norm.momentum) ** int(updates)
    yield
    for norm, momentum in momenta.items():
        norm.momentum = momentum


def _state(model: nn.Module) -> Tensors:
    return dict(model.named_parameters()) | dict(model.named_buffers())


@torch.no_grad()
def _load(model: nn.Module, state: Tensors) -> None:
    for name, tensor in _state(model).items():
        tensor.copy_(state[name])


def _results(model: nn.Module, loss: Tensor, outputs: Any) -> Tensors:
    if model.training:
        loss.backward()
    leaves, _ = tree_flatten_with_path(outputs)
    returned = {"loss": loss} | {f"output{keystr(path)}": leaf for path, leaf in leaves}
    # Stock's outputs under autocast, as optimize() returns them.
    widened = {
        name: each.float() if each.dtype == torch.bfloat16 else each
        for name, each in returned.items()
        if isinstance(each, Tensor)
    }
    gradients = {
        f"{name}.grad": each.grad
        for name, each in model.named_parameters()
        if each.grad is not None
    }
    return _on_cpu(widened | gradients | dict(model.named_buffers()))


def _on_cpu(tensors: Tensors) -> Tensors:
    """Copies, for which a GPU is waited for once."""
    copies = {name: each.detach().to("cpu", non_blocking=True) for name, each in tensors.items()}
    for device in {each.device for each in tensors.values() if not each.is_cpu}:
        torch.get_device_module(device).synchronize(device)
    return {name: each.clone() for name, each in copies.items()}
