"""Files that are either complete or absent."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from widelimit.core.errors import WidelimitError


def check_writable(path: Path) -> None:
    """Refuse a destination that cannot be written. Call it before long work, too."""
    folder = path.resolve().parent
    if path.exists() and not path.is_file():
        raise WidelimitError(f"Cannot write {path}: it is a folder or a device. Name an ordinary file.")
    if not folder.is_dir():
        raise WidelimitError(f"Cannot write {path}: the folder {folder} does not exist. Create it first.")
    if not os.access(folder, os.W_OK):
        raise WidelimitError(f"Cannot write {path}: the folder {folder} is read-only. Choose another.")


@contextmanager
def replacing(path: Path, *, first_wins: bool = False) -> Iterator[Path]:
    """Yield an empty temporary file to write. It replaces `path` only if the block succeeds.

    With `first_wins`, a file that another process has put there meanwhile stays.
    """
    check_writable(path)
    path = path.resolve()  # write through a symbolic link, as open() would
    temporary = path.with_name(f".{secrets.token_hex(8)}.partial")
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
