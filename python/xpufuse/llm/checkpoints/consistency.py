"""Checks that a configuration and the tensors describe the same model."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from xpufuse.llm.checkpoints.parts import CheckpointError, is_size

# A model without data costs nothing for its widths, but a module for each of these.
_LAYERS = re.compile(r"((num|n)_(\w+_)?|encoder_|decoder_)(layers?|blocks)")
_EXPERTS = re.compile(r"(moe_)?(num|n)_(\w+_)?experts")
_POSITIVE = re.compile(r"rope_theta|rotary_emb_base|max_position_embeddings|n_positions")
_NOT_NEGATIVE = re.compile(r"\w*norm_eps(ilon)?")
# Elements. Tables of positions and masks are not stored, so no tensor bounds them.
_LARGEST_TABLE = 1 << 30
# Older models stored these tables, which are now computed.
_COMPUTED = re.compile(
    r"\.((attn|attention)\.(masked_bias|bias|causal_mask)|inv_freq|position_ids|embed_positions)$"
)
# A model for text leaves out the encoders of images and sound.
_ENCODERS = re.compile(r"(model\.)?(embed_)?(vision|visual|audio|multi_modal_projector)")


def check_numbers(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Of the file's own values, since even transformers' configuration makes a list of layers."""
    widest = max((size for each in tensors.values() for size in each.shape), default=0)
    for name, value in config.items():
        if isinstance(value, Mapping):
            if not _ENCODERS.match(name):
                check_numbers(value, tensors)
        elif isinstance(value, int | float) and (fault := _fault(name, value, tensors, widest)):
            raise CheckpointError(f"its configuration has {name} {value}, {fault}")
    # Any model's cache takes this, so no model's configuration checks it.
    window = config.get("sliding_window")
    if window not in (None, 0) and not is_size(window):
        raise CheckpointError(f"its configuration has sliding_window {window!r}, not a size")
    heads, shared = config.get("num_attention_heads"), config.get("num_key_value_heads")
    if isinstance(heads, int) and isinstance(shared, int) and shared and heads % shared:
        raise CheckpointError(
            f"its configuration has num_key_value_heads {shared}, which does not divide "
            f"num_attention_heads {heads}"
        )


def _fault(name: str, value: float, tensors: Mapping[str, Tensor], widest: int) -> str | None:
    if _LAYERS.fullmatch(name) and value > len(tensors):
        return f"but there are only {len(tensors)} tensors"
    if _EXPERTS.fullmatch(name) and value > max(widest, len(tensors)):
        return "but no tensor has room for so many"
    if _POSITIVE.fullmatch(name) and not 0 < value < math.inf:
        return "which must be positive and finite"
    if _NOT_NEGATIVE.fullmatch(name) and not 0 <= value < math.inf:
        return "which must be finite and not negative"
    return "which is not a number" if isinstance(value, float) and math.isnan(value) else None


def check_shapes(model: nn.Module, stored: Mapping[str, Tensor]) -> None:
    """Of the tensors that have the model's own names. transformers may rename others."""
    prefix = getattr(model, "base_model_prefix", "")
    for name, wanted in sorted(model.state_dict().items()):
        found = stored.get(name, stored.get(name.removeprefix(f"{prefix}.")))
        if found is None:
            continue
        if found.shape != wanted.shape:
            raise _mismatch(name, f"is {list(found.shape)}", wanted)
        if wanted.is_floating_point() and not (found.is_floating_point() and found.itemsize > 1):
            raise CheckpointError(f"{name} is {found.dtype}, but nothing says how it is quantized")


def check_size(skeleton: nn.Module, stored: Mapping[str, Tensor]) -> None:
    """transformers allocates what is missing before it reports that, so that must be little."""
    size, parameters = sum(map(Tensor.numel, stored.values())), dict(skeleton.named_parameters())
    if sum(map(Tensor.numel, parameters.values())) > 2 * size:
        raise _missing(parameters.keys() - stored.keys())
    for name, buffer in skeleton.named_buffers():
        if buffer.numel() > max(size, _LARGEST_TABLE):
            raise CheckpointError(f"the configuration makes {name} {list(buffer.shape)}, too large")


def check_report(model: nn.Module, report: Mapping[str, Any]) -> None:
    """The one that transformers gives of loading."""
    if report["missing_keys"]:
        raise _missing(report["missing_keys"])
    if report["mismatched_keys"]:
        first = min(report["mismatched_keys"])
        name = first if isinstance(first, str) else first[0]  # transformers 5 adds the shapes.
        raise _mismatch(name, "has another shape", model.state_dict()[name])
    check_all_used(model, report["unexpected_keys"])


def check_all_used(model: nn.Module, unused: Iterable[str]) -> None:
    """A bias, a scale or a whole layer that the model leaves out would change its results."""
    names = [name for name in unused if not (_COMPUTED.search(name) or _ENCODERS.match(name))]
    if names:
        more = f", nor for {len(names) - 1} more tensors" if len(names) > 1 else ""
        kind = type(model).__name__
        raise CheckpointError(f"{kind}, as configured, has no use for {min(names)}{more}")


def _missing(names: Iterable[str]) -> CheckpointError:
    first, *others = sorted(names)
    more = f", and so are {len(others)} more tensors" if others else ""
    return CheckpointError(f"{first} is missing{more}")


def _mismatch(name: str, stored: str, wanted: Tensor) -> CheckpointError:
    return CheckpointError(f"{name} {stored}, but the configuration makes it {list(wanted.shape)}")
