"""Finds a language model's blocks and linear layers by their structure."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from xpufuse.llm.weights import QuantizedWeight
from xpufuse.runtime.torch_internals import own_parameters


class Layer(NamedTuple):
    module: nn.Module
    is_transposed: bool  # Its weight is [in, out].

    @property
    def weight(self) -> Tensor:
        """As [out, in]."""
        return self.turned(self.module.get_parameter("weight").detach())

    def replace_weight(self, weight: QuantizedWeight) -> None:
        self.module.weight = nn.Parameter(self.turned(weight), requires_grad=False)

    def turned(self, weight: Tensor) -> Tensor:
        return weight.t() if self.is_transposed else weight


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and type(child).forward is not nn.Module.forward:
            yield child
        else:
            yield from blocks_of(child)


def linear_layers(module: nn.Module) -> dict[str, Layer]:
    """By name. They include the layers that GPT-2 calls Conv1D."""
    layers = {}
    for name, each in module.named_modules():
        weight = own_parameters(each).get("weight")
        if weight is None or weight.dim() != 2:
            continue
        if isinstance(each, nn.Linear):
            layers[name] = Layer(each, False)
        elif weight.shape == (vars(each).get("nx"), vars(each).get("nf")):
            layers[name] = Layer(each, True)
    return layers


def head_of(model: nn.Module) -> nn.Module | None:
    """The layer that makes the logits."""
    head: nn.Module | None = getattr(model, "get_output_embeddings", lambda: None)()
    return head


def adapters_of(model: nn.Module) -> set[nn.Module]:
    """PEFT's, which stay exact and trainable."""
    holders = [
        getattr(module, name, None)
        for module in model.modules()
        for name in (*getattr(module, "adapter_layer_names", ()), "modules_to_save")
    ]
    return {each for one in holders if isinstance(one, nn.Module) for each in one.modules()}


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(each, QuantizedWeight) for each in model.parameters())
