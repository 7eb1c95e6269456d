"""The IDX files of MNIST and its relatives, plain or gzipped."""

import gzip
import math
import re
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.errors import ResourceError
from widelimit._util.memory import budget, require
from widelimit.data.request import Data, Request, listed

NAME = re.compile(r"(.*?)[-_.]?(images|labels)?[-_.]idx\d?([-_.]ubyte)?(\.gz)?$", re.IGNORECASE)
_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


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
    x = _array(replace(request, path=path))
    y = _array(replace(request, path=labels[stem])) if request.labelled and stem in labels else None
    if y is not None and len(y) != len(x):
        raise request.problem(f"it has {len(x):,} images and {len(y):,} labels. Download both files again.")
    return Data(x[..., None] if x.ndim == 3 else x, y)


def _stem(path: Path) -> str:
    return NAME.sub(r"\1", path.name).lower()


def _array(request: Request) -> Array:
    try:
        with (gzip.open if request.path.suffix.lower() == ".gz" else open)(request.path, "rb") as file:
            magic = file.read(4)
            if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPES or not 1 <= magic[3] <= 4:
                raise ValueError("it does not begin like one")
            dtype, shape = np.dtype(_DTYPES[magic[2]]), np.frombuffer(file.read(4 * magic[3]), ">u4", magic[3]).tolist()
            size = math.prod(shape) * dtype.itemsize
            require(2 * size, budget(None), f"Reading {request.path}, of shape {tuple(shape)},", "Is it damaged?")
            return np.frombuffer(file.read(size + 1), dtype).reshape(shape).astype(dtype.newbyteorder("="))
    except ResourceError:
        raise
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise request.problem(f"it is cut short or is not an IDX file ({error}). Download it again.") from None
