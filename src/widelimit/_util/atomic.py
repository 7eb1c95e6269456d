"""Files that are either complete or absent."""

import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from widelimit._util.errors import WidelimitError

_UNFINISHED = f".{'[0-9a-f]' * 16}.partial"  # narrow, since the folder may be the user's own
_ABANDONED_SECONDS = 3600


def check_writable(path: Path) -> None:
    """Refuse a destination that cannot be written. Call it before long work, too."""
    try:
        folder, is_taken = path.resolve().parent, path.exists() and not path.is_file()
    except OSError as error:  # as for too long a name, or a folder that may not be entered
        raise WidelimitError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
    if is_taken:
        raise WidelimitError(f"Cannot write {path}: it is a folder or a device. Name an ordinary file.")
    if not folder.is_dir():
        raise WidelimitError(f"Cannot write {path}: the folder {folder} does not exist. Create it first.")
    if not os.access(folder, os.W_OK):
        raise WidelimitError(f"Cannot write {path}: the folder {folder} is read-only. Choose another.")


@contextmanager
def replacing(path: Path, *, first_wins: bool = False, tidy: bool = True) -> Iterator[Path]:
    """Yield an empty temporary file to write. It replaces `path` only if the block succeeds.

    With `first_wins`, a file that another process has put there meanwhile stays. `tidy` first clears away what
    killed writes left in the folder, which takes a listing of it.
    """
    check_writable(path)
    path = path.resolve()  # write through a symbolic link, as open() would
    if tidy:
        clear_abandoned(path.parent)
    temporary = _unfinished_beside(path)
    try:
        temporary.touch()
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if first_wins:
            with suppress(OSError):  # it exists, or the file system has no hard links
                os.link(temporary, path)
        if not (first_wins and path.exists()):
            os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def scratch_folder(beside: Path) -> Iterator[Path]:
    """For a library that makes temporary files under names of its own, which nothing could clear away after a kill."""
    folder = _unfinished_beside(beside)
    try:
        folder.mkdir()
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _unfinished_beside(path: Path) -> Path:
    return path.with_name(f".{secrets.token_hex(8)}.partial")


def clear_abandoned(folder: Path) -> None:
    """Remove what killed processes were writing. Anything recent stays, since its writer may be alive."""
    for path in folder.glob(_UNFINISHED):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                (shutil.rmtree if path.is_dir() else os.unlink)(path)
