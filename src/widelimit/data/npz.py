"""NumPy archives."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from numpy.lib.npyio import NpzFile

from widelimit.core.checks import Array, real_array
from widelimit.core.errors import WidelimitError
from widelimit.core.memory import budget, require
from widelimit.data.request import SPLIT_WORDS, Request, split_name

_INPUT_NAMES = ("x", "images", "image", "data", "inputs", "features", "arr_0")
_SPLIT = re.compile(rf"^({SPLIT_WORDS})_|_({SPLIT_WORDS})$", re.IGNORECASE)


def read_npz(request: Request) -> tuple[Array, Array | None]:
    with _explained(request), request.path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
        splits = {key: split_name(match[0].strip("_")) for key in archive.files if (match := _SPLIT.search(key))}
        present = {splits.get(key) for key in archive.files if _SPLIT.sub("", key).lower() in _INPUT_NAMES}
        # Beside x_test, a plain x is the training set.
        plain = "train" if None in present and len(present) > 1 and "train" not in present else None
        split = request.choose_split({name for name in (*present, plain) if name})
        keys = {_SPLIT.sub("", key): key for key in archive.files if splits.get(key, plain) == split}
        request = replace(request, target=request.target and _SPLIT.sub("", request.target))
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
        y = np.char.decode(y, "utf-8") if y is not None and y.dtype.kind == "S" else y
    if y is not None and (y.shape[:1] != x.shape[:1] or not y.size):
        raise request.problem(f"the inputs have shape {x.shape} and the targets {y.shape}. Give each sample a target.")
    return x, y


@contextmanager
def _explained(request: Request) -> Iterator[None]:
    try:
        yield
    except WidelimitError:
        raise
    except UnicodeDecodeError:
        raise request.problem("its targets are bytes that are not UTF-8. Save them as text.") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise request.problem(
                "it holds Python objects, which widelimit never unpickles. Save numbers, or text with y.astype(str)."
            ) from None
        raise request.problem(f"it is damaged or is not an .npz file ({error}). Save or download it again.") from None
