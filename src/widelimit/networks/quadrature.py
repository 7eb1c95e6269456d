"""E f(u) g(v) for functions with no closed form, with an error check on every entry.

Most entries come from Mehler's series Σ aₖ(var₁) aₖ(var₂) ρᵏ, whose Hermite coefficients are integrated once per
variance and whose tail has a known bound. Where that bound is too large (nearly parallel inputs of a kinked or
saturated f), the entry is integrated in polar coordinates, cut along the lines u = 0 and v = 0.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit._util.errors import AccuracyError
from widelimit.networks.maths import NUMPY

ACCURACY = 1e-7  # as a share of √(E f(u)² E f(v)²)

_SERIES_TERMS = 96
_TERMS_RESOLVED = 150  # by the panels of `_RULES`
_POLAR_NODES = (30, 44, 66, 100, 150, 230, 350)
_VALUES_PER_CALL = 1 << 17
_RULES = ((0.7, 10), (0.53, 13))  # different panels, so that a jump near an edge of one rule cannot escape the other
_BESIDE_ZERO = np.array([-1e-100, 1e-100])


class Integrand(NamedTuple):
    function: Callable[[Array], Array]
    owner: str
    role: str

    def __call__(self, z: Array) -> Array:
        title = f"{self.owner}'s {self.role}"
        try:
            values = np.broadcast_to(np.asarray(self.function(z.copy()), dtype=np.float64), z.shape)
        except (TypeError, ValueError) as error:
            raise AccuracyError(f"{title} must map an array to one of the same shape: {error}") from error
        if not np.isfinite(values).all():
            raise AccuracyError(
                f"{title} is not finite at {z[~np.isfinite(values)][0]:.4g}. Define it for all real numbers, in a form "
                "that does not overflow."
            )
        return values


class _Series(NamedTuple):
    coefficients: Array  # (terms, variances)
    size: Array  # √E f²
    tail: Array  # the norm of the terms left out
    doubt: Array  # how far two quadrature rules disagree
    place: Array  # of each input variance


def gaussian_expectation(f: Integrand, g: Integrand, cov: Array, var1: Array, var2: Array) -> Array:
    std1, std2 = np.sqrt(var1), np.sqrt(var2)
    cosine = NUMPY.cosine(cov, NUMPY.reciprocal(std1), NUMPY.reciprocal(std2))
    a, b = _series(f, std1), _series(g, std2)
    result = np.zeros(cosine.shape)
    for term1, term2 in zip(a.coefficients[::-1], b.coefficients[::-1], strict=True):
        result *= cosine
        result += term1[a.place] * term2[b.place]

    size1, size2 = a.size[a.place], b.size[b.place]
    allowed = ACCURACY / 4 * size1 * size2
    error = a.tail[a.place] * b.tail[b.place] * np.abs(cosine) ** _SERIES_TERMS
    if f is g and np.any(itself := (cosine == 1) & (std1 == std2)):  # the whole series adds up to the norm
        result, error = np.where(itself, size1 * size2, result), np.where(itself, 0, error)
    hard = error + a.doubt[a.place] * size2 + b.doubt[b.place] * size1 > allowed
    entries = np.stack([np.broadcast_to(term, hard.shape)[hard] for term in (std1, std2, cosine, allowed)])
    # Small batches, so that a function that cannot be integrated is refused quickly.
    batches = [_refined(f, g, entries[:, span]) for span in spans(entries.shape[1], 64)]
    result[hard] = np.concatenate([np.empty(0), *batches])
    return result


def gaussian_gradient(f: Integrand, slope: Integrand, cov: Array, var1: Array, var2: Array) -> list[Array]:
    """Of E f(u) f(v), in the covariance (Price 1958) and in the two variances."""
    if abs(np.diff(f(_BESIDE_ZERO)).item()) > ACCURACY * np.abs(f(np.linspace(-1, 1, 8))).max():
        raise AccuracyError(
            f"{f.owner}'s {f.role} jumps at 0, so this kernel's gradient cannot be integrated. Define its expectations."
        )
    in_cov = gaussian_expectation(slope, slope, cov, var1, var2)
    stretch = slope._replace(function=lambda z: z * slope(z))
    stretched = gaussian_expectation(stretch, f, cov, var1, var2), gaussian_expectation(f, stretch, cov, var1, var2)
    sides = zip(stretched, (var1, var2), strict=True)
    return [in_cov, *((one - cov * in_cov) * NUMPY.reciprocal(2 * var) for one, var in sides)]


def _hermite_moments(function: Integrand, std: Array, terms: int, rule: int) -> tuple[Array, Array]:
    """The Hermite coefficients of z ↦ f(std · z), as (terms, stds), and its norm."""
    nodes, weighted_hermite = _hermite_rule(*_RULES[rule], terms)
    coefficients, size = np.empty((terms, len(std))), np.empty(len(std))
    for span in spans(len(std), _VALUES_PER_CALL // len(nodes)):
        values = function(nodes[:, None] * std[span])
        coefficients[:, span], size[span] = weighted_hermite @ values, np.sqrt(weighted_hermite[0] @ values**2)
    return coefficients, size


def long_hermite_moments(functions: list[Integrand], std: Array, terms: int, rule: int) -> tuple[Array, Array]:
    """The same for each function, with so many terms that they need finer panels, and no table of them is kept."""
    panel, reach = _RULES[rule]
    nodes, rows = _hermite_rows(panel * min(1, math.sqrt(_TERMS_RESOLVED / terms)), reach)
    values = np.array([function(nodes[:, None] * std) for function in functions])
    weights = next(rows)
    rows, sizes = itertools.chain([weights], rows), np.sqrt(weights @ values**2)
    blocks = (np.array(list(itertools.islice(rows, span.stop - span.start))) for span in spans(terms, 64))
    return np.concatenate([block @ values for block in blocks], axis=1), sizes


def _series(function: Integrand, std: Array) -> _Series:
    distinct, index = np.unique(std, return_inverse=True)
    moments = [np.vstack(_hermite_moments(function, distinct, _SERIES_TERMS, rule)) for rule in (0, 1)]
    coefficients, size = moments[1][:-1], moments[1][-1]
    tail = np.sqrt(np.maximum(size**2 - (coefficients**2).sum(0), 0))
    doubt = np.linalg.norm(moments[1] - moments[0], axis=0)
    # What these fine rules cannot resolve, two coarse polar ones might both miss, and so agree.
    if len(unresolved := distinct[doubt > 10 * ACCURACY * size]):
        raise _refusal(function, unresolved[0])
    return _Series(coefficients, size, tail, doubt, index.reshape(np.shape(std)))


@cache
def _hermite_rule(panel: float, reach: float, terms: int) -> tuple[Array, Array]:
    nodes, rows = _hermite_rows(panel, reach)
    return nodes, np.stack(list(itertools.islice(rows, terms)))


def _hermite_rows(panel: float, reach: float) -> tuple[Array, Iterator[Array]]:
    """Nodes, and Gaussian weights times each orthonormal Hermite polynomial. Panels shrink toward 0."""
    edges = panel * np.concatenate([[0], 2.0 ** np.arange(-12, 0), np.arange(1, reach / panel + 1)])
    points, weights = np.polynomial.legendre.leggauss(12)
    half = np.diff(edges)[:, None] / 2
    nodes, weights = (edges[:-1, None] + half * (points + 1)).ravel(), (half * weights).ravel()
    nodes, weights = np.concatenate([-nodes, nodes]), np.concatenate([weights, weights])

    def rows() -> Iterator[Array]:
        before, row = np.zeros_like(nodes), weights * np.exp(-(nodes**2) / 2) / math.sqrt(2 * math.pi)
        for k in itertools.count(1):
            yield row
            before, row = row, (nodes * row - math.sqrt(k - 1) * before) / math.sqrt(k)

    return nodes, rows()


def _refined(f: Integrand, g: Integrand, entries: Array) -> Array:
    """Add nodes until two rules in a row agree."""
    std1, std2, cosine, allowed = entries
    result = np.full(len(cosine), np.inf)
    unsettled = np.arange(len(cosine))
    for nodes in _POLAR_NODES:
        previous = result[unsettled]
        for span in spans(len(unsettled), max(1, _VALUES_PER_CALL // nodes**2)):
            at = unsettled[span]
            result[at] = _polar(f, g, std1[at], std2[at], cosine[at], nodes)
        unsettled = unsettled[~(np.abs(result[unsettled] - previous) <= allowed[unsettled])]
        if not len(unsettled):
            return result
    raise _refusal(f, max(std1[unsettled[0]], std2[unsettled[0]]))


def _refusal(function: Integrand, std: float) -> AccuracyError:
    return AccuracyError(
        f"{function.owner} cannot integrate its {function.role} to {ACCURACY:g} at variance {std**2:.3g}: it has a "
        "kink away from 0, or changes or grows too fast. Use another activation, or scale the inputs or w_std down."
    )


def _polar(f: Integrand, g: Integrand, std1: Array, std2: Array, cosine: Array, nodes: int) -> Array:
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
        total += angle * ((f(u) * g(v) + f(-u) * g(-v)) @ radius_weights @ share_weights)
    return total / (2 * math.pi)
