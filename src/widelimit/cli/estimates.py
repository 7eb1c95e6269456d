"""`--dry-run`: a job's expected time, memory and disk, from timing a small piece of it on this machine."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import clone

import widelimit as wl
from widelimit.cli.output import Outcome, format_seconds
from widelimit.core.checks import Array
from widelimit.core.features import feature_form
from widelimit.core.memory import budget, format_bytes
from widelimit.data.validation import matching_samples
from widelimit.kernels.mirrored import mirror
from widelimit.matrices.factory import LARGEST_KEPT_SHARE
from widelimit.matrices.fitted_kernels import fitted_kernel
from widelimit.matrices.source import preprocessed
from widelimit.models.base import LARGEST_RIDGE_SEARCH
from widelimit.models.table_search import SEARCHED_ROWS
from widelimit.models.training_set import commutes_with_mirroring
from widelimit.solvers.cholesky import cholesky_bytes
from widelimit.solvers.conjugate_gradient import usual_rank
from widelimit.solvers.interface import LARGEST_AUTOMATIC_CHOLESKY
from widelimit.solvers.nystrom import nystrom_bytes
from widelimit.solvers.spectrum import eigh_bytes

_TILE_BYTES = 200e6
_EIGH_FLOPS = 10  # times n³, at the speed of a matrix product
_LEARNING_SAMPLES = 5000  # learning filters takes about as long as the features of so many
_SEARCHED_MATRICES = 50  # a table's search, in eigendecompositions
_USUAL_STEPS = 50  # of an iterative solver
_STEP_FLOPS = 100  # times n², for ten targets at the speed of memory


def estimate_fit(model: Any, x: Array, count: int, searches: bool) -> Outcome:
    """For `count` of the samples `x`. The preprocessing sees them all."""
    piece, flips, values = x[:256], getattr(model, "flips", False), x[0].size
    piece = np.concatenate([piece, mirror(piece)]) if flips else piece
    step = None if model.preprocess is None else clone(model.preprocess).fit(piece)
    # Filters from a few images are as costly to run as the real ones.
    kernel = fitted_kernel(model.kernel, x[:: max(1, len(x) // 16)], step, None, budget(None))
    folded = flips and commutes_with_mirroring(kernel, step, piece)
    size = count * (2 if flips and not folded else 1)
    entries = size * (size + 1) // 2
    width, per_sample = _feature_cost(kernel, step, x)
    primal = 0 < width < size and not isinstance(kernel, wl.Composed)
    if width:
        kernel_seconds = (size + _LEARNING_SAMPLES * (kernel is not model.kernel)) * per_sample
        kernel_seconds += 0 if primal else entries * width / _flops_per_second()  # float32 is twice as fast
    else:
        kernel_seconds = entries * (1 + folded) * _seconds_per_entry(kernel, step, x, entries)

    searched = min(count, LARGEST_RIDGE_SEARCH)
    flops, solver_bytes, passes = _EIGH_FLOPS * searched**3, cholesky_bytes(size), 3
    if primal and 3 * width <= size and not isinstance(model.solver, wl.ConjugateGradient | wl.Boosting):
        flops, solver_bytes = flops + size * width**2 + _EIGH_FLOPS * width**3, eigh_bytes(width)
    elif isinstance(model.solver, wl.Cholesky) or (model.solver is None and size <= LARGEST_AUTOMATIC_CHOLESKY):
        flops += size**3 // 2
    else:
        flops += _USUAL_STEPS * _STEP_FLOPS * size * (2 * width if primal else size)
        solver_bytes, passes = nystrom_bytes(size, usual_rank(size)), _USUAL_STEPS
    flops += searches * _SEARCHED_MATRICES * _EIGH_FLOPS * min(count, SEARCHED_ROWS) ** 3
    kept = x.nbytes * count // len(x)
    if isinstance(step, wl.ZCA):
        seen = len(x) * (1 + flips)
        flops += (seen * values + _EIGH_FLOPS * min(seen, values) * values + 4 * size * values) * min(seen, values)
        kept += 8 * values * min(seen, values)

    allowed, feature_bytes, note = budget(model.memory), 4 * size * width, ""
    matrix_bytes = feature_bytes if primal else 8 * entries
    if isinstance(kernel, wl.Composed) and model.store is None:
        matrix_bytes //= 1 + (matrix_bytes > LARGEST_KEPT_SHARE * (allowed - feature_bytes))  # in float32
    if width and not primal and model.store is None and 2 * feature_bytes > allowed:
        kernel_seconds += size * per_sample  # too many to keep, so the weights need a second pass
        feature_bytes = 0
    memory = x.nbytes + kept + 8 * size * values + max(_TILE_BYTES, solver_bytes, eigh_bytes(searched))
    if model.store is None and matrix_bytes > LARGEST_KEPT_SHARE * allowed:
        kernel_seconds *= passes * (1 - allowed / 2 / matrix_bytes)
        note = f"The matrix takes {format_bytes(matrix_bytes)}, so much of it would be computed again at each step. "
        note += "Use --store or --limit."
    least = 8 * size * values * (step is not None) + (0 if step is None or count < len(x) else step._fit_bytes(x))
    least += solver_bytes if isinstance(model.solver, wl.Cholesky) else eigh_bytes(min(size, 64))
    if least > allowed:
        note = f"It would be refused: it needs at least {format_bytes(least)}, and {format_bytes(allowed)} may be used."
    memory = min(memory + feature_bytes * (not primal) + matrix_bytes * (model.store is None), x.nbytes + allowed)
    kept += feature_bytes * isinstance(kernel, wl.Composed)
    disk = kept + (matrix_bytes + feature_bytes * (not primal)) * (model.store is not None)
    return _outcome(kernel, x, count, kernel_seconds + flops / _flops_per_second(), memory, disk, note)


def estimate_prediction(model: Any, x: Array) -> Outcome:
    x, train = matching_samples(model, x), model.x_train_
    entries = len(x) * len(train) * (1 if model.flips_ == "none" else 2)
    width, per_sample = _feature_cost(model.kernel_, model.preprocess_, x)
    if width:
        entries *= model.feature_weights_ is None
        seconds = len(x) * per_sample + entries * width / _flops_per_second()
    else:
        seconds = entries * _seconds_per_entry(model.kernel_, model.preprocess_, train, entries) if entries else 0
    memory = x.nbytes + train.nbytes + min(8 * (x.size + train.size) + _TILE_BYTES, budget(model.memory))
    memory += 4 * width * (len(x) + len(train)) * (entries > 0)
    disk = (8 * entries + 4 * width * len(x)) * (model.store is not None)
    return _outcome(model.kernel_, x, len(x), seconds, memory, disk, "")


def _outcome(kernel: Any, x: Array, count: int, seconds: float, memory: float, disk: float, note: str) -> Outcome:
    path = "features: PyTorch in float32" if feature_form(kernel) else "NumPy in float64"
    path = kernel.path(x.shape[1:]) if isinstance(kernel, wl.Kernel) else path
    lines = [f"Path:   {path}", f"Time:   about {format_seconds(seconds)}", f"Memory: about {format_bytes(memory)}"]
    text = "\n".join([*lines, f"Disk:   about {format_bytes(disk)}", note]).strip()
    figures = {"expected_seconds": round(seconds, 1), "memory_bytes": int(memory), "disk_bytes": int(disk)}
    return Outcome(text, {"n": count, "path": path, **figures})


def _timed(call: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def _feature_cost(kernel: Any, step: Any, x: Array) -> tuple[int, float]:
    """The number of features, 0 if the kernel has none, and their seconds per sample."""
    if (form := feature_form(kernel)) is None:
        return 0, 0.0
    count, blocks = 1, form.map._column_blocks(preprocessed(step, x[:1]).shape[1:])
    while True:
        piece = preprocessed(step, x[:count])
        seconds = _timed(form.map._columns, piece, blocks[0], budget(None))
        if count > 1 and (seconds > 0.4 or count >= min(len(x), 1024)):
            return blocks[-1].stop, seconds / len(piece) * blocks[-1].stop / blocks[0].stop
        count *= 4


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
