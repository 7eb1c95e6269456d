"""NumPy archives."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.lib.npyio import NpzFile

from widelimit.core.checks import Array, real_array
from widelimit.core.errors import WidelimitError
from widelimit.core.memory import budget, require
from widelimit.data.request import Request

_INPUT_NAMES = ("x", "images", "image", "data", "inputs", "features", "arr_0")
_SPLIT = re.compile(r"^(train|test|val|valid|validation)_|_(train|test|val|valid|validation)$", re.IGNORECASE)


def read_npz(request: Request) -> tuple[Array, Array | None]:
    with _explained(request), request.path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
        splits = {key: match[0].strip("_").lower() for key in archive.files if (match := _SPLIT.search(key))}
        split = request.choose_split(set(splits.values()))
        keys = {_SPLIT.sub("", key): key for key in archive.files if splits.get(key) == split}
        inputs = [name for name in keys if name.lower() in _INPUT_NAMES and name != request.target]
        if len(inputs) != 1:
            raise request.problem(
                f"it must hold one array of inputs, called x, but it holds: {', '.join(archive.files) or 'nothing'}. "
                "Save it with numpy.savez(path, x=inputs, y=targets)."
            )
        target = request.choose_target([name for name in keys if name != inputs[0]], {"arr_1"} & set(keys))

        def array(key: str) -> Array:
            assert archive.zip
            size = sum(member.file_size for member in archive.zip.infolist() if member.filename == f"{key}.npy")
            require(size, budget(None), f"Reading {request.path}", "Split the file.")
            return np.asarray(archive[key])

        x = real_array(f"{request.path}: {keys[inputs[0]]}", array(keys[inputs[0]]))
        y = None if target is None else array(keys[target])
    if y is not None and y.shape[:1] != x.shape[:1]:
        raise request.problem(f"the inputs have shape {x.shape} and the targets {y.shape}. Give each sample a target.")
    return x, y.astype(str) if y is not None and y.dtype.kind == "S" else y


@contextmanager
def _explained(request: Request) -> Iterator[None]:
    try:
        yield
    except WidelimitError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise request.problem(
                "it holds Python objects, which widelimit never unpickles. Save numbers, or text with y.astype(str)."
            ) from None
        raise request.problem(f"it is damaged or is not an .npz file ({error}). Save or download it again.") from None
