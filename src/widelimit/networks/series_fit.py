"""Fitting an activation's series for some reach, and checking it."""

from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
from numpy.polynomial import chebyshev

from widelimit._util.checks import Array
from widelimit._util.errors import AccuracyError
from widelimit.networks.hermite import Spectrum, quadrature, spectrum, telling_cosines, telling_pairs
from widelimit.networks.interface import Activation
from widelimit.networks.maths import NUMPY
from widelimit.networks.quadrature import ACCURACY
from widelimit.networks.series import Errors, Series, Table, std_at

FOR_FLOAT64, FOR_FLOAT32, _INTEGRATED = Errors(1e-14, 4e-14), Errors(3e-8, 4e-7), Errors(ACCURACY / 3, ACCURACY)

_FIRST_ORDERS, _MOST_ORDERS = 2048, 12_500  # or half as many for float64, whose errors a longer fit no longer meets
_REACHES = np.sqrt([2, 4, 9, 16, 32, 64, 128, 256])  # in s
_NODES = 96  # of the Chebyshev series
# The share of the errors that the orders may take at the points that choose them, and whether they are plain.
_ATTEMPTS = ((0.7, False), (0.15, False), (0.3, True))
_LARGEST_LEAST = 0.1
_SMALL = np.geomspace(1e-3, 1e-150, 50)  # values of s, at which a σ' that is 0 at 0 needs more than the table has


@dataclass(frozen=True)
class Fitter:
    """It is known by the activation's values, so that no cache outlives a change in what a user's functions read."""

    activation: Activation = field(hash=False)  # those functions may have no hash
    values: bytes | None
    errors: Errors

    @classmethod
    def of(cls, activation: Activation, errors: Errors) -> "Fitter":
        return cls(activation, activation._sampled(), _INTEGRATED if activation._integrated else errors)

    def series(self, var: float) -> Series | None:
        """The shortest that reaches this variance, or else the one that reaches farthest, if any reaches 2."""
        rungs = range(int(np.count_nonzero(var > _REACHES[:-1] ** 2)), -1, -1)
        return next(filter(None, (_fitted(self, rung) for rung in rungs if self.values is not None)), None)


@lru_cache(maxsize=256)
@np.errstate(all="ignore")
def _orders_needed(fitter: Fitter, rung: int) -> int:
    """For the whole series to converge at one of the reaches, or 0. They grow about as the variance does."""
    error, orders = fitter.errors.value, _FIRST_ORDERS
    if rung:
        orders = int(1.2 * _orders_needed(fitter, rung - 1) * (_REACHES[rung] / _REACHES[rung - 1]) ** 2)
    if not 0 < orders <= _MOST_ORDERS // (1 + (fitter.errors == FOR_FLOAT64)):
        return 0
    try:
        tails = spectrum(fitter.activation, _REACHES[[rung]], orders).tails()[:, 0]
    except AccuracyError:  # the function overflows there
        return 0
    needed = int(np.count_nonzero(tails - tails[-1] > error / 30)) + 4
    return needed if tails[-1] <= error and needed < 0.95 * orders else 0


@lru_cache(maxsize=256)
@np.errstate(all="ignore")
def _fitted(fitter: Fitter, rung: int) -> Series | None:
    activation, reach = fitter.activation, float(_REACHES[rung])
    if not (orders := _orders_needed(fitter, rung)):
        return None
    # The check is between the nodes, and by the other rule of integration.
    nodes, between = std_at(chebyshev.chebpts1(_NODES), reach), std_at(chebyshev.chebpts2(_NODES + 1)[:0:-1], reach)
    between = np.r_[between * (1 - 1e-9), _SMALL]
    try:
        exact, expected = spectrum(activation, nodes, orders), spectrum(activation, between, orders, rule=0)
    except AccuracyError:
        return None
    for table in filter(None, (_table(fitter, reach, nodes, exact, *attempt) for attempt in _ATTEMPTS)):
        wrong = _wrong(Series(table), between, expected)
        least = float(between[between > wrong.max()].min(initial=reach)) if len(wrong) else 0.0
        if least < _LARGEST_LEAST:
            std = 0.999 * between[between > max(least, 1e-8)][::-1]
            found = Series(table)._slopes(std**2)
            slopes = np.array([std, np.sqrt(found.var), found.cov, found.variance])
            return Series(replace(table, least=least, slopes=slopes))
    return None


def _table(fitter: Fitter, reach: float, std: Array, exact: Spectrum, margin: float, plain: bool) -> Table | None:
    errors, mean, slope = fitter.errors, exact.coefficients[0, 0], exact.coefficients[1]
    even, odd = (quadrature(slope[:, ::-4], parity, margin * np.array(errors), plain=plain) for parity in (0, 1))
    if not (even and odd and (unit := float(exact.norms[1, -1]))):
        return None
    orders, weights = (np.concatenate(pair) for pair in zip(even, odd, strict=True))
    origin = float(spectrum(fitter.activation, np.zeros(1), 1).coefficients[0, 0, 0])
    means = [(mean - origin) / std] if np.any(np.abs(mean) > errors.value / 20 * exact.norms[0]) else []
    values = np.vstack([slope[orders] * np.sqrt(np.abs(weights) / (orders + 1))[:, None], *means]) / unit
    floor = errors.value / 20 * float(min(np.min(exact.norms[0] / std), exact.norms[1].min())) / unit
    signs, rows = np.where(weights < 0, -1, 1).tolist(), _chebyshev_rows(values, max(floor / 4, 1e-16))
    return Table(fitter.activation, errors, reach, tuple(orders.tolist()), tuple(signs), rows, unit, floor, origin)


def _chebyshev_rows(values: Array, negligible: float) -> Array:
    """Through values at the nodes, by a cosine transform. Each ends in zeros where the rest is negligible."""
    turned = np.fft.rfft(np.hstack([values[:, ::-1], values]))[:, :_NODES]
    rows = (turned * np.exp(-0.5j * np.pi / _NODES * np.arange(_NODES))).real / _NODES
    rows[:, 0] /= 2
    rows *= np.maximum.accumulate(np.abs(rows[:, ::-1]), axis=1)[:, ::-1] > negligible
    return np.array(rows[:, : max(2, np.count_nonzero(rows.any(axis=0)))])


def _wrong(series: Series, std: Array, exact: Spectrum) -> Array:
    """The smaller s of each pair for which an expectation is off."""
    (first, second), summary = telling_pairs(len(std)), series._summarize(NUMPY, std**2)
    cosines = np.outer([1, -1], telling_cosines(53, exact.coefficients.shape[1])).ravel()
    sides = (tuple(term[side] for term in summary) for side in (first, second))
    found = np.broadcast_arrays(*series._expectations(NUMPY, np.outer(cosines, std[first] * std[second]), *sides))
    tails = np.sqrt(np.abs(exact.norms**2 - (exact.coefficients**2).sum(axis=1)))
    errors = np.abs(found - exact.expectations(cosines, first, second)).max(axis=1) + tails[:, first] * tails[:, second]
    allowed = np.array(series.table.errors)[:, None] * exact.norms[:, first] * exact.norms[:, second]
    return np.asarray(np.minimum(std[first], std[second])[~(errors <= allowed).all(axis=0)])
