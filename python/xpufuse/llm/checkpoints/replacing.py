"""Replaces several files of a folder in one step, so that a reader finds all old or all new.

The folder itself cannot be swapped: it may be a mount point or a process's current directory, and
it holds the user's other files. So the new files are written to a work folder inside it, and then:

1. Each name becomes a link to `current/NAME`, where `current` is a link to the old files.
2. One rename points `current` at the new files.
3. The files that `current` leads to move over the links, and links that lead nowhere go.

Step 3 also undoes step 1, and tidies up after a process that was killed.

Where the file system has no links, the new files' folder is renamed to `current`, and they are
copied out of it. Until that is done, `files_in` leads readers there.
"""

import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_WORK = Path(".xpufuse-save")
_OLD, _NEW, _CURRENT, _NEXT = (_WORK / name for name in ("old", "new", "current", "next"))
# Beside a copied set of files, the names of those that it supersedes.
_SUPERSEDED = _WORK / "superseded"
_UNSUPPORTED = errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS


def replace_files(
    folder: Path, write: Callable[[Path], object], superseded: Callable[[Path], Iterable[str]]
) -> None:
    """`write` fills an empty folder. `superseded` names the files of `folder` that go with that."""
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        _settle(folder)
        try:
            (folder / _NEW).mkdir(parents=True)
            write(folder / _NEW)
            if written := [each.name for each in (folder / _NEW).iterdir()]:
                _commit(folder, written, set(superseded(folder)))
        finally:
            _settle(folder)


def files_in(folder: Path) -> Path:
    """The folder that holds them whole, which is another only while they are being copied."""
    is_copying = (folder / _SUPERSEDED).exists() and (folder / _CURRENT).exists()
    return folder / _CURRENT if is_copying else folder


def _commit(folder: Path, written: list[str], superseded: set[str]) -> None:
    names = sorted(superseded.union(written))
    for name in written:
        if (folder / name).is_dir():
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(folder / name))
        if (folder / name).exists():
            with _if_supported():
                shutil.copymode(folder / name, folder / _NEW / name)
        _sync(folder / _NEW / name)
    _sync(folder / _NEW)
    with _if_supported():
        (folder / _CURRENT).symlink_to(_OLD.name)
    if (folder / _CURRENT).is_symlink():
        _lead_through_current(folder, names)
        _link(folder, _CURRENT, _NEW.name)
    else:
        (folder / _SUPERSEDED).write_text("\n".join(names))
        _sync(folder / _SUPERSEDED, folder / _WORK, folder)
        (folder / _NEW).rename(folder / _CURRENT)
    _sync(folder / _WORK)


def _lead_through_current(folder: Path, names: list[str]) -> None:
    (folder / _OLD).mkdir()
    for name in names:
        file, kept = folder / name, folder / _OLD / name
        if file.is_symlink():  # As in the Hub's cache.
            kept.symlink_to(file.resolve())
        elif file.exists():
            with _if_supported():
                kept.hardlink_to(file)
            if not kept.exists():
                _sync(Path(shutil.copy(file, kept)))
    _sync(folder / _OLD, folder / _WORK, folder)
    for name in names:
        _link(folder, name, _CURRENT / name)
    _sync(folder)


def _link(folder: Path, name: str | Path, target: str | Path) -> None:
    (folder / _NEXT).symlink_to(target)
    (folder / _NEXT).replace(folder / name)


def _settle(folder: Path) -> None:
    """Leaves the files that readers find as plain files, and no work folder."""
    if not (folder / _WORK).exists():
        return
    if files_in(folder) != folder:
        _copy_out(folder)
    for file in list(folder.iterdir()):
        name = file.name
        if file.is_symlink() and file.readlink() == _CURRENT / name:
            if os.path.lexists(folder / _CURRENT / name):
                (folder / _CURRENT / name).replace(file)
            else:
                file.unlink()
    _sync(folder, folder.resolve().parent)
    shutil.rmtree(folder / _WORK)


def _copy_out(folder: Path) -> None:
    """All the old files go first, so another program may miss a file, but finds no mixture."""
    for name in (folder / _SUPERSEDED).read_text().splitlines():
        (folder / name).unlink(missing_ok=True)
    for file in (folder / _CURRENT).iterdir():
        _sync(shutil.copyfile(file, folder / _NEXT))
        (folder / _NEXT).replace(folder / file.name)
    _sync(folder)
    (folder / _CURRENT).rename(folder / _NEW)
    _sync(folder / _WORK)


def _sync(*paths: Path) -> None:
    for path in paths:
        # A parent may be unreadable, and some file systems cannot sync a folder.
        with _if_supported(errno.EACCES, errno.EINVAL, errno.EROFS), _opened(path) as descriptor:
            os.fsync(descriptor)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Writers take turns, or one would tidy away the other's work."""
    with _opened(folder) as descriptor:
        with suppress(OSError):  # NFS locks no folders.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with suppress(OSError):  # Closing would not do, if the process has forked meanwhile.
                fcntl.flock(descriptor, fcntl.LOCK_UN)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _if_supported(*other_codes: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, *other_codes):
            raise
