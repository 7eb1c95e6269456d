"""Which images are safe in float32.

A saturating or oscillating activation at a large variance, a very deep network, or a pool whose terms cancel, all
magnify rounding error. At a kink, the generated code itself reports the pairs that are too close. The errors of
different positions mostly average out, but not in a tiny image or a flat region.
"""

import math

import numpy as np

from widelimit._util.checks import Array
from widelimit.engines.accuracy.sensitivity import Sensitivity
from widelimit.engines.compiled.body import SMALLEST_FLOAT32_GAP

_ROUNDING = float(np.finfo(np.float32).eps)
_LARGEST_NNGP_ERROR = 4e-6  # if all of the rounding had one sign
_LARGEST_NTK_ERROR = 3e-5
_AT_ONE_POSITION = 2  # times the above
_KINK_ROUNDING = 4e-8  # the most that was measured at one position, rounded up
_LARGEST_FIELD = 1e10  # float32 then holds a product of three with room to spare


def safe_in_float32(
    found: Sensitivity, precision: float, images: Array, fields: Array, variances: list[Array], settings: Array
) -> Array:
    """`variances` are each image's largest at the input, at the body's nonlinear steps, and at its end."""
    in_range = _in_range(fields).all(axis=1) & _in_range(np.sqrt(variances)).all(axis=0)
    in_range &= _in_range(np.sqrt(np.abs(settings))).all()
    coherent = _coherent_share(images)
    rounding = _ROUNDING * np.maximum(_AT_ONE_POSITION * coherent, 1)
    smooth = (found.cov * rounding <= _LARGEST_NNGP_ERROR) & (found.ntk * rounding <= _LARGEST_NTK_ERROR)
    at_kinks = found.kinks * coherent * _KINK_ROUNDING / math.sqrt(2 * SMALLEST_FLOAT32_GAP)
    return in_range & smooth & (at_kinks <= precision)


def _coherent_share(images: Array) -> Array:
    """How much of one position's error is left in the mean over positions. `images` are (n, positions, channels)."""
    repeated = np.count_nonzero((images[:, 1:] == images[:, :-1]).all(axis=2), axis=1) / images.shape[1]
    return np.minimum(repeated + images.shape[1] ** -0.5, 1)


def _in_range(values: Array) -> Array:
    return (values == 0) | ((np.abs(values) < _LARGEST_FIELD) & (np.abs(values) > 1 / _LARGEST_FIELD))
