"""The binary batches of CIFAR-10 and CIFAR-100."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.memory import budget, require
from widelimit.data.request import Data, Request

NAME = re.compile(r"(data_batch_\d+|test_batch|train|test)\.bin", re.IGNORECASE)
PICKLED_NAME = re.compile(r"data_batch_\d+|test_batch")
_VALUES = 3 * 32 * 32


def read_cifar(request: Request, files: Sequence[Path]) -> Data:
    splits = {path: "test" if path.name.lower().startswith("test") else "train" for path in files}
    if request.path.is_dir():
        split = request.choose_split(set(splits.values()))
        files = [path for path in files if splits[path] == split]
    require(3 * sum(path.stat().st_size for path in files), budget(None), f"Reading {request.path}", "Use fewer files.")
    hundred = files[0].stem.lower() in ("train", "test")  # its records begin with a coarse label and a fine one
    records = np.concatenate([_records(replace(request, path=path), _VALUES + 1 + hundred) for path in files])
    x = np.ascontiguousarray(records[:, -_VALUES:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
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


def _records(request: Request, size: int) -> Array:
    values = np.fromfile(request.path, np.uint8)
    if not len(values) or len(values) % size:
        raise request.problem(
            f"it is cut short or is not a CIFAR batch, of {size:,} bytes a record. Download it again."
        )
    return values.reshape(-1, size)
