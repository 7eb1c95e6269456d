"""The linear steps over positions, on whole arrays of any maths namespace."""

import math
from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import TypeAlias

import numpy as np

from widelimit._util.checks import Array
from widelimit.networks.geometry import Taps, Window
from widelimit.networks.maths import NUMPY, ArrayMaths, Term
from widelimit.networks.plan import Affine, Attend, Average, Gather, Resample, axis_maps

Fixed: TypeAlias = Affine | Average | Resample


def mixed(xp: ArrayMaths, steps: tuple[Fixed, Fixed], tensor: Term, starts: Sequence[int]) -> Term:
    """`steps` are each sample's. Their spatial axes begin at `starts`, or share one start if only p = q is held."""
    for at, maps in enumerate(zip(*map(axis_maps, steps), strict=True)):
        sides = {start + at: one for start, one in zip(starts, maps, strict=False)}
        if isinstance(steps[0], Affine):  # shared weights: p and q move together
            tensor = window_mean(xp, tensor, sides)  # type: ignore[arg-type]
        else:
            for axis, one in sides.items():
                tensor = along(xp, tensor, axis, one)
    return tensor


def along(xp: ArrayMaths, tensor: Term, axis: int, linear: Window | Taps) -> Term:
    if isinstance(linear, Window):
        return window_mean(xp, tensor, {axis: linear})
    taps = zip(np.transpose(linear.sources), np.transpose(linear.weights), strict=True)
    return reduce(add, (_picked(xp, tensor, axis, *tap) for tap in taps))


def _picked(xp: ArrayMaths, tensor: Term, axis: int, sources: Array, weights: Array) -> Term:
    weights = weights.reshape(-1, *[1] * (tensor.ndim - axis - 1))
    return tensor[*[slice(None)] * axis, sources] * xp.like(weights, tensor)


def window_mean(xp: ArrayMaths, tensor: Term, windows: dict[int, Window]) -> Term:
    """The mean over the taps of equally large windows, by axis. Each tap is applied to all of the axes at once."""
    # Padding that is longer than its input would take more memory than the tensor is allowed.
    gathered = {axis: window.taps for axis, window in windows.items() if window.padding > window.inputs}
    for axis, window in windows.items():
        if window.padding and axis not in gathered:
            tensor = xp.pad(tensor, [axis], window.before, max(window.after, 0), window.circular)

    def shifted(tap: int) -> Term:
        part = tensor
        for axis, window in windows.items():
            if taps := gathered.get(axis):
                inside = [1.0 * bool(row[tap]) for row in taps.weights]
                part = _picked(xp, part, axis, np.array([row[tap] for row in taps.sources]), np.array(inside))
            else:
                start, steps = tap * window.dilation, (window.outputs - 1) * window.stride
                part = part[*[slice(None)] * axis, start : start + steps + 1 : window.stride]
        return part

    return shifted(0) if window.size == 1 else reduce(add, map(shifted, range(window.size))) / window.size


def attention(xp: ArrayMaths, step: Attend, own: Term) -> Term:
    """Each position's weights for the others, from a sample's own Σ as (..., P, P)."""
    logits, count = own * step.sharpness, own.shape[-1]
    seen, rough = np.tri(count, dtype=bool) | (not step.causal), xp.rounded(logits)
    largest = np.where(seen, rough, -math.inf).max(axis=-1, keepdims=True)
    weights = xp.exp(logits - xp.like(np.where(seen, largest, rough), own)) * xp.like(1.0 * seen, own)
    return weights / (weights.mean(axis=(own.ndim - 1,)) * count)[..., None]


def neighbours(step: Gather, adjacency: Array) -> Array:
    """A node's degree is the sum of the sizes of its weights."""
    weights = adjacency + np.eye(adjacency.shape[-1]) * step.self_loops
    if step.normalize is None:
        return weights
    inverse = NUMPY.reciprocal(np.abs(weights).sum(axis=-1, keepdims=True))
    return weights * inverse if step.normalize == "mean" else weights * np.sqrt(inverse) * np.sqrt(inverse).mT
