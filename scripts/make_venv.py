"""Creates the project's virtual environment, which borrows this Python's torch if it has one.

A user's torch is often a build for their GPU, which pip must not replace with its default.
"""

import importlib.util
import sys
import sysconfig
import venv
from pathlib import Path

OLDEST_PYTHON = (3, 11)


def holds_packages(folder: Path) -> bool:
    return any(folder.glob("*.dist-info")) or (folder / "torch").is_dir()


def main(folder: Path) -> None:
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(
            f"error: xpufuse needs Python 3.11 or newer, but {sys.executable} is "
            f"{sysconfig.get_python_version()}; name another with make PYTHON=python3.12"
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        sys.exit(f"error: {sys.executable} has no C headers; install python3-dev or python3-devel")
    if importlib.util.find_spec("ensurepip") is None:
        sys.exit(f"error: {sys.executable} cannot make an environment; install python3-venv")

    venv.create(folder, with_pip=True, symlinks=True)
    if importlib.util.find_spec("torch") is not None:
        # Unlike --system-site-packages, this also works when torch is in another venv.
        packages = sysconfig.get_path("purelib", "venv", {"base": str(folder)})
        # Not the standard library: pip hides what a .pth file lists from an isolated build.
        lent = [entry for entry in sys.path[1:] if holds_packages(Path(entry))]
        Path(packages, "borrowed-torch.pth").write_text("\n".join(lent) + "\n")
        print(f"{folder} uses the torch of {sys.executable}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
