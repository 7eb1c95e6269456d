"""Linear maps over the positions of a batch, channels last. Twins and features share them."""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from widelimit.engines.mixing import along
from widelimit.networks.layers import Layer
from widelimit.networks.lowering import Signal, after
from widelimit.networks.plan import Average, Resample, Scale, Window, axis_maps
from widelimit.networks.torch_maths import TORCH


@lru_cache(1024)
def lowered(layer: Layer, shape: tuple[int, ...]) -> Signal:
    return after(layer, tuple(shape))


def moved(x: Tensor, signal: Signal) -> Tensor:
    """Through those of a layer's steps that have no weights. An axis that it drops is still there."""
    axes = x.ndim - 2
    for step in signal.steps:
        if isinstance(step, Average | Resample):
            for axis, linear in enumerate(axis_maps(step)[-axes:], 1):
                x = along(TORCH, x, axis, linear)
        elif isinstance(step, Scale):
            x = x * math.sqrt(step.factor)
    return x


def convolve(x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int = 1) -> Tensor:
    zeros = []
    for axis, window in enumerate(windows, 1):
        built_in = window.before == max(window.after, 0) and not window.circular
        x = x if built_in else _padded(x, axis, window)
        zeros.append(window.before * built_in)
    convolution = (functional.conv1d, functional.conv2d, functional.conv3d)[len(windows) - 1]
    strides, gaps = [window.stride for window in windows], [window.dilation for window in windows]
    dilation = gaps if max(gaps) > 1 else 1  # as in the calls that stores know
    return convolution(x.movedim(-1, 1), weight, None, strides, zeros, dilation, groups).movedim(1, -1)


def patches(x: Tensor, windows: Sequence[Window]) -> Tensor:
    """As (n, *positions, channels, taps)."""
    for axis, window in enumerate(windows, 1):
        x = _padded(x, axis, window)
    taps = (
        [slice(at, at + (one.outputs - 1) * one.stride + 1, one.stride) for at in range(0, one.span, one.dilation)]
        for one in windows
    )
    return torch.stack([x[:, *tap] for tap in itertools.product(*taps)], -1)


def _padded(x: Tensor, axis: int, window: Window) -> Tensor:
    x = TORCH.pad(x, [axis], window.before, max(window.after, 0), window.circular)
    return x.narrow(axis, 0, window.before + window.inputs + window.after) if window.after < 0 < window.before else x
