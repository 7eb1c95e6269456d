"""Image sets as binary records: the batches of CIFAR-10 and CIFAR-100, and the IDX files of MNIST and its relatives."""

import gzip
import math
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.memory import budget, require
from widelimit.data.request import Data, Request, listed

CIFAR_NAME = re.compile(r"(data_batch_\d+|test_batch|train|test)\.bin", re.IGNORECASE)
PICKLED_CIFAR_NAME = re.compile(r"data_batch_\d+|test_batch")
_CIFAR_VALUES = 3 * 32 * 32
IDX_NAME = re.compile(r"(.*?)[-_.]?(images|labels)?[-_.]idx\d?([-_.]ubyte)?(\.gz)?$", re.IGNORECASE)
_IDX_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_DAMAGE = (ValueError, EOFError, gzip.BadGzipFile, zlib.error)


def read_cifar(request: Request, files: Sequence[Path]) -> Data:
    splits = {path: "test" if path.name.lower().startswith("test") else "train" for path in files}
    if request.path.is_dir():
        split = request.choose_split(set(splits.values()))
        files = [path for path in files if splits[path] == split]
    request.require_memory(3 * sum(path.stat().st_size for path in files), "Use fewer files.")
    hundred = files[0].stem.lower() in ("train", "test")  # its records begin with a coarse label and a fine one
    records = np.concatenate([_cifar_records(request.at(path), _CIFAR_VALUES + 1 + hundred) for path in files])
    x = np.ascontiguousarray(records[:, -_CIFAR_VALUES:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
    choices = ["coarse_label", "fine_label"] if hundred else ["label"]
    if (target := request.choose_target(choices, choices[-1:])) is None:
        return Data(x, None)
    y, names_file = records[:, choices.index(target)], f"{target}_names.txt" if hundred else "batches.meta.txt"
    if not (path := files[0].with_name(names_file)).is_file():
        return Data(x, y.astype(np.int64), request.target)
    names = np.array(path.read_text("utf-8-sig", "replace").split())
    if y.max() >= len(names):
        raise request.problem(
            f"it has the label {y.max()}, but {names_file} names {len(names)} classes. Copy it again."
        )
    return Data(x, names[y], request.target)


def _cifar_records(request: Request, size: int) -> Array:
    values = np.fromfile(request.path, np.uint8)
    if not len(values) or len(values) % size:
        raise request.problem(
            f"it is cut short or is not a CIFAR batch, of {size:,} bytes a record. Download it again."
        )
    return values.reshape(-1, size)


def read_idx(request: Request, files: Sequence[Path]) -> Data:
    """`files` are the folder's IDX files, among which the labels are found by name."""
    images: dict[str, Path] = {}
    labels: dict[str, Path] = {}
    for path in sorted(files, reverse=True):  # a plain file wins over its gzipped copy
        (labels if "labels" in path.name.lower() else images)[_stem(path)] = path
    if request.path.is_dir():
        splits = {
            stem: "train" if "train" in stem else "test" if re.search("t10k|test", stem) else "" for stem in images
        }
        split = request.choose_split(set(splits.values()) - {""})
        paths = [path for stem, path in images.items() if split in (None, splits[stem])]
        if len(paths) != 1:
            raise request.problem(f"name one file of images. It has: {listed([path.name for path in paths])}.")
        path = paths[0]
    elif "labels" in (path := request.path).name.lower():
        raise request.problem("it holds labels. Name the file of images, or their folder.")
    stem = _stem(path)
    x = _idx_array(request.at(path))
    y = _idx_array(request.at(labels[stem])) if request.labelled and stem in labels else None
    if y is not None and len(y) != len(x):
        raise request.problem(f"it has {len(x):,} images and {len(y):,} labels. Download both files again.")
    return Data(x[..., None] if x.ndim == 3 else x, y)


def _stem(path: Path) -> str:
    return IDX_NAME.sub(r"\1", path.name).lower()


def _idx_array(request: Request) -> Array:
    opened = (gzip.open if request.path.suffix.lower() == ".gz" else open)(request.path, "rb")
    with opened as file, request.explained("it is cut short or is not an IDX file", "Download it again.", *_DAMAGE):
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_DTYPES or not 1 <= magic[3] <= 4:
            raise ValueError("it does not begin like one")
        dtype = np.dtype(_IDX_DTYPES[magic[2]])
        shape = np.frombuffer(file.read(4 * magic[3]), ">u4", magic[3]).tolist()
        size = math.prod(shape) * dtype.itemsize
        require(2 * size, budget(None), f"Reading {request.path}, of shape {tuple(shape)},", "Is it damaged?")
        return np.frombuffer(file.read(size + 1), dtype).reshape(shape).astype(dtype.newbyteorder("="))
