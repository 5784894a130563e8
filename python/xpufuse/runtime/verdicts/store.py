"""Verdicts on disk: a folder for each set-up, and a small file for each class of problem.

The first writer of a file wins, so processes that share the folder agree. A file that cannot be
read or written is as good as absent.
"""

import functools
import hashlib
import json
import os
import sys
import uuid
from contextlib import suppress
from pathlib import Path
from typing import get_args

import torch

from xpufuse.runtime.backends.base import Hardware
from xpufuse.runtime.revision import REVISION
from xpufuse.runtime.verdicts.verdict import Outcome, Verdict

_LONGEST_FILE = 1 << 14
_LIBRARY_SUFFIXES = ".so", ".pyd", ".dll", ".dylib"


class Store:
    def __init__(self, backend: str, hardware: Hardware) -> None:
        root = _root()
        setup = hardware.name, hardware.driver, str(torch.__version__), REVISION, _build(backend)
        self.folder = None if root is None else root / f"{backend}-{_digest(repr(setup))}"

    def read(self, problem: str) -> Verdict | None:
        entry = _entry(self._path(problem)) if self.folder else None
        return entry[1] if entry and entry[0] == problem else None

    def settle(self, problem: str, verdict: Verdict, reopened: Verdict | None = None) -> Verdict:
        """Writes the verdict, and returns it or that of a process which came first."""
        if self.folder is None:
            return verdict
        path, draft = self._path(problem), self.folder / f"{uuid.uuid4().hex}.draft"
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_text(json.dumps({"problem": problem, **verdict._asdict()}))
                with suppress(OSError):  # It exists, or the file system has no links.
                    os.link(draft, path)
                if self.read(problem) in (None, reopened):
                    draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
        first = self.read(problem)
        return verdict if first is None or first == reopened else first

    def entries(self) -> list[tuple[str, Verdict]]:
        with suppress(OSError):
            paths = self.folder.glob("*.json") if self.folder else ()
            return sorted(filter(None, map(_entry, paths)))
        return []

    def _path(self, problem: str) -> Path:
        assert self.folder is not None
        return self.folder / f"{_digest(problem)}.json"


def _entry(path: Path) -> tuple[str, Verdict] | None:
    with suppress(OSError, ValueError, RecursionError):
        if not path.is_file() or path.stat().st_size > _LONGEST_FILE:
            return None
        match json.loads(path.read_bytes()):
            case {
                "problem": str(problem),
                "outcome": outcome,
                "evidence": str(evidence),
                "allowance": float(allowance),
            } if outcome in get_args(Outcome):
                return problem, Verdict(outcome, evidence, allowance)
    return None


def _root() -> Path | None:
    if chosen := os.environ.get("XPUFUSE_CACHE_DIR"):
        return Path(chosen).absolute()
    # Without a home, the "~" in this is left as it is.
    of_torch = Path(torch.hub.get_dir()).parent
    return None if of_torch.parts[:1] == ("~",) else of_torch.absolute() / "xpufuse"


@functools.cache
def _build(backend: str) -> list[tuple[str, int, int]]:
    """The back end's libraries, by size and date. Reading them would delay every start."""
    folders = sys.modules["xpufuse"].__path__  # An editable install has two.
    files = (file for folder in folders for file in Path(folder).rglob(f"*{backend}*"))
    stats = [(file.name, file.stat()) for file in files if file.suffix in _LIBRARY_SUFFIXES]
    return sorted((name, stat.st_size, int(stat.st_mtime)) for name, stat in stats)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]
