"""Factored training matrices, kept on disk between commands. Whatever goes wrong with it only costs time."""

import logging
import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xxhash

from widelimit._llvm.machine import cache_folder
from widelimit._util.atomic import replacing
from widelimit._util.checks import Array
from widelimit._util.errors import WidelimitError
from widelimit.solvers.cholesky import factor_bytes

_log = logging.getLogger(__name__)
_DIGEST_BYTES = 16
_ENTRIES = f"{'[0-9a-f]' * 32}.factor"  # narrow, since the folder may be the user's own


@dataclass(frozen=True)
class FactorCache:
    """An entry is a checksum and then float64 numbers. Those that were used longest ago make room for a new one."""

    folder: Path = field(default_factory=lambda: cache_folder() / "factors")
    most_bytes: int = 2_000_000_000
    fewest_rows: int = 1000

    def takes(self, rows: int) -> bool:
        return rows >= self.fewest_rows and factor_bytes(rows) <= self.most_bytes

    def read(self, key: str, memory: int) -> Array | None:
        """The numbers end to end, mapped: fresh memory for a copy can take fifty times as long as their check.

        Entries are replaced or removed, and never changed, so a mapped one stays as it was checked.
        """
        path = self._path(key)
        try:
            if not path.is_file() or path.stat().st_size > min(memory, self.most_bytes):
                return None
            contents = np.asarray(np.memmap(path, np.uint8, "r"))
            digest, numbers = contents[:_DIGEST_BYTES].tobytes(), contents[_DIGEST_BYTES:].view(np.float64)
        except (OSError, ValueError):  # it is empty, or ends inside a number
            return None
        if digest != _checksum(key, [numbers]):
            return None
        with suppress(OSError):
            os.utime(path)
        return numbers

    def write(self, key: str, parts: Sequence[Array]) -> None:
        """`parts` are float64 vectors."""
        size = _DIGEST_BYTES + sum(part.nbytes for part in parts)
        if size > self.most_bytes:
            return
        try:
            for folder in (self.folder.parent, self.folder):  # a factor tells much about the samples
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._make_room(size)
            if shutil.disk_usage(self.folder).free < 2 * size:
                raise OSError("it would take over half of the free disk")
            with replacing(self._path(key)) as temporary, temporary.open("wb") as file:
                file.writelines([_checksum(key, parts), *(part.data for part in parts)])
        except (OSError, WidelimitError) as error:
            _log.info("The factored matrix cannot be cached, so standard deviations will need it again: %s", error)

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.factor"

    def _make_room(self, size: int) -> None:
        entries = []
        for path in self.folder.glob(_ENTRIES):
            with suppress(FileNotFoundError):  # another process has made room too
                entries.append((path.stat(), path))
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            if (size := size + status.st_size) > self.most_bytes:
                path.unlink(missing_ok=True)


def _checksum(key: str, parts: Iterable[Array]) -> bytes:
    """With the key, so that an entry under another's name counts as damaged."""
    digest = xxhash.xxh3_128(key.encode())
    for part in parts:
        digest.update(part.data)
    return digest.digest()
