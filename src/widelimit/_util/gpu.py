"""Whether this machine has a GPU, and PyTorch's use of it."""

import ctypes
import logging
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import numpy as np

from widelimit._util.arguments import argument
from widelimit._util.checks import Array
from widelimit._util.errors import WidelimitError

_log = logging.getLogger(__name__)
_OLDEST_FOR_CUDA_12 = (5, 0)


@cache
def driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


@cache
def has_card() -> bool:
    """It starts the driver, after which a forked child cannot use it. So ask only when a job wants the card."""
    found, count = driver(), ctypes.c_int()
    return (
        found is not None and not (found.cuInit(0) or found.cuDeviceGetCount(ctypes.byref(count))) and count.value > 0
    )


def require_compilable_card() -> None:
    """Refuse a card that is older than the installed CUDA compiles for. It needs a card, and numba-cuda."""
    found = import_module("numba.cuda").get_current_device().compute_capability
    oldest = min(import_module("numba.cuda.cudadrv.nvrtc").get_supported_ccs())
    if found < oldest:
        remedy = 'Install "numba-cuda[cu12]" in place of the extra, or use' if found >= _OLDEST_FOR_CUDA_12 else "Use"
        raise WidelimitError(
            f"This GPU has compute capability {found[0]}.{found[1]}, and the installed CUDA compiles only for "
            f"{oldest[0]}.{oldest[1]} and later. {remedy} {argument('engine', 'cpu')}."
        )


@cache
def torch_card() -> str | None:
    """PyTorch's name for the GPU, if it can use one."""
    return "cuda" if has_card() and find_spec("torch") and import_module("torch").cuda.is_available() else None


def agrees(job: str, compute: Callable[[str], Array], tolerance: float) -> bool:
    """Whether there is a GPU, and a small sample of the job comes out on it as it does on the CPU."""
    if (card := torch_card()) is None:
        return False
    expected = compute("cpu")
    try:
        difference = np.abs(compute(card) - expected).max()
    except RuntimeError as error:
        _log.warning("The GPU failed, so %s stay on the CPU. %s", job, error)
        return False
    if not (close := difference <= tolerance * np.abs(expected).max()):
        _log.warning("The GPU's results differ from the CPU's by %.1e, so %s stay on the CPU.", difference, job)
    return bool(close)
