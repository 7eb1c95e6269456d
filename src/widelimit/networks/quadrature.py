"""E f(u) f(v) for a user's own function, with an error check on every entry.

Most entries come from Mehler's series Σ aₖ(var₁) aₖ(var₂) ρᵏ, whose Hermite coefficients are integrated once per
variance and whose tail has a known bound. Where that bound is too large (nearly parallel inputs of a kinked or
saturated f), the entry is integrated in polar coordinates, cut along the lines u = 0 and v = 0.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit._util.errors import AccuracyError
from widelimit.networks.maths import NUMPY

ACCURACY = 1e-7  # as a share of √(E f(u)² E f(v)²)

_SERIES_TERMS = 96
_POLAR_NODES = (30, 44, 66, 100, 150, 230, 350)
_VALUES_PER_CALL = 1 << 17

Function = Callable[[Array], Array]


class _Series(NamedTuple):
    coefficients: Array  # (terms, variances)
    size: Array  # √E f²
    tail: Array  # the norm of the terms left out
    doubt: Array  # how far two quadrature rules disagree
    place: Array  # of each input variance


def gaussian_expectation(function: Function, cov: Array, var1: Array, var2: Array, role: str) -> Array:
    def checked(z: Array) -> Array:
        try:
            values = np.broadcast_to(np.asarray(function(z.copy()), dtype=np.float64), z.shape)
        except (TypeError, ValueError) as error:
            raise AccuracyError(f"Elementwise's {role} must map an array to one of the same shape: {error}") from error
        if not np.isfinite(values).all():
            raise AccuracyError(
                f"Elementwise's {role} is not finite at {z[~np.isfinite(values)][0]:.4g}. Define it for all real "
                "numbers, in a form that does not overflow."
            )
        return values

    std1, std2 = np.sqrt(var1), np.sqrt(var2)
    cosine = NUMPY.cosine(cov, NUMPY.reciprocal(std1), NUMPY.reciprocal(std2))
    a, b = _series(checked, std1, role), _series(checked, std2, role)
    result = np.zeros(cosine.shape)
    for term1, term2 in zip(a.coefficients[::-1], b.coefficients[::-1], strict=True):
        result *= cosine
        result += term1[a.place] * term2[b.place]

    size1, size2 = a.size[a.place], b.size[b.place]
    allowed = ACCURACY / 4 * size1 * size2
    error = a.tail[a.place] * b.tail[b.place] * np.abs(cosine) ** _SERIES_TERMS
    hard = error + a.doubt[a.place] * size2 + b.doubt[b.place] * size1 > allowed
    entries = np.stack([np.broadcast_to(term, hard.shape)[hard] for term in (std1, std2, cosine, allowed)])
    # Small batches, so that a function that cannot be integrated is refused quickly.
    batches = [_refined(checked, entries[:, span], role) for span in spans(entries.shape[1], 64)]
    result[hard] = np.concatenate([np.empty(0), *batches])
    return result


def _series(function: Function, std: Array, role: str) -> _Series:
    distinct, index = np.unique(std, return_inverse=True)
    moments = np.empty((2, _SERIES_TERMS + 1, len(distinct)))
    # Different panels, so that a jump near an edge of one rule cannot escape the other.
    for moment, rule in zip(moments, (_hermite_rule(0.7, 10), _hermite_rule(0.53, 13)), strict=True):
        nodes, weighted_hermite = rule
        for span in spans(len(distinct), _VALUES_PER_CALL // len(nodes)):
            values = function(nodes[:, None] * distinct[span])
            moment[:-1, span] = weighted_hermite @ values
            moment[-1, span] = np.sqrt(weighted_hermite[0] @ values**2)
    coefficients, size = moments[1, :-1], moments[1, -1]
    tail = np.sqrt(np.maximum(size**2 - (coefficients**2).sum(0), 0))
    doubt = np.linalg.norm(moments[1] - moments[0], axis=0)
    # What these fine rules cannot resolve, two coarse polar ones might both miss, and so agree.
    if len(unresolved := distinct[doubt > 10 * ACCURACY * size]):
        raise _refusal(role, unresolved[0])
    return _Series(coefficients, size, tail, doubt, index.reshape(np.shape(std)))


@cache
def _hermite_rule(panel: float, reach: float) -> tuple[Array, Array]:
    """Nodes, and Gaussian weights times each orthonormal Hermite polynomial. Panels shrink toward 0."""
    edges = panel * np.concatenate([[0], 2.0 ** np.arange(-12, 0), np.arange(1, reach / panel + 1)])
    points, weights = np.polynomial.legendre.leggauss(12)
    half = np.diff(edges)[:, None] / 2
    nodes, weights = (edges[:-1, None] + half * (points + 1)).ravel(), (half * weights).ravel()
    nodes, weights = np.concatenate([-nodes, nodes]), np.concatenate([weights, weights])
    rows = [np.zeros_like(nodes), weights * np.exp(-(nodes**2) / 2) / math.sqrt(2 * math.pi)]
    for k in range(1, _SERIES_TERMS):
        rows.append((nodes * rows[-1] - math.sqrt(k - 1) * rows[-2]) / math.sqrt(k))
    return nodes, np.stack(rows[1:])


def _refined(function: Function, entries: Array, role: str) -> Array:
    """Add nodes until two rules in a row agree."""
    std1, std2, cosine, allowed = entries
    result = np.full(len(cosine), np.inf)
    unsettled = np.arange(len(cosine))
    for nodes in _POLAR_NODES:
        previous = result[unsettled]
        for span in spans(len(unsettled), max(1, _VALUES_PER_CALL // nodes**2)):
            at = unsettled[span]
            result[at] = _polar(function, std1[at], std2[at], cosine[at], nodes)
        unsettled = unsettled[~(np.abs(result[unsettled] - previous) <= allowed[unsettled])]
        if not len(unsettled):
            return result
    raise _refusal(role, max(std1[unsettled[0]], std2[unsettled[0]]))


def _refusal(role: str, std: float) -> AccuracyError:
    return AccuracyError(
        f"Elementwise cannot integrate its {role} to {ACCURACY:g} at variance {std**2:.3g}: it has a kink away from 0, "
        "or changes or grows too fast. Use a built-in or smoother activation, or scale the inputs or w_std down."
    )


def _polar(function: Function, std1: Array, std2: Array, cosine: Array, nodes: int) -> Array:
    # Double-exponential rules crowd their nodes at the sectors' edges and the origin, where f changes fastest.
    s, step = np.linspace(-2.8, 2.8, nodes, retstep=True)
    share = 1 / (1 + np.exp(-math.pi * np.sinh(s)))
    share_weights = step * math.pi * np.cosh(s) * share * share[::-1]
    s, step = np.linspace(-2.4, 2.3 + nodes / 500, nodes, retstep=True)
    radius = np.exp(s - np.exp(-s))
    radius_weights = step * (1 + np.exp(-s)) * radius**2 * np.exp(-(radius**2) / 2)

    total = np.zeros(len(cosine))
    for sign in (1, -1):  # the sectors where u and v have the same sign, and those where they do not
        angle = np.arccos(-sign * cosine)
        ray = np.sin(angle[:, None] * share)[:, :, None] * radius
        u, v = std1[:, None, None] * ray, sign * std2[:, None, None] * ray[:, ::-1]
        total += angle * ((function(u) * function(v) + function(-u) * function(-v)) @ radius_weights @ share_weights)
    return total / (2 * math.pi)
