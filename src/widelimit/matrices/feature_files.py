"""Features in a store. docs/formats.md describes the files."""

import copy
import logging
from pathlib import Path
from typing import Any, Self

import numpy as np

from widelimit._util.array_files import read_arrays, write_arrays
from widelimit._util.checks import Array
from widelimit._util.errors import DamagedFileError
from widelimit._util.hashing import data_hash, json_hash, sample_hashes
from widelimit.matrices.preprocessing import identity
from widelimit.matrices.store import check_unchanged, make_room, writing

_log = logging.getLogger(__name__)
_FORMAT = "widelimit-features"
_VERSION = 1
_MOST_ROWS = 1024


class FeatureFolder:
    def __init__(self, root: Path, fingerprint: str, x: Array, step: Any, blocks: list[slice]) -> None:
        self._key = json_hash({"features": fingerprint, "rows": data_hash(x), "preprocessing": identity(step)})
        self.path, self._x, self._hashes = root / "features" / self._key, x, sample_hashes(x)
        self._unchecked_bytes, self._first = 4 * len(x) * blocks[-1].stop, 0
        self.height = min(_MOST_ROWS, max(1, len(x) // -(-10 // len(blocks))))  # a piece is at most a tenth of the work

    def window(self, rows: slice) -> Self:
        """The same files, for these samples alone. They start where a piece does."""
        part = copy.copy(self)
        part._x, part._hashes, part._first = self._x[rows], self._hashes[rows], rows.start
        return part

    def make_room(self) -> None:
        if self._unchecked_bytes:
            make_room(self.path, "*.safetensors", self._unchecked_bytes)
            self._unchecked_bytes = 0

    def _place(self, rows: slice, columns: slice) -> tuple[Path, list[str]]:
        name = f"{self._first + rows.start}-{self._first + rows.stop}_{columns.start}-{columns.stop}"
        return self.path / f"{name}.safetensors", [self._key, name]

    def read(self, rows: slice, columns: slice) -> Array | None:
        """None if the piece is missing or damaged."""
        path, label = self._place(rows, columns)
        try:
            content, arrays = read_arrays(path, _FORMAT, _VERSION)
            if content == label:
                return arrays["values"]
        except FileNotFoundError:
            return None
        except DamagedFileError:
            pass
        _log.warning("%s is damaged, and is being computed again.", path)
        return None

    def write(self, rows: slice, columns: slice, values: Array) -> None:
        self.make_room()
        check_unchanged(self._x[rows], self._hashes[rows])
        path, label = self._place(rows, columns)
        with writing(path) as temporary:
            write_arrays(temporary, _FORMAT, _VERSION, label, {"values": np.asarray(values, np.float32)})
