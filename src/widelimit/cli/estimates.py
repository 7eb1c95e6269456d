"""`--dry-run`: a job's expected time, memory and disk, from timing a small piece of it on this machine."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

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


@dataclass(frozen=True)
class _Fit:
    """A fit of `count` of the samples `x`. The preprocessing sees them all."""

    model: Any
    x: Array
    count: int
    kernel: Any  # fitted to a piece of the samples, as `step` is
    step: Any
    flips: bool
    folded: bool
    width: int  # the number of features, or 0
    seconds_per_sample: float  # of those

    @classmethod
    def of(cls, model: Any, x: Array, count: int) -> Self:
        piece, flips = x[:256], getattr(model, "flips", False)
        piece = np.concatenate([piece, mirror(piece)]) if flips else piece
        step = None if model.preprocess is None else clone(model.preprocess).fit(piece)
        # Filters from a few images are as costly to run as the real ones.
        kernel = fitted_kernel(model.kernel, x[:: max(1, len(x) // 16)], step, None, budget(None))
        folded = flips and commutes_with_mirroring(kernel, step, piece)
        return cls(model, x, count, kernel, step, flips, folded, *_feature_cost(kernel, step, x))

    @property
    def size(self) -> int:
        return self.count * (2 if self.flips and not self.folded else 1)

    @property
    def entries(self) -> int:
        return self.size * (self.size + 1) // 2

    @property
    def primal(self) -> bool:
        return 0 < self.width < self.size and not isinstance(self.kernel, wl.Composed)

    @property
    def input_bytes(self) -> int:
        return 8 * self.size * self.x[0].size


class _Solve(NamedTuple):
    flops: float
    bytes: int
    passes: int  # over the matrix


class _Kept(NamedTuple):
    matrix_bytes: int
    feature_bytes: int  # beside the matrix
    second_pass: bool  # the features are too many to keep, so the weights need them again


def estimate_fit(model: Any, x: Array, count: int, searches: bool) -> Outcome:
    """For `count` of the samples `x`. It follows the choices of `matrices/factory.py` and `solvers/interface.py`."""
    fit, allowed, note = _Fit.of(model, x, count), budget(model.memory), ""
    solve, kept, in_memory = _solve_cost(fit), _kept(fit, allowed), model.store is None

    kernel_seconds = _kernel_seconds(fit) + kept.second_pass * fit.size * fit.seconds_per_sample
    if in_memory and kept.matrix_bytes > LARGEST_KEPT_SHARE * allowed:
        kernel_seconds *= solve.passes * (1 - allowed / 2 / kept.matrix_bytes)
        note = f"The matrix takes {format_bytes(kept.matrix_bytes)}, so much of it would be computed again at each "
        note += "step. Use --store or --limit."
    if (least := _least_bytes(fit, solve)) > allowed:
        note = f"It would be refused: it needs at least {format_bytes(least)}, and {format_bytes(allowed)} may be used."
    seconds = kernel_seconds + (solve.flops + _preparation_flops(fit, searches)) / _flops_per_second()

    working = max(_TILE_BYTES, solve.bytes, eigh_bytes(min(count, LARGEST_RIDGE_SEARCH)))
    held = kept.feature_bytes + (kept.matrix_bytes if in_memory else 0)
    memory = x.nbytes + min(_model_bytes(fit) + fit.input_bytes + working + held, allowed)
    disk = _model_bytes(fit) + (kept.feature_bytes if isinstance(fit.kernel, wl.Composed) else 0)
    disk += 0 if in_memory else kept.matrix_bytes + kept.feature_bytes
    return _outcome(fit.kernel, x, count, seconds, memory, disk, note)


def _kernel_seconds(fit: _Fit) -> float:
    if not fit.width:
        return fit.entries * (1 + fit.folded) * _seconds_per_entry(fit.kernel, fit.step, fit.x, fit.entries)
    learning = 0 if fit.kernel is fit.model.kernel else _LEARNING_SAMPLES
    products = 0 if fit.primal else fit.entries * fit.width / _flops_per_second()  # float32 is twice as fast
    return (fit.size + learning) * fit.seconds_per_sample + products


def _solve_cost(fit: _Fit) -> _Solve:
    size, width, solver = fit.size, fit.width, fit.model.solver
    if fit.primal and 3 * width <= size and not isinstance(solver, wl.ConjugateGradient | wl.Boosting):
        return _Solve(size * width**2 + _EIGH_FLOPS * width**3, eigh_bytes(width), 3)
    if isinstance(solver, wl.Cholesky) or (solver is None and size <= LARGEST_AUTOMATIC_CHOLESKY):
        return _Solve(size**3 // 2, cholesky_bytes(size), 3)
    flops = _USUAL_STEPS * _STEP_FLOPS * size * (2 * width if fit.primal else size)
    return _Solve(flops, nystrom_bytes(size, usual_rank(size)), _USUAL_STEPS)


def _preparation_flops(fit: _Fit, searches: bool) -> float:
    """Of the searches for the ridge and for a table's kernel, and of whitening."""
    flops = _EIGH_FLOPS * min(fit.count, LARGEST_RIDGE_SEARCH) ** 3
    if searches:
        flops += _SEARCHED_MATRICES * _EIGH_FLOPS * min(fit.count, SEARCHED_ROWS) ** 3
    if isinstance(fit.step, wl.ZCA):
        seen, values = len(fit.x) * (1 + fit.flips), fit.x[0].size
        flops += (seen + _EIGH_FLOPS * min(seen, values) + 4 * fit.size) * values * min(seen, values)
    return flops


def _kept(fit: _Fit, allowed: int) -> _Kept:
    features, matrix = 4 * fit.size * fit.width, 8 * fit.entries
    if fit.primal:
        return _Kept(features, 0, second_pass=False)
    if fit.model.store is not None:
        return _Kept(matrix, features, second_pass=False)
    if isinstance(fit.kernel, wl.Composed) and matrix > LARGEST_KEPT_SHARE * (allowed - features):
        matrix //= 2  # in float32
    lost = 2 * features > allowed
    return _Kept(matrix, 0 if lost else features, second_pass=lost)


def _model_bytes(fit: _Fit) -> int:
    """The training samples, and the whitening."""
    values = fit.x[0].size
    whitening = 8 * values * min(len(fit.x) * (1 + fit.flips), values) if isinstance(fit.step, wl.ZCA) else 0
    return fit.x.nbytes * fit.count // len(fit.x) + whitening


def _least_bytes(fit: _Fit, solve: _Solve) -> int:
    solving = solve.bytes if isinstance(fit.model.solver, wl.Cholesky) else eigh_bytes(min(fit.size, 64))
    if fit.step is None:
        return solving
    return solving + fit.input_bytes + (0 if fit.count < len(fit.x) else fit.step._fit_bytes(fit.x))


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
