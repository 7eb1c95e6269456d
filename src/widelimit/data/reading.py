"""`read`: a file or folder in, inputs and targets out."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from widelimit._util.arguments import argument
from widelimit._util.checks import Array, file_path
from widelimit.data.arrays import read_npy, read_npy_folder, read_npz
from widelimit.data.images.folders import PICTURE_SUFFIXES, read_pictures
from widelimit.data.images.records import CIFAR_NAME, IDX_NAME, PICKLED_CIFAR_NAME, read_cifar, read_idx
from widelimit.data.images.shaping import checked_size, common_size, stacked
from widelimit.data.parquet import read_parquet
from widelimit.data.request import Data, Inputs, Request, listed, split_of
from widelimit.data.tables.reading import read_delimited, read_workbook

_TABLE_READERS = dict.fromkeys((".csv", ".tsv", ".tab", ".txt", ".data"), read_delimited)
_TABLE_READERS |= dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), read_workbook)
_READERS = _TABLE_READERS | {".parquet": read_parquet, ".pq": read_parquet, ".npz": read_npz, ".npy": read_npy}
_READERS[".dat"] = read_delimited  # only by name: in a folder, such a file could be anything
_LITTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")
_STRAY_PICTURES = 10  # such as figures, beside a data set of another kind
_FORMS = "CSV, TSV, Excel, Parquet, .npy, .npz, folders of pictures, IDX files and CIFAR's binary batches"


def read(
    path: str | os.PathLike[str],
    *,
    target: str | None = None,
    split: str | None = None,
    size: int | tuple[int, int] | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    dates: str | None = None,
    header: int | None = None,
    sheet: str | None = None,
    categorical: Sequence[str] = (),
    ignore: Sequence[str] = (),
) -> tuple[Inputs, Array | None]:
    r"""Inputs and targets from a table, a folder of pictures, an image set or NumPy's files.

    The options from `encoding` on settle how a table is read, and a message names the one that a file needs.

    Args:
        path: A file or a folder.
        target: The column or array to predict. The default is the one called y, label(s), target(s) or class.
        split: Which part to read, of data that has several. The default is "train".
        size: Resize images to this side, or to (height, width).
        encoding: Of text that is not UTF-8, such as "cp1252".
        delimiter: A character, "tab" or "space".
        decimal: "." or ",", for numbers such as 1,234.
        dates: "dmy", "mdy" or "ymd", for dates such as 01/02/03.
        header: The line of the columns' names, counting from 1, or 0 if there is none.
        sheet: The name of a workbook's sheet.
        categorical: Columns whose values are names, even if they look like numbers.
        ignore: Columns to leave out.

    Returns:
        `(x, y)`. `x` is a data frame for a table, and otherwise an array, with images as (n, height, width, channels).
            `y` holds class names where the data has them, and is None if it has no targets.

    Examples:
        >>> import pathlib, tempfile
        >>> import widelimit as wl
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "houses.csv")
        ...     _ = path.write_text("town;area;price\nAyr;52,5;105\nBath;70,25;190\n")
        ...     x, y = wl.read(path, target="price")
        >>> x
           town   area
        0   Ayr  52.50
        1  Bath  70.25
        >>> y
        array([105, 190])
    """
    request = Request(
        file_path("path", path),
        None if target is None else str(target),
        None if split is None else str(split),
        size=checked_size(size),
        encoding=encoding,
        delimiter=delimiter,
        decimal=decimal,
        dates=dates,
        header=header,
        sheet=sheet,
        categorical=(categorical,) if isinstance(categorical, str) else tuple(categorical),
        ignore=(ignore,) if isinstance(ignore, str) else tuple(ignore),
    )
    x, y = read_request(request)[:2]
    if request.size and x.ndim == 4 and x.shape[1:3] != request.size:
        x = stacked(x, len(x), common_size([x.shape[1:3]], request.size, False))
    return x, y


def read_request(request: Request) -> Data:
    data = _read(request)
    if (request.ignore or request.categorical) and isinstance(data.x, np.ndarray):
        raise request.problem(
            f"{argument('ignore')} and {argument('categorical')} need a table with named columns. Leave them out."
        )
    return data


def _read(request: Request) -> Data:
    path, suffix = request.path, request.path.suffix.lower()
    if not path.exists():
        raise request.problem("there is no such file or folder. Check the path.")
    if path.is_dir():
        return _read_folder(request)
    if suffix in _TABLE_READERS or suffix in (".npy", ".parquet", ".pq"):
        request.choose_split([split] if request.split and (split := split_of(path)) else [])
    if suffix in _READERS:
        return _READERS[suffix](request)
    if suffix in PICTURE_SUFFIXES:
        return read_pictures(request, [path])
    if IDX_NAME.fullmatch(path.name):
        return read_idx(request, [other for other in path.parent.iterdir() if IDX_NAME.fullmatch(other.name)])
    if suffix == ".bin":
        return read_cifar(request, [path])
    raise _unknown(request, [path])


def _read_folder(request: Request) -> Data:
    files = list(_visible_files(request.path, frozenset()))

    def ending(*suffixes: str) -> list[Path]:
        return [path for path in files if path.suffix.lower() in suffixes]

    if (shards := ending(".parquet", ".pq")) and len(ending(*PICTURE_SUFFIXES)) < len(shards) + _STRAY_PICTURES:
        return read_parquet(request, shards)
    for name, reader in ((IDX_NAME, read_idx), (CIFAR_NAME, read_cifar)):
        if batches := [path for path in files if name.fullmatch(path.name)]:
            return reader(request, _in_one_folder(request, batches))
    pictures, arrays, tables = ending(*PICTURE_SUFFIXES), ending(".npy"), ending(*_TABLE_READERS, ".npz")
    splits = [split_of(path.relative_to(request.path)) for path in tables]
    if len(pictures) > max(len(arrays), len(splits) - splits.count(None)):
        return read_pictures(request, files)
    if arrays:
        return read_npy_folder(request, _in_one_folder(request, arrays))
    if not tables:
        raise _unknown(request, files)
    split = request.choose_split({name for name in splits if name})
    if len(chosen := [path for path, name in zip(tables, splits, strict=True) if name == split]) > 1:
        raise request.problem(f"it holds several data files: {listed([path.name for path in chosen])}. Name one.")
    return read_request(replace(request, path=chosen[0], split=None))


def _visible_files(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """In order of their names, and through links, unless those lead in a circle."""
    if (real := folder.resolve()) not in above:
        for path in sorted(folder.iterdir()):
            if not path.name.startswith((".", "~$")) and path.name.lower() not in _LITTER:
                yield from _visible_files(path, above | {real}) if path.is_dir() else [path]


def _in_one_folder(request: Request, files: list[Path]) -> list[Path]:
    if len(folders := {path.parent for path in files}) > 1:
        raise request.problem(f"it holds several data sets ({listed(sorted(folders), 5)}). Name one of them.")
    return files


def _unknown(request: Request, files: list[Path]) -> Exception:
    if any(PICKLED_CIFAR_NAME.fullmatch(path.name) or path.suffix.lower() in (".pkl", ".pickle") for path in files):
        return request.problem("it is pickled, and widelimit never unpickles. Use Parquet, or CIFAR's binary version.")
    return request.problem(f"it holds no data that widelimit reads: {_FORMS}. Unpack or convert it.")
