"""Which images are safe in float32.

A saturating or oscillating activation at a large variance, a very deep network, or a pool whose terms cancel, all
magnify rounding error. At a kink, the generated code itself reports the pairs that are too close. The errors of
different positions mostly average out, but not in a tiny image or a flat region.
"""

import itertools
import math
from types import UnionType
from typing import NamedTuple

import numpy as np

from widelimit._util.checks import Array
from widelimit.engines.accuracy.sensitivity import Sensitivity, float32_precision
from widelimit.engines.compiled.body import SMALLEST_FLOAT32_GAP, Body
from widelimit.engines.compiled.stages import Pool, Stage, area
from widelimit.engines.operations import Branch, Swap, floats_of
from widelimit.networks.maths import NUMPY
from widelimit.networks.plan import (
    Affine,
    Average,
    Collapse,
    Mask,
    Nonlinear,
    Normalize,
    Pointwise,
    Resample,
    axis_maps,
)

_ROUNDING = float(np.finfo(np.float32).eps)
_LARGEST_NNGP_ERROR = 4e-6  # if all of the rounding had one sign
_LARGEST_NTK_ERROR = 3e-5
_IN_A_FLAT_REGION, _AT_ONE_POSITION = 2, 4  # times the above
_MOST_STRICTNESS = 3
_KINK_ROUNDING = 4e-8  # the most that was measured at one position, rounded up
_SMALLEST_HEAD_GAP = 4e-6  # its input is a mean, so its rounding error is far below that of one element
_USUAL_MEAN_GAP = 5e-3  # where positions count evenly, the code reports a mean gap in place of the least
MOST_TOKENS = 2**24  # that float32 tells apart
_LARGEST_FIELD = 1e10  # float32 then holds a product of three with room to spare


class Conditioning(NamedTuple):
    safe: Array
    body_gaps: Array  # the least that a kink can take, in any pair of the image
    head_gaps: Array


def conditioning(body: Body, found: Sensitivity, precision: float, fields: Array, end: Array) -> Conditioning:
    """`end` is each image's variance at the end of the body."""
    pixels, summaries, peaks = np.split(fields, [body.pixels, body.peaks.start], axis=1)
    sizes = np.column_stack([np.abs(pixels).max(axis=1), np.sqrt(peaks), np.sqrt(end)])
    ranged = in_range(summaries) & in_range(sizes) & in_range(np.sqrt(np.abs(body.settings)))

    # How much of one position's error is left in the mean, at the first step and at the last.
    images, terms = pixels.reshape(len(pixels), -1, body.channels), _last_terms(body)
    repeated = np.count_nonzero((images[:, 1:] == images[:, :-1]).all(axis=2), axis=1) / images.shape[1]
    repeated += bool(body.vocabulary) or any(map(_repeats_values, body.planes.stages))
    first, last = (np.minimum(repeated + count**-0.5, 1) for count in (images.shape[1], min(images.shape[1], terms)))

    rounding = np.maximum(_IN_A_FLAT_REGION * last, _AT_ONE_POSITION / math.sqrt(terms))
    rounding = _ROUNDING * _held_to(precision, rounding, body.tangent)
    shares = np.maximum([first, last], _rounds_factors(body))  # that error is the same at every position
    usual, worst = widest_gaps(found, precision, shares)
    head_gaps = np.maximum(worst, np.maximum(last * SMALLEST_FLOAT32_GAP, _SMALLEST_HEAD_GAP))
    worth_trying = _USUAL_MEAN_GAP if body.even else SMALLEST_FLOAT32_GAP
    safe = _suits_float32(body) & ranged & smooth_enough(found, rounding) & (usual <= worth_trying)
    return Conditioning(safe, np.maximum(worst, SMALLEST_FLOAT32_GAP), head_gaps)


def _held_to(precision: float, rounding: Array, tangent: bool) -> Array:
    """`Elementwise` states a finer precision than float32's usual one. The NTK's has room where errors average out."""
    strictness = max(1, float32_precision(tangent) / precision)
    if strictness > _MOST_STRICTNESS:
        return np.full_like(rounding, math.inf)
    return np.maximum(strictness * rounding, 1 if tangent else strictness)


def smooth_enough(found: Sensitivity, rounding: Array | float) -> Array:
    errors = found.cov * rounding, found.ntk * rounding
    return (errors[0] <= _LARGEST_NNGP_ERROR) & (errors[1] <= _LARGEST_NTK_ERROR) & (found.jumps == 0)


def widest_gaps(found: Sensitivity, precision: float, share: Array | float = 1.0) -> Array:
    """At a kink, if this `share` of one position's error is left in the result."""
    return (found.kinks * share * _KINK_ROUNDING / precision) ** 2 / 2


def ends_in_positive_mean(body: Body) -> bool:
    """Whether its last step gives no negative terms to a global pool, in which nothing then cancels or underflows."""
    stage = body.planes.stages[-1]
    last = stage.steps[-1].operation if stage.steps and stage.end == Collapse(all_pairs=True) else None
    return isinstance(last, Pointwise) and last.activation._homogeneous and not _is_signed(last)


def _is_signed(step: Pointwise) -> bool:
    unit = step.summarize(NUMPY, np.ones(1))
    return not np.all(step.apply(NUMPY, -np.ones(1), None, unit, unit)[0] >= 0)


def _suits_float32(body: Body) -> bool:
    """A body that only pools is held to float64's precision."""
    stages = body.planes.stages
    only_pools = not any(_has(stage, Affine | Nonlinear) for stage in stages)
    return body.vocabulary <= MOST_TOKENS and not (only_pools or _normalizes_cancelled_sums(stages))


def _rounds_factors(body: Body) -> bool:
    """Whether Σ is multiplied by a number that float32 lacks, which the variances, in float64, do not share."""
    operations = (placed.operation for some in body.operations for placed in some)
    return any(operation is Branch.JOIN or floats_of(operation) for operation in operations)


def _last_terms(body: Body) -> int:
    """Of the mean that follows the body's last nonlinear step. Pools and strides leave few."""
    stages = body.planes.stages
    if any(operation is Branch.MULTIPLY for stage in stages for operation, _ in stage.steps):
        return 1  # products let a few positions outweigh the rest
    last = max((at for at, stage in enumerate(stages) if _has(stage, Nonlinear)), default=0)
    return min(math.prod(map(_distinct_terms, stages[last:])), body.pixels**2)


def _distinct_terms(stage: Stage) -> int:
    if isinstance(stage.end, Average):
        return math.prod(min(window.size, window.inputs) for window in stage.end.windows) ** 2
    return stage.terms


def _repeats_values(stage: Stage) -> bool:
    """Zeros and copies make any image as bad as a flat one."""
    return _has(stage, Mask) or (isinstance(stage.end, Resample) and any(m.outputs > m.inputs for m in stage.end.maps))


def _normalizes_cancelled_sums(stages: list[Stage]) -> bool:
    """A pool may cancel in only a part of an image, which the largest variances do not show."""
    signed, cancelled = True, False
    for stage, following in itertools.pairwise(stages):
        for operation, _ in stage.steps:
            if isinstance(operation, Pointwise):
                signed = _is_signed(operation)
            signed |= isinstance(operation, Branch | Swap) and operation is not Branch.FORK
        if isinstance(stage.end, Pool) and area(axis_maps(stage.end)) > 1:
            cancelled |= signed or following.waiting > 0
        if cancelled and _has(following, Normalize):
            return True
    return False


def _has(stage: Stage, kind: type | UnionType) -> bool:
    return any(isinstance(operation, kind) for operation, _ in stage.steps)


def in_range(values: Array) -> Array:
    return ((values == 0) | ((np.abs(values) < _LARGEST_FIELD) & (np.abs(values) > 1 / _LARGEST_FIELD))).all(axis=-1)
