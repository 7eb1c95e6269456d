"""Which images are safe in float32.

A saturating or oscillating activation at a large variance, a very deep network, or a pool whose terms cancel, all
magnify rounding error. At a kink, the generated code itself reports the pairs that are too close. The errors of
different positions mostly average out, but not in a tiny image or a flat region.
"""

import math

import numpy as np

from widelimit._util.checks import Array
from widelimit.engines.accuracy.sensitivity import Sensitivity
from widelimit.engines.compiled.body import SMALLEST_FLOAT32_GAP, Body
from widelimit.networks.plan import nonlinear_steps

_ROUNDING = float(np.finfo(np.float32).eps)
_LARGEST_NNGP_ERROR = 4e-6  # if all of the rounding had one sign
_LARGEST_NTK_ERROR = 3e-5
_AT_ONE_POSITION = 2  # times the above
_KINK_ROUNDING = 4e-8  # the most that was measured at one position, rounded up
_SMALLEST_HEAD_GAP = 4e-6  # its input is a mean, so its rounding error is far below that of one element
_LARGEST_FIELD = 1e10  # float32 then holds a product of three with room to spare


def safe_in_float32(body: Body, found: Sensitivity, precision: float, fields: Array, end: Array) -> tuple[Array, Array]:
    """Also the least gap that a kink in the head can take. `end` is each image's variance at the end of the body."""
    pixels, summaries, peaks = np.split(fields, [body.pixels, body.peaks.start], axis=1)
    sizes = np.column_stack([np.abs(pixels).max(axis=1), np.sqrt(peaks), np.sqrt(end)])
    in_range = _in_range(summaries) & _in_range(sizes) & _in_range(np.sqrt(np.abs(body.settings)))
    coherent = _coherent_share(body, pixels.reshape(len(pixels), -1, body.channels))
    rounding = _ROUNDING * np.maximum(_AT_ONE_POSITION * coherent, 1)
    smooth = (found.cov * rounding <= _LARGEST_NNGP_ERROR) & (found.ntk * rounding <= _LARGEST_NTK_ERROR)
    at_kinks = found.kinks * coherent * _KINK_ROUNDING / math.sqrt(2 * SMALLEST_FLOAT32_GAP)
    return in_range & smooth & (at_kinks <= precision), np.maximum(coherent * SMALLEST_FLOAT32_GAP, _SMALLEST_HEAD_GAP)


def _coherent_share(body: Body, images: Array) -> Array:
    """How much of one position's error is left in the mean over positions. `images` are (n, positions, channels)."""
    repeated = np.count_nonzero((images[:, 1:] == images[:, :-1]).all(axis=2), axis=1) / images.shape[1]
    stages = body.planes.stages
    last = max((at for at, stage in enumerate(stages) if nonlinear_steps(stage.steps)), default=0)
    terms = min(images.shape[1], math.prod(stage.terms for stage in stages[last:]))  # pools and strides leave fewer
    return np.minimum(repeated + terms**-0.5, 1)


def _in_range(values: Array) -> Array:
    return ((values == 0) | ((np.abs(values) < _LARGEST_FIELD) & (np.abs(values) > 1 / _LARGEST_FIELD))).all(axis=-1)
