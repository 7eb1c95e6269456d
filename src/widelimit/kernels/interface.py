"""What the library needs from a kernel, so that users can write their own.

A kernel is a call `k(x1, x2=None)`. A store also needs its `fingerprint`, and error bars its `diag(x)`. It may state
the `precision` of its entries, and `transform(x)`: columns whose inner product it is.
"""

import itertools
from typing import Any

import numpy as np

from widelimit._util.checks import Array, real_array, real_number, spans
from widelimit._util.errors import AccuracyError, WidelimitError
from widelimit._util.memory import require
from widelimit._util.progress import Callback
from widelimit._util.rows import dense, is_sparse, plain
from widelimit.kernels.feature_form import feature_form

FLOAT64_PRECISION = 1e-14
FLOAT32_PRECISION = 1e-6
_DENSE_BLOCK_BYTES = 1_000_000_000


class OwnKernel:
    """Marks widelimit's kernels, whose call takes `progress` and `memory`, and computes one triangle."""


def check_kernel(kernel: object) -> None:
    if not callable(kernel) or isinstance(kernel, type):
        raise WidelimitError(
            f"kernel must be a kernel, such as Kernel(net), Rbf(1.0) or a function of (x1, x2), not {kernel!r:.80}."
        )


def precision_of(kernel: object) -> float:
    return real_number("The kernel's precision", getattr(kernel, "precision", FLOAT64_PRECISION), minimum=0)


def check_underflow(sides: list[Any], squared_norms: list[Array]) -> None:
    """Refuse inner products that are all too small for float64 to hold their digits."""
    if max(norms.max() for norms in squared_norms) < 1e-300 and all(abs(side).max() for side in sides):
        raise AccuracyError("The kernel underflows float64, since all values are below 1e-150. Scale the inputs up.")


def fingerprint_of(kernel: Any, sample: Array) -> str:
    if hasattr(kernel, "_fingerprint_on"):  # it may run the user's code, which is known best by what it does
        return kernel._fingerprint_on(sample)
    if not isinstance(fingerprint := getattr(kernel, "fingerprint", None), str):
        raise WidelimitError("A store needs the kernel to have a `fingerprint`: text that changes whenever it does.")
    return fingerprint


def entries_of(kernel: Any, x1: Array, x2: Array | None, progress: Callback | None, memory: int) -> Array:
    if isinstance(kernel, OwnKernel):
        return kernel(x1, x2, progress=progress, memory=max(memory, 1))  # type: ignore[operator]
    others = x1 if x2 is None else x2
    down, across = _dense_spans(x1, memory), _dense_spans(others, memory)
    if len(down) == len(across) == 1:
        return _users_entries(kernel, x1, x2)
    entries = np.empty((x1.shape[0], others.shape[0]))
    for rows, columns in itertools.product(down, across):
        entries[rows, columns] = _users_entries(kernel, x1[rows], others[columns])
    return entries


def _dense_spans(x: Array, memory: int) -> list[slice]:
    """A user's kernel gets arrays, so sparse samples go in blocks that leave it room to work."""
    if not is_sparse(plain(x)):
        return [slice(None)]
    each, job = 64 * x.shape[1], f"Your kernel takes only dense data. Giving it samples of {x.shape[1]:,} values"
    require(each, memory, job, "Allow more memory, or use fewer columns.")
    return list(spans(x.shape[0], min(memory, _DENSE_BLOCK_BYTES) // each or 1))


def _as_floats(x: Array) -> Array:
    """Byte images would overflow in the user's own arithmetic."""
    return np.asarray(dense(x, "Your kernel"), np.float64)


def _users_entries(kernel: Any, x1: Array, x2: Array | None) -> Array:
    first = _as_floats(x1)
    second = first if x2 is None else _as_floats(x2)
    entries = np.array(real_array("The kernel's result", kernel(first, second)), np.float64, order="C")
    if entries.shape != (len(first), len(second)):
        raise WidelimitError(f"The kernel must return the shape {len(first), len(second)}, not {entries.shape}.")
    return entries


def diagonal_of(kernel: Any, x: Array, memory: int) -> Array:
    if not hasattr(kernel, "diag"):
        raise WidelimitError("This needs the kernel to have a method diag(x), which returns each k(x, x).")
    if isinstance(kernel, OwnKernel):
        limited = feature_form(kernel) or is_sparse(plain(x))
        return kernel.diag(x, memory=memory) if limited else kernel.diag(x)  # type: ignore[attr-defined]
    parts = (kernel.diag(_as_floats(x[rows])) for rows in _dense_spans(x, memory))
    return np.concatenate([real_array("The kernel's diagonal", part) for part in parts])
