"""Fitting a kernel's continuous settings and the ridge by marginal likelihood.

Each stage has up to three times the samples of the one before, so that the costly last one starts near the top.
"""

import logging
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from widelimit._util.checks import Array, whole_number
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import require
from widelimit._util.progress import Progress, forwarding, tracked
from widelimit.estimators.ascent import Coordinates, Entries, Stage
from widelimit.estimators.likelihood import Observed
from widelimit.estimators.regression import Distinct
from widelimit.kernels.base import BaseKernel
from widelimit.solvers.system import noise_level

_log = logging.getLogger(__name__)

_FEWEST_SAMPLES, _FEWEST_AUTOMATIC, _MOST_AUTOMATIC = 10, 100, 2000
_PAIRS_PER_STEP = 3e9  # of positions, which take about a nanosecond each
_FIRST_STAGE, _LARGEST_SCAN = 400, 1000  # samples
_BYTES_PER_ENTRY = 96  # half is for three points with their factors, and half for the kernel's work
_LOWEST_RIDGE, _HIGHEST_RIDGE = 1e-10, 1e6  # as shares of the kernel's mean diagonal
_SIGNAL = 5.0  # the log likelihood above that of noise which shows that a scan has found something
_ROUGH_GAIN, _FINE_GAIN = 0.03, 3e-5  # below which a step is not worth taking
_DIGITS = 5  # more would differ between runs, and a store would not find the tuned kernel again


class Tunable(NamedTuple):
    kernel: BaseKernel
    entries_of: Callable[[Array], Entries]  # for these rows
    precision: float
    pairs: int  # the work for one entry
    memory: int


def asked_samples(tune: object) -> int | None:
    """The most samples to tune on: 0 for no tuning, or None for as many as the kernel's cost allows."""
    if isinstance(tune, bool | np.bool_):
        return None if tune else 0
    try:
        return whole_number("tune", tune, minimum=_FEWEST_SAMPLES)
    except WidelimitError:
        raise WidelimitError(
            f"tune must be True, False or a number of samples, at least {_FEWEST_SAMPLES}, not {tune!r:.80}."
        ) from None


def _stage_sizes(job: Tunable, settings: int, asked: int | None, rows: int, targets: int) -> list[int]:
    affordable = math.isqrt(int(2 * _PAIRS_PER_STEP / (job.pairs * (settings + 1))))
    each = 64 * (settings + 2) * (targets + 1)  # for the changes' products with the coefficients
    require(_FEWEST_SAMPLES * (_FEWEST_SAMPLES * _BYTES_PER_ENTRY + each), job.memory, "Tuning", "Allow more memory.")
    fitting = (math.isqrt(each**2 + 4 * _BYTES_PER_ENTRY * job.memory) - each) // (2 * _BYTES_PER_ENTRY)
    last = min(asked or min(max(affordable, _FEWEST_AUTOMATIC), _MOST_AUTOMATIC), fitting, rows)
    earlier = max(0, math.ceil(math.log(last / _FIRST_STAGE, 3)))
    return [*map(round, np.geomspace(_FIRST_STAGE, last, earlier, endpoint=False)), last]


def tuned(
    job: Tunable,
    seen: Distinct,
    ridge: float | None,
    asked: int | None,
    offset: bool,
    centred: bool,
    progress: Progress,
) -> tuple[BaseKernel, float | None]:
    """The best kernel and ridge for a seeded choice of the samples. Constant targets leave both as they were."""
    coordinates = Coordinates(job.kernel, job.entries_of(seen.firsts[:1]))
    order = np.random.default_rng(0).permutation(len(seen.firsts))
    sizes = _stage_sizes(job, len(coordinates.names), asked, *seen.targets.shape)
    lowest = max(_LOWEST_RIDGE, 10 * noise_level(np.ones(len(order)), job.precision))
    bounds = math.log(lowest), math.log(_HIGHEST_RIDGE)
    point, result, has_signal = coordinates.start, (job.kernel, ridge), False

    with tracked(progress, sum(size**2 for size in sizes), "Tune  ") as advance:
        for size in sizes:
            chosen, report = np.sort(order[:size]), forwarding(advance, size**2)
            if observed := Observed.of(seen.targets[chosen], seen.weights[chosen], offset, centred):
                stage = Stage(coordinates, job.entries_of(seen.firsts[chosen]), observed, bounds, job.precision)
                if not has_signal and size <= _LARGEST_SCAN:
                    point = stage.scan(point)
                if at := stage.better_start(point, ridge):
                    at = stage.climb(at, _FINE_GAIN if size == len(order) else _ROUGH_GAIN, report)
                    if size < len(order):
                        at = stage.with_safest_ridge(at)
                    _log.info("Tuned on %d samples.", size)
                    point, has_signal = at.point, at.fit.log_likelihood > observed.of_noise + _SIGNAL
                    result = coordinates.kernel(point, _DIGITS), math.exp(point[0]) * at.unit
            report(1, 1)
    return result
