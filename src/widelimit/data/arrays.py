"""NumPy's files: an archive, a folder of arrays, or one array."""

import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.lib.format import open_memmap
from numpy.lib.npyio import NpzFile

from widelimit._util.arguments import argument
from widelimit._util.checks import Array, real_array
from widelimit._util.errors import WidelimitError
from widelimit._util.ragged import holds_samples
from widelimit.data.request import SPLIT_WORDS, Data, Request, split_name
from widelimit.data.tables.reading import table_data
from widelimit.data.unequal import cut_apart

_INPUT_NAMES = ("x", "images", "image", "data", "inputs", "features", "arr_0")
_SPLIT = re.compile(rf"^({SPLIT_WORDS})_|_({SPLIT_WORDS})$", re.IGNORECASE)


def read_npz(request: Request) -> Data:
    with _explained(request), request.path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:

        def array(key: str) -> Array:
            assert archive.zip
            size = sum(member.file_size for member in archive.zip.infolist() if member.filename == f"{key}.npy")
            request.require_memory(size, "Split the file.")
            return np.asarray(archive[key])

        return _named_arrays(request, archive.files, array)


def read_npy_folder(request: Request, files: Sequence[Path]) -> Data:
    paths = {path.stem: path for path in files}
    return _named_arrays(request, list(paths), lambda key: _npy(request.at(paths[key])))


def read_npy(request: Request) -> Data:
    """The target is a field, a column's number or another .npy file. That of x_test.npy is y_test.npy."""
    x, target = _npy(request), request.target if request.labelled else None
    if x.dtype.names and x.ndim == 1:
        with _explained(request):
            return table_data(request, pd.DataFrame({name: _text(x[name]) for name in x.dtype.names}))
    if target and x.ndim == 2 and re.fullmatch(r"-?\d+", target) and -x.shape[1] <= int(target) < x.shape[1]:
        return _paired(request, np.delete(x, int(target), axis=1), x[:, int(target)], target)
    if target:
        if not (path := Path(target)).is_file():
            raise request.problem(
                f"{argument('target')} must be a .npy file or a column's number, from 0, not '{target}'."
            )
        return _paired(request, x, _npy(request.at(path)), None)
    stems = {re.sub(r"(?<![a-z])(x|images)(?![a-z])", word, request.path.stem.lower()) for word in ("y", "labels")}
    partners = [
        path for path in request.path.parent.glob("*.npy") if path.stem.lower() in stems - {request.path.stem.lower()}
    ]
    y = _npy(request.at(partners[0])) if request.labelled and len(partners) == 1 else None
    return _paired(request, x, y, None)


def _npy(request: Request) -> Array:
    request.require_memory(request.path.stat().st_size, "Split the file.")
    with _explained(request):
        return np.array(open_memmap(request.path, "r"))  # a mapping checks the declared shape against the file's size


def _named_arrays(request: Request, names: Sequence[str], array: Callable[[str], Array]) -> Data:
    splits = {key: split_name(match[0].strip("_")) for key in names if (match := _SPLIT.search(key))}
    present = {splits.get(key) for key in names if _SPLIT.sub("", key).lower() in _INPUT_NAMES}
    # Beside x_test, a plain x is the training set.
    plain = "train" if None in present and len(present) > 1 and "train" not in present else None
    split = request.choose_split({name for name in (*present, plain) if name})
    keys = {_SPLIT.sub("", key): key for key in names if splits.get(key, plain) == split}
    request = replace(request, target=request.target and _SPLIT.sub("", request.target))
    inputs = [name for name in keys if name.lower() in _INPUT_NAMES and name != request.target]
    if len(inputs) != 1:
        raise request.problem(
            f"it must hold one array of inputs, called x, but it holds: {', '.join(names) or 'nothing'}. "
            "Save it with numpy.savez(path, x=inputs, y=targets)."
        )
    target = request.choose_target([name for name in keys if name != inputs[0]], {"arr_1"} & set(keys))
    x, y = array(keys[inputs[0]]), None if target is None else array(keys[target])
    lengths = array(keys["lengths"]) if "lengths" in keys and target != "lengths" else None
    # One length for each row is some other array, unless every sample is one row.
    if lengths is not None and (lengths.shape != x.shape[:1] or np.array_equal(lengths, np.ones(lengths.shape))):
        x = cut_apart(request, x, lengths, array(keys["edges"]) if "edges" in keys else None)
    return _paired(request, x, y, request.target)


def _paired(request: Request, x: Array, y: Array | None, target: str | None) -> Data:
    is_table = x.ndim == 2 and x.dtype.kind == "f" and x.size  # whose NaN is a missing cell
    x = x if is_table or holds_samples(x) else real_array(f"{request.path}: the array of inputs", x)
    if y is not None and (y.shape[:1] != x.shape[:1] or not y.size):
        raise request.problem(f"the inputs have shape {x.shape} and the targets {y.shape}. Give each sample a target.")
    with _explained(request):
        return Data(x, None if y is None else _text(y), target)


def _text(values: Array) -> Array:
    return np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values


@contextmanager
def _explained(request: Request) -> Iterator[None]:
    try:
        yield
    except WidelimitError:
        raise
    except UnicodeDecodeError:
        raise request.problem("its targets are bytes that are not UTF-8. Save them as text.") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error) or "Python objects" in str(error):
            raise request.problem(
                "it holds Python objects, which widelimit never unpickles. Save numbers, or text with y.astype(str)."
            ) from None
        raise request.problem(f"it is damaged or is not a NumPy file ({error}). Save or download it again.") from None
