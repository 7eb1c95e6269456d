"""Checks of values at the public boundary. Inner code trusts what they return."""

import math
import numbers
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, SupportsFloat, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from widelimit._util.errors import FileFormatError, WidelimitError
from widelimit._util.ragged import MOST_AXES, Ragged, as_ragged_if_needed, needs_groups, open_shape
from widelimit._util.rows import ModuleRows, SparseRows, dense, is_dataset, is_sparse, not_finite, plain

Array: TypeAlias = NDArray[Any]

_VALUES_PER_SCAN = 1 << 20


def whole_number(name: str, value: object, *, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise WidelimitError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def _moderate(value: SupportsFloat) -> bool:
    return abs(value if isinstance(value, int) else float(value)) < 1e150  # a huge int has no float


def real_number(name: str, value: object, *, minimum: float = -math.inf, positive: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not _moderate(value):
        raise WidelimitError(f"{name} must be a finite number, below 1e150 in size, not {value!r}.")
    number = float(value) + 0.0  # -0.0 would equal 0.0 and yet print differently
    if positive and number <= 0:
        raise WidelimitError(f"{name} must be greater than 0, not {value!r}.")
    if number < minimum:
        raise WidelimitError(f"{name} must be at least {minimum:g}, not {value!r}.")
    return number


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise WidelimitError(f"{name} must be True or False, not {value!r}.")


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise WidelimitError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def file_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise WidelimitError(f"{name} must be a path, not {value!r:.80}.")
    return Path(value).expanduser()


def spans(count: int, step: int) -> Iterator[slice]:
    """Consecutive slices of at most `step` that cover range(count)."""
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def real_array(name: str, values: object) -> Array:
    """A non-empty array of finite real numbers. It keeps its dtype, so that large byte images are not copied."""
    values = dense(values, name)
    refuse_dataset(name, values)
    if np.ma.is_masked(values):
        raise WidelimitError(f"{name} has masked values. Fill them in or remove those samples.")
    try:
        array = np.asarray(values)
        if array.dtype == object:
            array = array.astype(np.float64)
    except (ValueError, TypeError, RuntimeError) as error:
        raise WidelimitError(f"{name} must be an array of numbers whose samples all have one shape: {error}") from None
    _check_form(name, array)
    if array.dtype.kind == "f":
        _check_finite(name, array)
    return array


def refuse_dataset(name: str, values: object) -> None:
    if is_dataset(values):
        raise WidelimitError(
            f"{name} holds a {type(values).__name__}, but here must be an array. Datasets are read by GradientFeatures "
            "with no flips, preprocess or other kernel, and as the whole of attribute's train or test."
        )


def _check_form(name: str, array: Array) -> None:
    if array.dtype.kind not in "biuf":
        remedy = "Complex data not supported: split its parts." if array.dtype.kind == "c" else "Convert it first."
        raise WidelimitError(f"{name} must hold real numbers, not {array.dtype.name} values. {remedy}")
    if array.ndim == 0:
        raise WidelimitError(f"{name} must be an array with samples on its first axis, not a single value.")
    if 0 in array.shape:
        raise WidelimitError(f"{name} is empty (shape {array.shape}). Pass at least one sample with one value.")


def scan_spans(x: Array) -> Iterator[slice]:
    """Blocks of samples so small that checking one takes little memory."""
    return spans(len(x), max(1, _VALUES_PER_SCAN // math.prod(x.shape[1:])))


def _check_finite(name: str, array: Array) -> None:
    for span in scan_spans(array):
        finite = np.isfinite(array[span])
        if not finite.all():
            where = np.unravel_index(np.argmin(finite), finite.shape)
            raise not_finite(name, array[span][where], span.start + int(where[0]))


def _sparse_rows(name: str, values: Array) -> Array:
    _check_form(name, values)
    matrix = (rows := SparseRows.of(name, values)).matrix
    if not (finite := np.isfinite(matrix.data)).all():
        at = np.argmin(finite)
        raise not_finite(name, matrix.data[at], int(np.searchsorted(matrix.indptr, at, "right")) - 1)
    return cast(Array, rows)  # it has all of an array's interface that inner code uses


def samples(name: str, values: object) -> Array:
    """Inputs of a kernel: samples first, channels last.

    A sparse matrix gives `SparseRows`. Graphs, or samples of unequal size, give `Ragged`.
    """
    if isinstance(values, ModuleRows):
        return cast(Array, values)
    if is_sparse(matrix := plain(values)) and matrix.ndim == 2:
        return _sparse_rows(name, matrix)
    if isinstance(values := as_ragged_if_needed(name, values), Ragged):
        return cast(Array, values)
    array = real_array(name, values)
    if not 2 <= array.ndim <= 1 + MOST_AXES:
        hint = f" For one value per sample use {name}.reshape(-1, 1); for one sample, {name}.reshape(1, -1)."
        raise WidelimitError(
            f"{name} has shape {array.shape}, but must be (n, d), (n, length, channels), (n, height, width, channels) "
            f"or (n, depth, height, width, channels).{hint if array.ndim == 1 else ''}"
        )
    return array


def of_one_shape(name: str, x: Array, user: str) -> Array:
    """Checked samples, for a `user` that cannot take `Ragged`."""
    if not isinstance(x, Ragged):
        return x
    found, remedy = ("graphs", "Use") if x.has_edges else ("samples of unequal size", "Pad or resize them, or use")
    raise WidelimitError(
        f"{user} takes only arrays whose samples all have one shape, but {name} holds {found}. {remedy} the Kernel of "
        f"a network that pools over all positions, such as {'gnn' if x.has_edges else 'transformer or wide_resnet'}."
    )


def has_edges(x: Array) -> bool:
    return isinstance(x, Ragged) and x.has_edges


def differ_only_in_size(first: Array, second: Array) -> bool:
    """Whether all their samples could be in one `Ragged`."""
    if isinstance(first, SparseRows) or isinstance(second, SparseRows):
        return False
    return open_shape(first.shape[1:]) == open_shape(second.shape[1:]) and has_edges(first) == has_edges(second)


def shape_text(x: Array) -> str:
    return f"{x.shape[1:]}{' with edges' * has_edges(x)}"


def shapes_of_pair(first: Array, second: Array) -> str:
    return f"The samples of x1 have shape {shape_text(first)} and those of x2 {shape_text(second)}."


def column_names(table: object) -> list[str]:
    """Those of a data frame. As in scikit-learn, they count only if all are text."""
    names = list(getattr(table, "columns", ()))
    return names if all(isinstance(name, str) for name in names) else []


def in_order_of(other: object, table: Any) -> Any:
    """`table`, with its columns in the other's order if they have the same names."""
    wanted, found = column_names(other), column_names(table)
    return table[wanted] if wanted != found and sorted(set(wanted)) == sorted(found) == sorted(wanted) else table


def sample_pair(x1: object, x2: object, *, unequal: bool = False) -> tuple[Array, Array | None]:
    """With `unequal`, samples may be graphs, and may differ in size within each set and between them."""

    def checked(name: str, values: object) -> Array:
        return samples(name, values) if unequal else of_one_shape(name, samples(name, values), "This function")

    first, second = checked("x1", in_order_of(x2, x1)), None if x2 is None else checked("x2", x2)
    if second is None or not needs_groups(first, second) or (unequal and differ_only_in_size(first, second)):
        return first, second
    raise WidelimitError(f"{shapes_of_pair(first, second)} Reshape or resize them to match.")


def check_format(header: object, name: str, newest: int, subject: str) -> int:
    """Return the version of `header`, a decoded JSON object, if this release can read it."""
    version = header.get("version") if isinstance(header, dict) and header.get("format") == name else None
    if type(version) is not int or version < 1:
        raise FileFormatError(f'{subject} is not in the {name} format: it needs "format": "{name}" and "version": 1.')
    if version > newest:
        raise FileFormatError(
            f"{subject} has format version {version}, and this widelimit reads up to {newest}. Upgrade widelimit."
        )
    return version
