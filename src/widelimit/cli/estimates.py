"""`--dry-run`: a job's expected time, memory and disk, from timing a small piece of it on this machine."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import clone

import widelimit as wl
from widelimit.cli.output import Outcome, format_seconds
from widelimit.core.checks import Array
from widelimit.core.memory import budget, format_bytes
from widelimit.data.validation import matching_samples
from widelimit.kernels.mirrored import mirror
from widelimit.matrices.factory import LARGEST_KEPT_SHARE
from widelimit.matrices.source import preprocessed
from widelimit.models.base import LARGEST_RIDGE_SEARCH
from widelimit.models.training_set import commutes_with_mirroring
from widelimit.solvers.cholesky import cholesky_bytes
from widelimit.solvers.conjugate_gradient import usual_rank
from widelimit.solvers.interface import LARGEST_AUTOMATIC_CHOLESKY
from widelimit.solvers.nystrom import nystrom_bytes
from widelimit.solvers.spectrum import eigh_bytes

_TILE_BYTES = 200e6
_EIGH_FLOPS = 10  # times n³, at the speed of a matrix product
_USUAL_STEPS = 50  # of an iterative solver
_STEP_FLOPS = 100  # times n², for ten targets at the speed of memory


def estimate_fit(model: Any, x: Array, count: int) -> Outcome:
    """For `count` of the samples `x`. The preprocessing sees them all."""
    piece, flips, values = x[:256], getattr(model, "flips", False), x[0].size
    piece = np.concatenate([piece, mirror(piece)]) if flips else piece
    step = None if model.preprocess is None else clone(model.preprocess).fit(piece)
    folded = flips and commutes_with_mirroring(model.kernel, step, piece)
    size = count * (2 if flips and not folded else 1)
    entries = size * (size + 1) // 2
    kernel_seconds = entries * (1 + folded) * _seconds_per_entry(model.kernel, step, x, entries)

    searched = min(count, LARGEST_RIDGE_SEARCH)
    flops, solver_bytes, passes = _EIGH_FLOPS * searched**3, cholesky_bytes(size), 3
    if isinstance(model.solver, wl.Cholesky) or (model.solver is None and size <= LARGEST_AUTOMATIC_CHOLESKY):
        flops += size**3 // 2
    else:
        flops += _USUAL_STEPS * _STEP_FLOPS * size**2
        solver_bytes, passes = nystrom_bytes(size, usual_rank(size)), _USUAL_STEPS
    kept = x.nbytes * count // len(x)
    if isinstance(step, wl.ZCA):
        seen = len(x) * (1 + flips)
        flops += (seen * values + _EIGH_FLOPS * min(seen, values) * values + 4 * size * values) * min(seen, values)
        kept += 8 * values * min(seen, values)

    allowed, matrix_bytes, note = budget(model.memory), 8 * entries, ""
    memory = x.nbytes + kept + 8 * size * values + max(_TILE_BYTES, solver_bytes, eigh_bytes(searched))
    if model.store is None and matrix_bytes > LARGEST_KEPT_SHARE * allowed:
        kernel_seconds *= passes * (1 - allowed / 2 / matrix_bytes)
        note = f"The matrix takes {format_bytes(matrix_bytes)}, so much of it would be computed again at each step. "
        note += "Use --store or --limit."
    least = 8 * size * values * (step is not None) + (0 if step is None or count < len(x) else step._fit_bytes(x))
    least += solver_bytes if isinstance(model.solver, wl.Cholesky) else eigh_bytes(min(size, 64))
    if least > allowed:
        note = f"It would be refused: it needs at least {format_bytes(least)}, and {format_bytes(allowed)} may be used."
    memory = min(memory + matrix_bytes * (model.store is None), x.nbytes + allowed)
    disk = kept + matrix_bytes * (model.store is not None)
    return _outcome(model.kernel, x, count, kernel_seconds + flops / _flops_per_second(), memory, disk, note)


def estimate_prediction(model: Any, x: Array) -> Outcome:
    x, train = matching_samples(model, x), model.x_train_
    entries = len(x) * len(train) * (1 if model.flips_ == "none" else 2)
    seconds = entries * _seconds_per_entry(model.kernel_, model.preprocess_, train, entries) if entries else 0
    memory = x.nbytes + train.nbytes + min(8 * (x.size + train.size) + _TILE_BYTES, budget(model.memory))
    return _outcome(model.kernel_, x, len(x), seconds, memory, 8 * entries * (model.store is not None), "")


def _outcome(kernel: Any, x: Array, count: int, seconds: float, memory: float, disk: float, note: str) -> Outcome:
    path = kernel.path(x.shape[1:]) if isinstance(kernel, wl.Kernel) else "NumPy in float64"
    lines = [f"Path:   {path}", f"Time:   about {format_seconds(seconds)}", f"Memory: about {format_bytes(memory)}"]
    text = "\n".join([*lines, f"Disk:   about {format_bytes(disk)}", note]).strip()
    figures = {"expected_seconds": round(seconds, 1), "memory_bytes": int(memory), "disk_bytes": int(disk)}
    return Outcome(text, {"n": count, "path": path, **figures})


def _timed(call: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def _seconds_per_entry(kernel: Any, step: Any, x: Array, entries: int) -> float:
    """Time growing blocks until one is long enough to tell. Work per sample hardly counts in a large job."""
    side = 2
    while True:
        piece = preprocessed(step, x[: 2 * side])
        first, second = piece[: max(1, len(piece) // 2)], piece[len(piece) // 2 :]
        if side == 2:
            kernel(first, second)  # compiles
        seconds = _timed(kernel, first, second)
        if seconds > 0.4 or side * side >= entries or 2 * side >= min(len(x), 2048):
            return max(seconds - _timed(kernel.diag, piece), seconds / 2) / (len(first) * len(second))
        side *= 2


def _flops_per_second() -> float:
    matrix = np.ones((800, 800))
    return 2 * 800**3 / min(_timed(np.matmul, matrix, matrix) for _ in range(3))
