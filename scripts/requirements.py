"""Prints one group of pyproject.toml's requirements, so that pip can install it without a build."""

import importlib.metadata
import importlib.util
import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

SETTINGS = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
GROUPS = {
    # pip adds CMake and Ninja by itself only to an isolated build.
    "build": [*SETTINGS["build-system"]["requires"], "cmake>=3.24", "ninja"],
    "uv": ["uv"],
    "auditwheel": ["auditwheel>=6.3", "patchelf"],
    "run": SETTINGS["project"]["dependencies"],
    **SETTINGS["project"]["optional-dependencies"],
}


def requirements(group: str) -> Iterator[str]:
    for requirement in GROUPS[group]:
        if own := re.fullmatch(r"xpufuse\[(.*)]", requirement):
            for extra in own[1].split(","):
                yield from requirements(extra)
        else:
            yield requirement


if __name__ == "__main__":
    wanted = list(requirements(sys.argv[1]))
    # The newest torchvision, which timm brings, would replace an older torch. So would accelerate.
    if "timm" in wanted and importlib.util.find_spec("torch"):
        wanted.append(f"torch=={importlib.metadata.version('torch')}")
    print(*wanted, sep="\n")
