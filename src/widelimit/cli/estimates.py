"""`--dry-run`: a job's forecast, and its expected time from timing a small piece of it on this machine."""

import time
from collections.abc import Callable

import numpy as np

from widelimit._util.memory import budget, format_bytes
from widelimit._util.ragged import Ragged, first_shape
from widelimit.auto.backbones import Embedder
from widelimit.auto.forecast import Forecast
from widelimit.cli.output import Outcome, format_seconds
from widelimit.data.images.pictures import Pictures
from widelimit.kernels.base import BaseKernel
from widelimit.kernels.feature_form import FeatureForm
from widelimit.kernels.neural import Kernel
from widelimit.matrices.samples import Samples

_MOST_LANES = 16
_MOST_TIMED = 2048  # samples
_TIMED_PICTURES = 8


def dry_run(job: Forecast) -> Outcome:
    kernel, samples, plan = job.kernel, job.samples, job.plan
    if isinstance(samples.raw, Ragged):  # a file may be sorted by length
        samples = Samples(samples.raw[np.random.default_rng(0).permutation(len(samples))[:_MOST_TIMED]], samples.step)
    if form := kernel._feature_form:
        path = "features: compiled in float32" if form.map._series else "features in float32"
        each = _seconds_per_sample(form, samples)
    else:
        path = kernel.path(first_shape(samples.raw)) if isinstance(kernel, Kernel) else "NumPy in float64"
        each = _seconds_per_entry(kernel, samples, job.evaluations)
    seconds = job.evaluations * each + job.flops / _flops_per_second()
    if job.pictures:
        path = f"pretrained features: PyTorch in float32, then {path}"
        seconds += _seconds_to_embed(*job.pictures)
    solver, note = type(plan.solvers[0]).__name__ if plan else "", ""
    if job.refusal:
        note = f"It would be refused. {job.refusal}"
    elif plan and plan.placement.lost_share:
        size = format_bytes(plan.matrix_bytes)
        note = f"The matrix takes {size}, so much of it would be computed again at each step. Use --store or --limit."

    lines = [f"Path:   {path}", *[f"Solver: {solver}"] * bool(solver), f"Time:   about {format_seconds(seconds)}"]
    lines += [f"Memory: about {format_bytes(job.memory_bytes)}", f"Disk:   about {format_bytes(job.disk_bytes)}"]
    figures = {"expected_seconds": round(seconds, 1), "memory_bytes": job.memory_bytes, "disk_bytes": job.disk_bytes}
    extras = {name: text for name, text in (("solver", solver), ("note", note)) if text}
    return Outcome([*lines, *[note] * bool(note)], {"n": job.size, "path": path, **figures, **extras})


def _timed(call: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def _seconds_per_sample(form: FeatureForm, samples: Samples) -> float:
    count, blocks = 1, samples.feature_blocks(form)
    while True:
        piece = samples.part(slice(count))
        seconds = _timed(form.map._columns, piece, blocks[0], budget(None))
        if count > 1 and (seconds > 0.4 or count >= min(len(samples), 1024)):
            return seconds / len(piece) * blocks[-1].stop / blocks[0].stop
        count *= 4


def _seconds_to_embed(embedder: Embedder, pictures: Pictures) -> float:
    piece = pictures[np.arange(min(len(pictures), max(1, _TIMED_PICTURES // (1 + embedder.augmentation.copies))))]
    return _timed(embedder.embedded, piece, None, None, None) * len(pictures) / len(piece)


def _seconds_per_entry(kernel: BaseKernel, samples: Samples, entries: float) -> float:
    """Time growing blocks until one is long enough to tell. Work per sample hardly counts in a large job."""
    side, most = 2, min(len(samples), _MOST_TIMED)
    while True:
        piece = samples.part(slice(2 * side))
        first, second = piece[: max(1, len(piece) // 2)], piece[len(piece) // 2 :]
        if side == 2:
            kernel(first, second)  # compiles
        seconds = _timed(kernel, first, second)
        # A narrow block leaves most of a vector's lanes idle, so it counts only if a wider one would take too long.
        if seconds > (0.4 if side >= _MOST_LANES else 3) or side * side >= entries or 2 * side >= most:
            return max(seconds - _timed(kernel.diag, piece), seconds / 2) / (len(first) * len(second))
        side *= 2


def _flops_per_second() -> float:
    matrix = np.ones((800, 800))
    return 2 * 800**3 / min(_timed(np.matmul, matrix, matrix) for _ in range(3))
