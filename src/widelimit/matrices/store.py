"""The files of a store. docs/formats.md describes them."""

import copy
import errno
import json
import logging
import re
import shutil
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash

from widelimit._util.array_files import read_arrays, write_arrays
from widelimit._util.atomic import clear_abandoned, replacing
from widelimit._util.checks import Array, check_format, file_path
from widelimit._util.errors import DamagedFileError, ResourceError, WidelimitError
from widelimit._util.hashing import json_hash
from widelimit._util.memory import format_bytes
from widelimit.matrices.grid import Grid, Region
from widelimit.matrices.samples import Samples, check_unchanged

_log = logging.getLogger(__name__)
_FORMAT, _FEATURES_FORMAT = "widelimit-gram", "widelimit-features"
_VERSION = 1  # of every format in a store
_MOST_FEATURE_ROWS = 1024
_HEADER = struct.Struct("<8sd16s")  # magic, precision, checksum
_MAGIC = b"WLTILE01"
_TILE_NAME = re.compile(r"(\d+)-(\d+)_(\d+)-(\d+)(?:_(\d+))?\.tile")


def store_root(store: object) -> Path:
    root = file_path("store", store)
    if root.exists() and not root.is_dir():
        raise WidelimitError(f"The store {store} is a file. Name a folder.")
    return root


@contextmanager
def _writing(path: Path, *, first_wins: bool = False) -> Iterator[Path]:
    # A folder of tiles is too long to list at each write, so `make_room` tidies it. The other files are `first_wins`.
    with _explaining(make_folder(path.parent)), replacing(path, first_wins=first_wins, tidy=first_wins) as temporary:
        yield temporary


def make_folder(folder: Path) -> Path:
    with _explaining(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def _explaining(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise ResourceError(
            f"Cannot write to the store at {folder}: {error.strerror}. Finished tiles are kept: "
            f"{'free some disk space' if full else 'make it writable'} and run the same command again."
        ) from None


class MatrixFolder:
    """One matrix: a manifest, whole tiles, and the parts of tiles that are under way."""

    _label = ""  # in the names and checksums of tiles that are means over so many features

    def __init__(self, root: Path, identity: dict[str, Any], grid: Grid) -> None:
        """`grid` applies to a new matrix. One that exists keeps its own."""
        self._key, self._identity = json_hash(identity), identity
        self.path = root / self._key
        self._manifest = self.path / "manifest.json"
        stored = self._stored_grid(grid)
        self.grid, self._described = stored or grid, stored is not None

    def _stored_grid(self, like: Grid) -> Grid | None:
        try:
            manifest = json.loads(self._manifest.read_bytes())
            if isinstance(manifest["version"], int) and manifest["version"] > _VERSION:
                check_format(manifest, _FORMAT, _VERSION, str(self._manifest))
            if manifest.pop("checksum") == json_hash(manifest) and manifest["identity"] == self._identity:
                return Grid(tuple(manifest["row_edges"]), tuple(manifest["column_edges"]), like.symmetric)
        except WidelimitError:
            raise
        except (OSError, ValueError, LookupError, TypeError):
            pass
        return None  # it is written again; the tiles carry their own checks

    def describe(self) -> None:
        if self._described:
            return
        edges = {"row_edges": self.grid.row_edges, "column_edges": self.grid.column_edges}
        manifest = {"format": _FORMAT, "version": _VERSION, "identity": self._identity, **edges}
        with _writing(self._manifest) as temporary:
            temporary.write_text(json.dumps({**manifest, "checksum": json_hash(manifest)}))
        self._described = True

    def _file(self, region: Region, part: bool) -> Path:
        name = f"{region.top}-{region.bottom}_{region.left}-{region.right}{self._label}.tile"
        return self.path / ("parts" if part else "") / name

    def over(self, features: int) -> Self:
        """The same folder, for its tiles that are means over so many features."""
        view = copy.copy(self)
        view._label = f"_{features}"
        return view

    def features_by_tile(self, *, most: int) -> dict[Region, int]:
        """The most that each has, up to a limit."""
        names = filter(None, (_TILE_NAME.fullmatch(path.name) for path in self.path.glob("*.tile")))
        found = sorted((int(name[5]), tuple(map(int, name.groups()[:4]))) for name in names if name[5])
        counts = {edges: count for count, edges in found if count <= most}
        return {region: counts[region[:4]] for region in self.grid if region[:4] in counts}

    def _checksum(self, region: Region, precision: float, values: Array) -> bytes:
        """It covers the matrix and the place too, so that a tile copied elsewhere is refused."""
        digest = xxhash.xxh3_128(f"{self._key}{self._label}".encode() + struct.pack("<4qd", *region[:4], precision))
        digest.update(values.data)
        return digest.digest()

    def precision(self, region: Region) -> float | None:
        """What a whole tile's header states, or None if there is no such tile."""
        with suppress(OSError, struct.error), self._file(region, part=False).open("rb") as file:
            return float(_HEADER.unpack(file.read(_HEADER.size))[1])
        return None

    def read(self, region: Region, *, part: bool, buffer: Array | None = None) -> tuple[Array, float] | None:
        """A tile and its precision, or None if it is missing or damaged."""
        path, size = self._file(region, part), region.bytes // 8
        values = (np.empty(size, "<f8") if buffer is None else buffer[:size]).reshape(region.shape)
        try:
            with path.open("rb") as file:
                magic, precision, checksum = _HEADER.unpack(file.read(_HEADER.size))
                complete = file.readinto(values.data) == values.nbytes
            if complete and magic == _MAGIC and checksum == self._checksum(region, precision, values):
                return values, precision
        except FileNotFoundError:
            return None
        except (OSError, struct.error):
            pass
        if buffer is None:  # a read into a buffer is a first look, and would say it twice
            _log.warning("%s is damaged, and is being computed again.", path)
        return None

    def usable(self, region: Region, precision: float, buffer: Array) -> Array | None:
        """A whole tile that is at least this precise, in `buffer`."""
        found = self.read(region, part=False, buffer=buffer)
        return found[0] if found and found[1] <= precision else None

    def new_buffer(self) -> Array:
        return np.empty(self.grid.largest_tile_bytes // 8, "<f8")

    def write(self, region: Region, values: Array, precision: float, *, part: bool) -> None:
        self.describe()
        values = np.ascontiguousarray(values, "<f8")
        with _writing(self._file(region, part)) as temporary, temporary.open("wb") as file:
            file.write(_HEADER.pack(_MAGIC, precision, self._checksum(region, precision, values)))
            file.write(values.data)

    def parts_of(self, region: Region) -> list[Region]:
        names = filter(None, (_TILE_NAME.fullmatch(path.name) for path in self.path.glob("parts/*.tile")))
        parts = (Region(int(name[1]), int(name[2]), int(name[3]), int(name[4]), False) for name in names)
        return [part for part in parts if region.contains(part)]

    def drop_parts(self, region: Region) -> None:
        for part in self.parts_of(region):
            self._file(part, part=True).unlink(missing_ok=True)

    def drop(self, region: Region) -> None:
        with _explaining(self.path):
            self._file(region, part=False).unlink(missing_ok=True)

    def has(self, region: Region) -> bool:
        return self._file(region, part=False).exists()

    def make_room(self, needed: int | None = None) -> None:
        """For so many more bytes, or else for all the tiles."""
        _make_room(self.path, self.grid.bytes - _size(self.path, "*.tile") if needed is None else needed)


class FeatureFolder:
    """One table of features, in pieces."""

    def __init__(self, root: Path, fingerprint: str, samples: Samples, blocks: list[slice]) -> None:
        self._key = json_hash({"features": fingerprint, "rows": samples.hash, "preprocessing": samples.step_identity})
        self.path, self._x, self._hashes = root / "features" / self._key, samples.raw, samples.row_hashes
        self._unchecked_bytes, self._first = 4 * len(samples) * blocks[-1].stop, 0
        # A piece is at most a tenth of the work.
        self.height = min(_MOST_FEATURE_ROWS, max(1, len(samples) // -(-10 // len(blocks))))

    def window(self, rows: slice) -> Self:
        """The same files, for these samples alone. They start where a piece does."""
        part = copy.copy(self)
        part._x, part._hashes, part._first = self._x[rows], self._hashes[rows], rows.start
        return part

    def make_room(self) -> None:
        if self._unchecked_bytes:
            _make_room(self.path, self._unchecked_bytes - _size(self.path, "*.safetensors"))
            self._unchecked_bytes = 0

    def piece(self, rows: slice, columns: slice, compute: Callable[[slice, slice], Array]) -> Array:
        """It is computed and written if it is missing or damaged."""
        name = f"{self._first + rows.start}-{self._first + rows.stop}_{columns.start}-{columns.stop}"
        path, label = self.path / f"{name}.safetensors", [self._key, name]
        with suppress(FileNotFoundError):
            with suppress(DamagedFileError):
                content, arrays = read_arrays(path, _FEATURES_FORMAT, _VERSION)
                if content == label:
                    return arrays["values"]
            _log.warning("%s is damaged, and is being computed again.", path)
        values = compute(rows, columns)
        self.make_room()
        check_unchanged(self._x[rows], self._hashes[rows])
        with _writing(path) as temporary:
            write_arrays(temporary, _FEATURES_FORMAT, _VERSION, label, {"values": values})
        return values


def shared_fit(
    root: Path, kind: str, key: str, key_of: Callable[[Any], str], fit: Callable[[], tuple[object, dict[str, Array]]]
) -> tuple[Any, dict[str, Array]]:
    """The description and the arrays from whoever ran `fit` first. `key_of` tells which fit a description is of."""
    path, name = root / kind / f"{key}.safetensors", f"widelimit-{kind}"
    if path.exists():
        with suppress(DamagedFileError):
            content, arrays = read_arrays(path, name, _VERSION)
            if key_of(content) == key:
                return content, arrays
        path.unlink(missing_ok=True)
    content, arrays = fit()
    with _writing(path, first_wins=True) as temporary:
        write_arrays(temporary, name, _VERSION, content, arrays)
    return read_arrays(path, name, _VERSION)


def _size(folder: Path, pattern: str) -> int:
    return sum(path.stat().st_size for path in folder.glob(pattern))


def _make_room(folder: Path, needed: int) -> None:
    """Clear away what killed runs were writing, and refuse so many more bytes if they cannot fit."""
    clear_abandoned(folder)
    clear_abandoned(folder / "parts")
    free = shutil.disk_usage(next(path for path in folder.absolute().parents if path.exists())).free
    if needed > free:
        raise ResourceError(
            f"The store needs {format_bytes(needed)} more at {folder.parent}, but the disk has "
            f"{format_bytes(free)} free. Free some space, put the store on another disk, or use fewer samples."
        )
