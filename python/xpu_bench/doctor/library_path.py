"""Prints an LD_LIBRARY_PATH that holds one oneAPI release only: that of the installed torch.

scripts/setup_runtime_env.sh runs this, perhaps before anything is installed.
"""

import os
import re
import sys
from pathlib import Path

from xpu_bench.doctor.toolchain import TorchBuild, installed_torch

# A library, the oneAPI component that has it, and whether that is numbered like the compiler.
COMPONENTS = [
    ("libsycl", "compiler", True),
    ("libdnnl", "dnnl", True),
    ("libtbb", "tbb", False),
    ("libmkl_core", "mkl", True),
    ("libccl", "ccl", False),
]
REQUIRED = ("libsycl", "libdnnl", "libtbb")
RUNTIME = {"libsycl", "libur_loader"}


def libraries_in(folder: Path) -> set[str]:
    return {path.name.partition(".so")[0] for path in folder.glob("lib*.so*")}


def system_folders(component: str, release: str | None) -> list[Path]:
    """A component's folders in oneAPI's installations, with the newest first."""
    usual = [Path("/opt/intel/oneapi"), Path.home() / "intel/oneapi"]
    roots = [Path(root)] if (root := os.environ.get("ONEAPI_ROOT")) else usual
    # oneapi-vars.sh points ONEAPI_ROOT at one release's folder, below the real root.
    roots = [root.parent if re.fullmatch(r"20\d\d\.\d+", root.name) else root for root in roots]
    found = [folder for root in roots for folder in root.glob(f"{component}/20*/lib")]
    found = [
        each for each in found if not release or f"{each.parent.name}.".startswith(f"{release}.")
    ]
    return sorted(found, key=_version, reverse=True)


def _version(folder: Path) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", folder.parent.name)]


def find_folders(torch: TorchBuild) -> list[Path]:
    wheels = [torch.runtime_folder, Path(sys.prefix, "lib")]
    folders = [torch.folder / "lib"]
    for library, component, numbered in COMPONENTS:
        candidates = wheels + system_folders(component, torch.oneapi if numbered else None)
        if folder := next((each for each in candidates if library in libraries_in(each)), None):
            folders.append(folder)
        elif library in REQUIRED:
            release = f" for oneAPI {torch.oneapi}" if torch.oneapi and numbered else ""
            print(f"warning: found no {library}.so{release}", file=sys.stderr)
    return list(dict.fromkeys(folders))


def is_stale(entry: Path, provided: set[str]) -> bool:
    """Whether this is a oneAPI folder that is gone, or that would mix in another release."""
    libraries = libraries_in(entry)
    if libraries & RUNTIME:
        return True
    return "oneapi" in entry.parts and (not entry.is_dir() or bool(libraries & provided))


def main() -> None:
    torch = installed_torch()
    if torch is None:
        sys.exit(f"error: {sys.executable} has no PyTorch; activate its environment, or set PYTHON")
    folders = find_folders(torch)
    provided = {library for folder in folders for library in libraries_in(folder)}
    # A conda environment's libraries would replace the system's in every program. Ours and
    # torch's find that folder by themselves.
    entries = [folder for folder in folders if not (folder.parent / "conda-meta").exists()]
    for entry in map(Path, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))):
        if entry not in folders and is_stale(entry, provided):
            print(f"dropped {entry}", file=sys.stderr)
        else:
            entries.append(entry)
    print(":".join(map(str, dict.fromkeys(entries))))


if __name__ == "__main__":
    main()
