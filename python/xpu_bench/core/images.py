"""Reads a folder of images into memory."""

import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from xpu_bench.core.console import format_bytes
from xpu_bench.core.devices import available_memory
from xpu_bench.core.errors import BenchError, one_line

SUFFIXES = (
    ".avif",
    ".bmp",
    ".gif",
    ".jpeg",
    ".jpg",
    ".png",
    ".ppm",
    ".pgm",
    ".tif",
    ".tiff",
    ".webp",
)


def find_images(folder: Path) -> list[Path]:
    """Every image under `folder`, in a fixed order. Hidden files and folders are passed over."""

    def refuse(error: OSError) -> None:
        raise BenchError(f"--data: cannot read the folder {error.filename}: {error.strerror}")

    paths: list[Path] = []
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths += (
            Path(parent, name)
            for name in files
            if name.lower().endswith(SUFFIXES) and not name.startswith(".")
        )
    if not paths:
        raise BenchError(f"--data {folder}: found no images ({' '.join(SUFFIXES)})")
    return sorted(paths)


def find_classes(folder: Path) -> dict[str, list[Path]]:
    """The images of each subfolder that has any. Images beside the subfolders have no class."""
    classes: dict[str, list[Path]] = {}
    for path in find_images(folder):
        subfolder, *rest = path.relative_to(folder).parts
        if rest:
            classes.setdefault(subfolder, []).append(path)
    if len(classes) < 2:
        raise BenchError(
            f"--data {folder}: needs a subfolder of images for each of two or more classes, "
            f"but has {len(classes)}"
        )
    return classes


def load_images(paths: list[Path], size: int, channels: int) -> Tensor:
    """[N, channels, size, size] bytes: each image cropped to its central square and resized."""
    needed, available = len(paths) * channels * size**2, available_memory(torch.device("cpu"))
    if needed > available:
        raise BenchError(
            f"--data: {len(paths):,} images at --img-size {size} need {format_bytes(needed)}, "
            f"and {format_bytes(available)} is available"
        )
    pixels = np.empty((len(paths), channels, size, size), np.uint8)
    for index, path in enumerate(paths):
        try:
            with Image.open(path) as image:
                square = ImageOps.fit(_as_bytes(image, channels), (size, size))
        # Pillow's decoders report a damaged file with any of these.
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise BenchError(f"cannot read the image {path}: {one_line(error)}") from None
        pixels[index] = np.atleast_3d(np.asarray(square)).transpose(2, 0, 1)
    return torch.from_numpy(pixels)


def _as_bytes(image: Image.Image, channels: int) -> Image.Image:
    """Upright, with eight bits a channel."""
    ImageOps.exif_transpose(image, in_place=True)
    # Pillow would clip these at 255. It opens a 16-bit PGM as "I".
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format != "TIFF"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("32-bit pixels have no fixed range; save it with 8 or 16 bits")
    return image.convert("L" if channels == 1 else "RGB")


class Shuffler:
    """The rows of each step's batch, in a new order every epoch."""

    def __init__(self, rows: int, batch_size: int, seed: int) -> None:
        self._rows, self._batch_size, self._seed = rows, batch_size, seed
        self._epoch, self._order = -1, torch.empty(0)

    def rows_of(self, step: int) -> Tensor:
        epoch, position = divmod(step, self._rows // self._batch_size)
        if epoch != self._epoch:
            order = np.random.default_rng([self._seed, epoch]).permutation(self._rows)
            self._epoch, self._order = epoch, torch.from_numpy(order)
        return self._order.narrow(0, position * self._batch_size, self._batch_size)
