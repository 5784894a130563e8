"""Finds and opens a checkpoint's files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from xpufuse.llm.checkpoints.names import CONFIG, INDEX, SINGLE
from xpufuse.llm.checkpoints.parts import CheckpointError, blamed_on
from xpufuse.llm.checkpoints.replacing import files_in

_LENGTH_BYTES = 8


def folder_of(source: str | Path, revision: str | None) -> Path:
    if Path(source).is_dir():
        return files_in(Path(source))
    if isinstance(source, Path) or Path(source).exists() or source.startswith((".", "/", "~")):
        raise CheckpointError("it is not a folder")
    patterns = ["*.json", "*.safetensors"]
    return Path(snapshot_download(source, revision=revision, allow_patterns=patterns))


@contextmanager
def unchanged(folder: Path) -> Iterator[None]:
    """A save by another process between two of our reads would give a mixture."""

    def version() -> object:
        status = (folder / CONFIG).stat() if (folder / CONFIG).exists() else None
        return status and (status.st_ino, status.st_mtime_ns)

    before = version()
    yield
    if version() != before:
        raise CheckpointError("it was saved over while it was being read")


def read_json(path: Path) -> dict[str, Any]:
    with blamed_on(f"{path.name} cannot be read"):
        found = json.loads(path.read_bytes())
    if not isinstance(found, dict):
        raise CheckpointError(f"{path.name} does not hold a JSON object")
    return found


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """They are mapped, and take memory only when they are used."""
    if (folder / SINGLE).exists():
        return _read(folder / SINGLE)
    if (folder / INDEX).exists():
        return _read_shards(folder, read_json(folder / INDEX).get("weight_map"))
    # AutoGPTQ names its file after its settings.
    found = [each for each in folder.glob("*.safetensors") if each.exists()]
    if len(found) != 1:
        raise CheckpointError(f"it has {len(found)} .safetensors files, and no {INDEX}")
    return _read(found[0])


def _read_shards(folder: Path, files: object) -> dict[str, Tensor]:
    if not isinstance(files, dict) or not all(isinstance(each, str) for each in files.values()):
        raise CheckpointError(f"{INDEX} has no weight_map from tensors to files")
    shards: dict[str, dict[str, Tensor]] = {}
    for name, file in files.items():
        if file not in shards:
            with blamed_on(f"{INDEX} names a file that cannot be read"):
                if not (folder / file).is_file():
                    raise CheckpointError(f"{name} should be in {file}, which is missing")
            shards[file] = _read(folder / file)
        if name not in shards[file]:
            raise CheckpointError(f"{name} is not in {file}, where {INDEX} puts it")
    # transformers also loads the tensors that the index leaves out.
    tensors = {name: each for shard in shards.values() for name, each in shard.items()}
    return tensors | {name: shards[file][name] for name, file in files.items()}


def _read(path: Path) -> dict[str, Tensor]:
    try:
        tensors: dict[str, Tensor] = load_file(path)
    except SafetensorError as error:
        raise CheckpointError(_where_it_ends(path) or f"{path.name} is damaged: {error}") from None
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path.name} cannot be read: {error}") from None
    return tensors


def _where_it_ends(path: Path) -> str | None:
    """safetensors says only that a file is incomplete."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = _LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if start > size:
            return f"{path.name} ends after {size} bytes, before its first tensor"
        try:
            header = json.loads(file.read(start - _LENGTH_BYTES))
            header.pop("__metadata__", None)
            ends = {name: start + each["data_offsets"][1] for name, each in header.items()}
        except (ValueError, LookupError, TypeError, AttributeError):
            return None
    lost = sorted((name for name in ends if ends[name] > size), key=ends.__getitem__)
    if not lost:
        return None
    return f"{lost[0]} is cut off: {path.name} has {size} of its {ends[lost[-1]]} bytes"
