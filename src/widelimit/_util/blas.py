"""Matrix products of any size, and their threads."""

import threading
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from widelimit._util.checks import Array, spans

_MOST_ROWS = 2048


def row_products(a: Array, b: Array | None = None) -> Array:
    """a @ b.T, or without `b` the exactly symmetric a @ a.T.

    NumPy gives a matrix times its own transpose to BLAS's syrk, also through two views of it. OpenBLAS's threaded
    syrk overruns its buffer and crashes once each thread has some ten thousand rows, so no call here gets that many.
    """
    symmetric = b is None or b is a
    b = a if b is None else b
    result = np.empty((len(a), len(b)), np.result_type(a, b))
    for rows in spans(len(a), _MOST_ROWS):
        if symmetric:
            np.matmul(a[rows], a[rows].T, out=result[rows, rows])
            for before in spans(rows.start, _MOST_ROWS):  # in squares, as NumPy may copy before it mirrors
                result[before, rows] = np.matmul(a[rows], a[before].T, out=result[rows, before]).T
        else:
            np.matmul(a[rows], b.T, out=result[rows])
    return result


@cache
def _controller() -> Any:
    from threadpoolctl import ThreadpoolController  # the engines run without it

    return ThreadpoolController()


def on_one_blas_thread(wanted: bool) -> AbstractContextManager[object]:
    """For NumPy's small products between SciPy's large ones. Each has a BLAS, whose idle threads spin for a while.

    The limit is the whole process's, and two threads that set it could leave it set. So only the main one does.
    """
    wanted &= threading.current_thread() is threading.main_thread()
    return _controller().limit(limits=1, user_api="blas") if wanted else nullcontext()
