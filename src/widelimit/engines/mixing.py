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
    shape = (-1, *[1] * (tensor.ndim - axis - 1))
    taps = zip(np.transpose(linear.sources), np.transpose(linear.weights), strict=True)
    return reduce(add, (tensor[*[slice(None)] * axis, at] * xp.like(by.reshape(shape), tensor) for at, by in taps))


def window_mean(xp: ArrayMaths, tensor: Term, windows: dict[int, Window]) -> Term:
    """The mean over the taps of equally large windows, by axis. Each tap is applied to all of the axes at once."""
    for axis, window in windows.items():
        if any(padding := (window.before, max(window.after, 0))):
            tensor = xp.pad(tensor, [axis], *padding, window.circular)

    def shifted(tap: int) -> Term:
        index = [slice(None)] * tensor.ndim
        for axis, window in windows.items():
            start = tap * window.dilation
            index[axis] = slice(start, start + (window.outputs - 1) * window.stride + 1, window.stride)
        return tensor[*index]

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
