"""The inverse of ΦΦᵀ + λI from the small matrix ΦᵀΦ, where there are far fewer features than samples."""

from collections.abc import Callable, Iterator

import numpy as np

from widelimit._util.blas import row_products
from widelimit._util.checks import Array, spans
from widelimit.solvers.spectrum import Spectrum, eigh_bytes
from widelimit.solvers.system import System, noise_level

_ROWS_PER_STRIP = 1024


def primal_width(system: System) -> int | None:
    """The number of features, if the primal form is the cheaper one and fits in memory."""
    root = system.gram._root
    if root is None or 3 * root.width > system.size:  # an eigendecomposition costs thirty Cholesky factorizations
        return None
    return root.width if eigh_bytes(root.width) + 24 * root.width * _strip_rows(system) <= system.memory else None


def _strip_rows(system: System) -> int:
    assert system.gram._root
    return min(_ROWS_PER_STRIP, max(16, system.memory // (200 * system.gram._root.width)))


def primal_inverse(system: System) -> tuple[Callable[[Array], Array], bool]:
    """A function that applies the inverse, and whether that is a pseudo-inverse."""
    root = system.gram._root
    assert root

    def strips() -> Iterator[tuple[slice, Array]]:
        return ((rows, root.rows(rows)) for rows in spans(system.size, _strip_rows(system)))

    moments = np.zeros((root.width, root.width))
    for rows, strip in strips():
        moments += row_products(strip.T)
        system.report(0.7 * rows.stop / system.size)
    spectrum = Spectrum.of(moments, system.noise if system.may_be_singular else noise_level(moments.diagonal(), 0))
    inverse = spectrum.inverse_values(0)

    def filtered(factors: Array, y: Array) -> Array:
        weights = spectrum.apply(factors, sum((strip.T @ y[rows] for rows, strip in strips()), np.zeros(1)))
        return np.concatenate([strip @ weights for _, strip in strips()])

    def solve(y: Array) -> Array:
        inside = filtered(inverse * spectrum.inverse_values(system.ridge), y)
        if system.may_be_singular:
            return inside
        # Woodbury's identity would divide the rounding error of a good fit by the ridge. Projecting twice removes it.
        outside = y - filtered(inverse, y)
        return inside + (outside - filtered(inverse, outside)) / system.ridge

    return solve, system.may_be_singular
