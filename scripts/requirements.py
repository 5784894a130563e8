"""Prints one group of pyproject.toml's requirements, so that pip can install it without a build."""

import sys
import tomllib
from pathlib import Path

if __name__ == "__main__":
    settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    groups = {
        # pip adds CMake and Ninja by itself only to an isolated build.
        "build": [*settings["build-system"]["requires"], "cmake>=3.24", "ninja"],
        "run": settings["project"]["dependencies"],
        **settings["project"]["optional-dependencies"],
    }
    print(*groups[sys.argv[1]], sep="\n")
