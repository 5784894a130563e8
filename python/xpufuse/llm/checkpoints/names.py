"""The names of a checkpoint's files."""

import re
from pathlib import Path

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
# The tools' own files, from before config.json had a quantization_config, and their methods.
TOOL_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def checkpoint_files(folder: Path, variant: str | None) -> list[str]:
    """Those that a new checkpoint supersedes. The weights of another variant are not among them."""
    tag = re.escape(f".{variant}") if variant else ""
    weights = re.compile(
        rf"model{tag}(-\d{{5}}-of-\d{{5}})?\.safetensors|model\.safetensors\.index{tag}\.json"
    )
    return [
        file.name
        for file in folder.iterdir()
        if (file.name in (CONFIG, GENERATION_CONFIG, *TOOL_CONFIGS) or weights.fullmatch(file.name))
        and not file.is_dir()
    ]
