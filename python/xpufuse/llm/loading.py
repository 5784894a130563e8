"""llm.load(). transformers loads on the first call."""

from pathlib import Path
from typing import Any

import torch

from xpufuse import extras
from xpufuse.llm.checkpoints.parts import errors_from
from xpufuse.llm.optimization import check_choices, optimize, quantize_head


def load(
    source: str | Path,
    dtype: torch.dtype | None = None,
    *,
    head: str | None = None,
    revision: str | None = None,
    **config: Any,
) -> Any:
    """An optimized model from a GPTQ, AWQ or bitsandbytes NF4 checkpoint, on the CPU.

    `source` is a folder or a name on the Hugging Face Hub. `head` quantizes the output layer, which
    these checkpoints leave alone. Other keywords override the model's configuration.
    """
    with extras.importing("llm", "llm.load"):
        from xpufuse.llm.checkpoints.files import folder_of, unchanged
        from xpufuse.llm.checkpoints.reading import load_model

    check_choices("llm.load", dtype, head=head)
    with errors_from(f"llm.load: {source}"):
        folder = folder_of(source, revision)
        with unchanged(folder):
            model = load_model(folder, dtype, config)
    for layer, weight in quantize_head(model, head).items():
        layer.replace_weight(weight)
    return optimize(model)
