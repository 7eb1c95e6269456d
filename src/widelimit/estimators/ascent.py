"""The search for the top of the marginal likelihood, on one set of samples.

A coarse scan leaves the plateaus, where no slope shows the way, and Newton steps climb from there. The likelihood's
derivatives in K are exact, and those of K in its settings are differences, so any kernel and any engine will do.
"""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import lsq_linear

from widelimit._util.checks import Array
from widelimit._util.errors import ArchitectureError, ResourceError, WidelimitError
from widelimit._util.progress import Callback
from widelimit.estimators.likelihood import Observed, Solved
from widelimit.kernels.base import BaseKernel

_STRIDE, _STRIDES, _STRIDES_OF_WEIGHTS = math.log(4), 16, 4  # a factor in each layer soon reaches the slow routes
_FIRST_BIAS = 0.1
_NOTICEABLE = 0.5  # in log likelihood
_MOST_STEPS, _LONGEST_STEP = 40, 2.0
_LARGEST_NUDGE = 0.01
_LEFT_BY_A_STEP = 0.01  # at least, as a share of its gain
_DAMPING = 1e-3  # it holds the settings still in directions that change nothing, such as the overall scale

Entries = Callable[[BaseKernel], Array]  # a new matrix, between the samples of a stage


class Coordinates:
    """A point has the logarithm of the relative ridge, and then of each setting, or its asinh if it may be negative."""

    def __init__(self, kernel: BaseKernel, trial: Entries) -> None:
        """`trial` gives a kernel's smallest matrix. Each of `names` stands for the settings that are tied to it."""
        given, self._given, self._tied = kernel.settings, kernel, _ties(kernel, trial)
        self._signed = {name: _accepts(kernel, tied, -1.0) for name, tied in self._tied.items()}
        # A setting of 0 switches something off, and stays. But biases are off by default.
        values = {name: given[name] or _FIRST_BIAS * name.endswith("b_std") for name in self._tied}
        self.names = [name for name in values if values[name] or self._signed[name]]
        self.start = np.array([0, *((math.asinh if self._signed[at] else math.log)(values[at]) for at in self.names)])

    def kernel(self, point: Array, digits: int = 17) -> BaseKernel:
        pairs = zip(self.names, point[1:], strict=True)
        values = {name: (math.sinh if self._signed[name] else math.exp)(place) for name, place in pairs}
        rounded = {one: float(f"{value:.{digits}g}") for name, value in values.items() for one in self._tied[name]}
        return self._given._with_settings(rounded)

    def strides(self) -> Iterator[tuple[Array, int]]:
        """For each kind of scale, a stride that moves it in all layers of a network, and how many to take at most."""
        kinds = ["" if self._signed[name] else re.sub(r"layers\.\d+\.|shortcut\.", "", name) for name in self.names]
        for kind in filter(None, sorted(set(kinds))):  # biases first, since weights also change the overall scale
            stride = _STRIDE * np.array([False, *(kind == one for one in kinds)])
            yield stride, _STRIDES_OF_WEIGHTS if kind.endswith("std") else _STRIDES


def _ties(kernel: BaseKernel, trial: Entries) -> dict[str, list[str]]:
    """Equal settings that cannot change alone, as in the branches of a Concat that must be alike, after their first."""
    groups: dict[object, list[str]] = {}
    for name, value in kernel.settings.items():
        key: object = name
        with suppress(WidelimitError):
            try:
                trial(kernel._with_settings({name: 0.99 * value or _FIRST_BIAS}))
            except ArchitectureError:
                key = name.rpartition(".")[2], value
        groups.setdefault(key, []).append(name)
    return {names[0]: names for names in groups.values()}


def _accepts(kernel: BaseKernel, names: list[str], value: float) -> bool:
    try:
        kernel._with_settings(dict.fromkeys(names, value))
    except WidelimitError:
        return False
    return True


class Visit(NamedTuple):
    point: Array
    entries: Array
    unit: float
    fit: Solved


@dataclass(frozen=True)
class Stage:
    coordinates: Coordinates
    entries: Entries
    observed: Observed
    bounds: tuple[float, float]  # of a point's first coordinate
    precision: float  # of the entries

    def _matrix(self, point: Array) -> tuple[Array, float] | None:
        """The entries over their mean diagonal, and that mean. None if the kernel refuses, as an exploding one does."""
        try:
            entries = self.entries(self.coordinates.kernel(point))
        except ResourceError:
            raise
        except WidelimitError:
            return None
        entries /= (unit := float(np.mean(entries.diagonal() * self.observed.weights)) or 1.0)
        return entries, unit

    def _best_ridge(self, entries: Array) -> tuple[float, float]:
        """The log likelihood there, and its coordinate."""
        places = np.linspace(*self.bounds, 100)
        values = self.observed.by_ridge(entries, np.exp(places))
        return values.max(), places[values.argmax()]

    def scan(self, point: Array) -> Array:
        """Stride along each kind of scale, both ways, until the likelihood falls."""

        def scored(point: Array) -> tuple[float, Array]:
            value, ridge = self._best_ridge(found[0]) if (found := self._matrix(point)) else (-math.inf, point[0])
            return value, np.r_[ridge, point[1:]]

        best, point = scored(point)
        for stride, most in self.coordinates.strides():
            origin, first = point, best
            for direction in (-stride, stride):
                last = first
                for count in range(1, most + 1):
                    value, reached = scored(origin + count * direction)
                    if value > best + _NOTICEABLE:
                        best, point = value, reached
                    # Beyond a first fall there may be another peak.
                    if value == -math.inf or (value < last - _NOTICEABLE and last < best - _NOTICEABLE):
                        break
                    last = value
        return point

    def _visit(self, point: Array, matrix: tuple[Array, float] | None) -> Visit | None:
        fit = matrix and self.observed.factored(matrix[0], math.exp(point[0]))
        return Visit(point, *matrix, fit) if matrix and fit else None

    def better_start(self, point: Array, ridge: float | None) -> Visit | None:
        """`point`, or the user's own settings and `ridge`, which may suit detail that fewer samples did not show."""
        given, matrix = np.r_[point[0], self.coordinates.start[1:]], self._matrix(point)
        visits = [self._visit(point, matrix)]
        if not np.array_equal(given, point):
            matrix = self._matrix(given)
        if matrix and ridge:
            given[0] = np.clip(math.log(ridge) - math.log(matrix[1]), *self.bounds)
        if not np.array_equal(given, point):
            visits.append(self._visit(given, matrix))
        return max(filter(None, visits), key=lambda visit: visit.fit.log_likelihood, default=None)

    def with_safest_ridge(self, at: Visit) -> Visit:
        """The largest that is about as good. Other samples may hold noise that these do not, and it solves faster."""
        best = at.fit.log_likelihood
        while (ridge := at.point[0] + _STRIDE) <= self.bounds[1]:
            larger = self._visit(np.r_[ridge, at.point[1:]], (at.entries, at.unit))
            if not larger or larger.fit.log_likelihood < best - _NOTICEABLE:
                break
            at, best = larger, max(best, larger.fit.log_likelihood)
        return at

    def _changes(self, at: Visit) -> Iterator[Array]:
        """Of the entries along each setting, by a difference. One that cannot move changes nothing."""
        # A difference magnifies the entries' rounding, and so does a small ridge.
        size = min(math.sqrt(max(self.precision, 1e-13) * (10 + 0.01 / math.exp(at.point[0]))), _LARGEST_NUDGE)
        for nudge in size * np.eye(len(at.point))[1:]:
            change = found[0] if (found := self._matrix(at.point + nudge)) else at.entries.copy()
            change -= at.entries
            change /= size
            yield change

    def climb(self, at: Visit, least_gain: float, report: Callback) -> Visit:
        """Newton steps inside a box, which shrinks where they fail."""
        # A ridge that is a negligible share of every pivot has no slope, though a larger one may be far better.
        if np.sum(math.exp(at.point[0]) / self.observed.weights / at.fit.factor.diagonal() ** 2) < 1:
            at = self.with_safest_ridge(at)
        reach, step, before = _LONGEST_STEP / 2, None, None
        fixed = None if self.coordinates.names else (at.entries, at.unit)
        for done in range(_MOST_STEPS):
            gradient, curvature = self.observed.slopes(at.fit, math.exp(at.point[0]), self._changes(at))
            curvature += _DAMPING * np.eye(len(gradient))
            if step is not None:
                curvature = _with_secant(curvature, step, before - gradient)
            while True:
                low, high = np.full((2, len(gradient)), [[-reach], [reach]])
                low[0], high[0] = np.clip(self.bounds - at.point[0], -reach, reach)
                step, gain = _best_step(gradient, curvature, low, high)
                if gain < least_gain:
                    return at
                trial = self._visit(point := at.point + step, fixed or self._matrix(point))
                gained = trial.fit.log_likelihood - at.fit.log_likelihood if trial else -math.inf
                if gained < gain / 4:
                    reach = np.abs(step).max() / 3
                elif gained > 0.75 * gain:
                    reach = min(2 * reach, _LONGEST_STEP)
                if trial and gained > 0:
                    break
            # On a sharp peak, a step that went as foreseen leaves little to gain. That spares the last slopes.
            left = gain * max((1 - gained / gain) ** 2, _LEFT_BY_A_STEP)
            if left < least_gain and np.linalg.eigvalsh(curvature)[0] > 1:
                return trial
            at, before = trial, gradient
            report(done + 1, _MOST_STEPS)
        return at


def _with_secant(curvature: Array, step: Array, bend: Array) -> Array:
    """The update of BFGS. The average information is off where the model is, and the last step has measured that."""
    expected = curvature @ step
    if step @ bend < 0.1 * (step @ expected):
        return curvature
    return curvature + np.outer(bend, bend) / (step @ bend) - np.outer(expected, expected) / (step @ expected)


def _best_step(gradient: Array, curvature: Array, low: Array, high: Array) -> tuple[Array, float]:
    """The top of a quadratic inside a box, and its height."""
    values, vectors = np.linalg.eigh(curvature)
    roots = np.sqrt(np.maximum(values, _DAMPING))
    factor = roots[:, None] * vectors.T
    step = lsq_linear(factor, vectors.T @ gradient / roots, (low, high), method="bvls").x
    return step, gradient @ step - np.sum((factor @ step) ** 2) / 2
