"""`--dry-run`: a job's expected time, memory and disk, from timing a small piece of it on this machine."""

import copy
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import clone, is_classifier

import widelimit as wl
from widelimit._util.checks import Array
from widelimit._util.errors import ResourceError
from widelimit._util.memory import budget, format_bytes, require
from widelimit.auto.table_search import SEARCHED_ROWS
from widelimit.cli.output import Outcome, format_seconds
from widelimit.data.validation import matching_samples
from widelimit.estimators.base import LARGEST_RIDGE_SEARCH
from widelimit.estimators.kernel_models import _CALIBRATION_SAMPLES
from widelimit.estimators.training_set import TrainingSet
from widelimit.kernels.flips import Flips, mirror
from widelimit.matrices.fitting import fitted_kernel
from widelimit.matrices.samples import Samples
from widelimit.matrices.store import store_root
from widelimit.solvers.cholesky import cholesky_bytes
from widelimit.solvers.conjugate_gradient import usual_rank
from widelimit.solvers.flow import _LARGEST_AUTOMATIC_EIGH
from widelimit.solvers.interface import _automatic
from widelimit.solvers.nystrom import nystrom_bytes
from widelimit.solvers.primal import primal_width
from widelimit.solvers.spectrum import eigh_bytes
from widelimit.solvers.system import System

_TILE_BYTES = 200e6
_EIGH_FLOPS = 10  # times n³, at the speed of a matrix product
_LEARNING_SAMPLES = 5000  # learning filters takes about as long as the features of so many
_SEARCHED_MATRICES = 50  # a table's search, in eigendecompositions
_USUAL_STEPS = 50  # of an iterative solver
_STEP_FLOPS = 100  # times n², for ten targets at the speed of memory
_MOST_LANES = 16
_SMALLEST_BLOCK = 64  # rows that an iterative solver, or the search for a ridge, must hold at once
_NUMBERS_PER_SAMPLE = 4  # in a model file, beside the coefficients: a weight, a target and two row numbers


@dataclass(frozen=True)
class _Fit:
    """A fit of `count` of the samples `x`. The preprocessing sees them all."""

    model: Any
    x: Array
    count: int
    columns: int  # of the targets
    kernel: Any  # fitted to a piece of the samples, as `step` is
    step: Any
    flips: bool
    folded: bool
    width: int  # the number of features, or 0
    seconds_per_sample: float  # of those

    @classmethod
    def of(cls, model: Any, x: Array, count: int, columns: int) -> Self:
        piece, flips = x[:256], getattr(model, "flips", False)
        piece = np.concatenate([piece, mirror(piece)]) if flips else piece
        step = None if model.preprocess is None else clone(model.preprocess).fit(piece)
        # Filters from a few images are as costly to run as the real ones.
        kernel = fitted_kernel(model.kernel, Samples(x[:: max(1, len(x) // 16)], step), None, budget(None))
        folded = Flips.asked(flips, x).folded_if_possible(kernel, piece, Samples(x, step).transform).mode == "folded"
        return cls(model, x, count, columns, kernel, step, flips, folded, *_feature_cost(kernel, step, x))

    @property
    def size(self) -> int:
        return self.count * (2 if self.flips and not self.folded else 1)

    @property
    def entries(self) -> int:
        return self.size * (self.size + 1) // 2

    @property
    def input_bytes(self) -> int:
        return 8 * self.size * self.x[0].size

    def system(self) -> System:
        """What the solver would get. Its matrix is the real one, which computes nothing until it is used."""
        x, allowed = self.x[: self.count], budget(self.model.memory)
        if self.step is not None and self.count == len(self.x):
            require(self.step._fit_bytes(x), allowed, f"Fitting {self.step}", "Allow more memory.")
        left = allowed - (x.nbytes if 4 * x.nbytes <= allowed else 0) - self.target_bytes
        flips = "folded" if self.folded else "doubled" if self.flips else "none"
        store = None if self.model.store is None else store_root(self.model.store)
        gram = TrainingSet(self.kernel, self.step, x, flips, store, left).for_columns(self.columns).gram()
        ridge = 1.0 if self.model.ridge == "auto" else self.model.ridge
        return System(gram, ridge, 0.0, gram._spare_bytes)

    @property
    def target_bytes(self) -> int:
        return self.model._target_bytes(self.size, self.columns)


class _Solve(NamedTuple):
    flops: float
    bytes: int
    passes: int  # over the matrix


class _Kept(NamedTuple):
    matrix_bytes: int  # 0 where the features stand for it
    feature_bytes: int
    held_bytes: int  # of both, in memory
    lost_share: float  # of the matrix, which every pass computes again


def estimate_fit(model: Any, x: Array, y: Array, count: int, searches: bool) -> Outcome:
    """For `count` of the samples `x`. Where the matrix lives, and the solver, are chosen by the fit's own code."""
    columns = len(np.unique(y)) if is_classifier(model) else y[0].size
    fit, allowed = _Fit.of(model, x, count, columns), budget(model.memory)
    try:
        system, refusal = fit.system(), ""
    except ResourceError as error:  # the figures are then for ample memory
        fit = replace(fit, model=copy.copy(model).set_params(memory=1e18))
        system, refusal, allowed = fit.system(), f"{error}", budget(fit.model.memory)
    solver = model.solver or _automatic(system, wl.ConjugateGradient())[0]
    solve, kept, note = _solve_cost(fit, system, solver), _kept(fit, system.gram), ""

    kernel_seconds = _kernel_seconds(fit, kept)
    if kept.lost_share:
        kernel_seconds *= max(1, solve.passes * kept.lost_share)
        size = format_bytes(kept.matrix_bytes or kept.feature_bytes)
        note = f"The matrix takes {size}, so much of it would be computed again at each step. Use --store or --limit."
    least = solve.bytes if isinstance(solver, wl.Cholesky) else eigh_bytes(min(fit.size, _SMALLEST_BLOCK))
    if not refusal and least > system.memory:
        refusal = f"Solving needs {format_bytes(least)}, and the matrix leaves {format_bytes(system.memory)}."
    searched = _searched_rows(fit, searches)
    seconds = kernel_seconds + (solve.flops + _preparation_flops(fit, searches, searched)) / _flops_per_second()

    working = max(_TILE_BYTES, solve.bytes, eigh_bytes(searched)) + fit.target_bytes
    memory = x.nbytes + min(_model_bytes(fit) + fit.input_bytes + working + kept.held_bytes, allowed)
    disk = _model_bytes(fit) + (kept.feature_bytes if isinstance(fit.kernel, wl.Composed) else 8 * fit.width * columns)
    if model.store is not None:  # it keeps the whitening and the filters too
        disk += kept.matrix_bytes + kept.feature_bytes + _learned_bytes(fit)
        if count < len(x):  # the model then holds the whitening as it was fitted, and as the store gave it back
            disk += _whitening_bytes(fit)
    note = f"It would be refused. {refusal}" if refusal else note
    return _outcome(fit.kernel, x, count, seconds, memory, disk, note, type(solver).__name__)


def _kernel_seconds(fit: _Fit, kept: _Kept) -> float:
    if not fit.width:
        return fit.entries * (1 + fit.folded) * _seconds_per_entry(fit.kernel, fit.step, fit.x, fit.entries)
    learning = 0 if fit.kernel is fit.model.kernel else _LEARNING_SAMPLES
    products = fit.entries * fit.width / _flops_per_second() if kept.matrix_bytes else 0  # float32 is twice as fast
    passes = 1 if kept.feature_bytes or not kept.matrix_bytes else 2  # the weights need lost features again
    return (passes * fit.size + learning) * fit.seconds_per_sample + products


def _solve_cost(fit: _Fit, system: System, solver: Any) -> _Solve:
    size = fit.size
    if isinstance(solver, wl.Cholesky):
        if width := primal_width(system):
            return _Solve(size * width**2 + _EIGH_FLOPS * width**3, eigh_bytes(width), 3)
        return _Solve(size**3 // 2, cholesky_bytes(size), 3)
    if isinstance(solver, wl.GradientFlow) and size <= _LARGEST_AUTOMATIC_EIGH and eigh_bytes(size) <= system.memory:
        return _Solve(_EIGH_FLOPS * size**3, eigh_bytes(size), 3)
    flops = _USUAL_STEPS * _STEP_FLOPS * size * (2 * fit.width if system.gram._root else size)
    return _Solve(flops * max(1, fit.columns / 10), nystrom_bytes(size, usual_rank(size)), _USUAL_STEPS)


def _searched_rows(fit: _Fit, searches: bool) -> int:
    """Those that leave-one-out takes, for the ridge or else for a classifier's confidence."""
    if searches or (fit.model.ridge == "auto" and not isinstance(fit.model.solver, wl.GradientFlow)):
        return min(fit.count, LARGEST_RIDGE_SEARCH)
    return min(fit.count, _CALIBRATION_SAMPLES) if is_classifier(fit.model) else 0


def _preparation_flops(fit: _Fit, searches: bool, searched: int) -> float:
    """Of the searches for the ridge and for a table's kernel, and of whitening."""
    flops = _EIGH_FLOPS * searched**3
    if searches:
        flops += _SEARCHED_MATRICES * _EIGH_FLOPS * min(fit.count, SEARCHED_ROWS) ** 3
    if isinstance(fit.step, wl.ZCA):
        seen, values = len(fit.x) * (1 + fit.flips), fit.x[0].size
        flops += (seen + _EIGH_FLOPS * min(seen, values) + 4 * fit.size) * values * min(seen, values)
    return flops


def _kept(fit: _Fit, gram: Any) -> _Kept:
    in_memory, holds = fit.model.store is None, bool(gram._features and gram._features.holds)
    features = 4 * fit.size * fit.width
    if gram._root:
        return _Kept(0, features, features * holds, float(in_memory and not holds))
    matrix = gram._grid.bytes
    lost = sum(region.bytes for region in gram._grid if not gram._keeper.keeps(region))
    held = features * holds + (matrix - lost) * in_memory
    return _Kept(matrix, features * (holds or not in_memory), held, lost / matrix)


def _whitening_bytes(fit: _Fit) -> int:
    values = fit.x[0].size
    return 8 * values * min(len(fit.x) * (1 + fit.flips), values) if isinstance(fit.step, wl.ZCA) else 0


def _learned_bytes(fit: _Fit) -> int:
    return _whitening_bytes(fit) + len(pickle.dumps(fit.kernel))  # a kernel's size is that of its filters


def _model_bytes(fit: _Fit) -> int:
    samples = fit.count * (fit.x[0].nbytes + 8 * _NUMBERS_PER_SAMPLE)
    return samples + 8 * fit.size * fit.columns + _learned_bytes(fit)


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


def _outcome(
    kernel: Any, x: Array, count: int, seconds: float, memory: float, disk: float, note: str, solver: str = ""
) -> Outcome:
    path = "features: PyTorch in float32" if kernel._feature_form else "NumPy in float64"
    path = kernel.path(x.shape[1:]) if isinstance(kernel, wl.Kernel) else path
    lines = [f"Path:   {path}", *[f"Solver: {solver}"] * bool(solver), f"Time:   about {format_seconds(seconds)}"]
    lines += [f"Memory: about {format_bytes(memory)}", f"Disk:   about {format_bytes(disk)}", *[note] * bool(note)]
    figures = {"expected_seconds": round(seconds, 1), "memory_bytes": int(memory), "disk_bytes": int(disk)}
    extras = {name: text for name, text in (("solver", solver), ("note", note)) if text}
    return Outcome(lines, {"n": count, "path": path, **figures, **extras})


def _timed(call: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def _feature_cost(kernel: Any, step: Any, x: Array) -> tuple[int, float]:
    """The number of features, 0 if the kernel has none, and their seconds per sample."""
    if (form := kernel._feature_form) is None:
        return 0, 0.0
    count, blocks = 1, form.map._column_blocks(Samples(x, step).transform(x[:1]).shape[1:])
    while True:
        piece = Samples(x, step).transform(x[:count])
        seconds = _timed(form.map._columns, piece, blocks[0], budget(None))
        if count > 1 and (seconds > 0.4 or count >= min(len(x), 1024)):
            return blocks[-1].stop, seconds / len(piece) * blocks[-1].stop / blocks[0].stop
        count *= 4


def _seconds_per_entry(kernel: Any, step: Any, x: Array, entries: int) -> float:
    """Time growing blocks until one is long enough to tell. Work per sample hardly counts in a large job."""
    side = 2
    while True:
        piece = Samples(x, step).transform(x[: 2 * side])
        first, second = piece[: max(1, len(piece) // 2)], piece[len(piece) // 2 :]
        if side == 2:
            kernel(first, second)  # compiles
        seconds = _timed(kernel, first, second)
        # A narrow block leaves most of a vector's lanes idle, so it counts only if a wider one would take too long.
        if seconds > (0.4 if side >= _MOST_LANES else 3) or side * side >= entries or 2 * side >= min(len(x), 2048):
            return max(seconds - _timed(kernel.diag, piece), seconds / 2) / (len(first) * len(second))
        side *= 2


def _flops_per_second() -> float:
    matrix = np.ones((800, 800))
    return 2 * 800**3 / min(_timed(np.matmul, matrix, matrix) for _ in range(3))
