"""What the library needs from a kernel, so that users can write their own.

A kernel is a call `k(x1, x2=None)`. A store also needs its `fingerprint`, and error bars its `diag(x)`. It may state
the `precision` of its entries, and `transform(x)`: columns whose inner product it is.
"""

from typing import Any

import numpy as np

from widelimit.core.checks import Array, real_array, real_number
from widelimit.core.errors import WidelimitError
from widelimit.core.features import feature_form
from widelimit.core.progress import Callback

FLOAT64_PRECISION = 1e-14
FLOAT32_PRECISION = 1e-6


class OwnKernel:
    """Marks widelimit's kernels, whose call takes `progress` and `memory`, and computes one triangle."""


def check_kernel(kernel: object) -> None:
    if not callable(kernel) or isinstance(kernel, type):
        raise WidelimitError(
            f"kernel must be a kernel, such as Kernel(net), Rbf(1.0) or a function of (x1, x2), not {kernel!r:.80}."
        )


def precision_of(kernel: object) -> float:
    return real_number("The kernel's precision", getattr(kernel, "precision", FLOAT64_PRECISION), minimum=0)


def fingerprint_of(kernel: Any, sample: Array) -> str:
    if hasattr(kernel, "_fingerprint_on"):  # it may run the user's code, which is known best by what it does
        return kernel._fingerprint_on(sample)
    if not isinstance(fingerprint := getattr(kernel, "fingerprint", None), str):
        raise WidelimitError("A store needs the kernel to have a `fingerprint`: text that changes whenever it does.")
    return fingerprint


def entries_of(kernel: Any, x1: Array, x2: Array | None, progress: Callback | None, memory: int) -> Array:
    if isinstance(kernel, OwnKernel):
        return kernel(x1, x2, progress=progress, memory=max(memory, 1))  # type: ignore[operator]
    # In float64, since byte images would overflow in the user's own arithmetic.
    first = np.asarray(x1, np.float64)
    second = first if x2 is None else np.asarray(x2, np.float64)
    entries = np.array(real_array("The kernel's result", kernel(first, second)), np.float64, order="C")
    if entries.shape != (len(first), len(second)):
        raise WidelimitError(f"The kernel must return the shape {len(first), len(second)}, not {entries.shape}.")
    return entries


def diagonal_of(kernel: Any, x: Array, memory: int) -> Array:
    if not hasattr(kernel, "diag"):
        raise WidelimitError("This needs the kernel to have a method diag(x), which returns each k(x, x).")
    limits = {"memory": memory} if feature_form(kernel) else {}
    return real_array("The kernel's diagonal", kernel.diag(np.asarray(x, np.float64), **limits))
