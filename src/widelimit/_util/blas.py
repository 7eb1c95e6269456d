"""Matrix products of any size."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit._util.forking import fork_safe_lock

_MOST_ROWS = 2048
_limited, _users, _lock = ExitStack(), list[None](), fork_safe_lock()


@cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_thread_each() -> Iterator[None]:
    """For small products on many threads. The limit is the whole process's, so the last user to leave lifts it."""
    with _lock:
        if not _users:
            _limited.enter_context(_libraries().limit(limits=1))
        _users.append(None)
    try:
        yield
    finally:
        with _lock:
            _users.pop()
            if not _users:
                _limited.close()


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
