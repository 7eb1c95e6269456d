"""How a layer moves positions along one spatial axis."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from widelimit._util.checks import Array

Padding: TypeAlias = str | int  # "same", "valid", "circular", or the zeros at each end


@dataclass(frozen=True)
class Window:
    """Output t is the mean of `size` inputs, `dilation` apart, from t · stride − before. Padded zeros count."""

    size: int
    stride: int
    before: int
    inputs: int
    outputs: int
    circular: bool = False
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def after(self) -> int:
        """The padding at the far end. It is negative where inputs are dropped."""
        return (self.outputs - 1) * self.stride + self.span - self.before - self.inputs

    @property
    def padding(self) -> int:
        """At both ends together."""
        return self.before + max(self.after, 0)

    @property
    def is_symmetric(self) -> bool:
        """Whether mirroring the input only mirrors the output."""
        return self.before == self.after

    @property
    def is_identity(self) -> bool:
        return self.size == self.stride == 1 and self.inputs == self.outputs and not self.before

    @property
    def taps(self) -> "Taps":
        places = self.stride * np.arange(self.outputs)[:, None] + self.dilation * np.arange(self.size) - self.before
        return Taps.of(self.inputs, places % self.inputs if self.circular else places, 1 / self.size)


@dataclass(frozen=True)
class Taps:
    """Any linear map. Output t is the sum over k of weights[t][k] times the input at sources[t][k]."""

    inputs: int
    sources: tuple[tuple[int, ...], ...]
    weights: tuple[tuple[float, ...], ...]

    @classmethod
    def of(cls, inputs: int, sources: Array, weights: Array | float = 1.0) -> "Taps":
        """A source beyond either end gives 0."""
        weights = np.where((sources >= 0) & (sources < inputs), weights, 0.0)
        rows = (tuple(map(tuple, part.tolist())) for part in (sources.clip(0, inputs - 1), weights))
        return cls(inputs, *rows)

    @property
    def size(self) -> int:
        return len(self.sources[0])

    @property
    def outputs(self) -> int:
        return len(self.sources)

    @property
    def is_symmetric(self) -> bool:
        weights = {(t, at): 0.0 for t, row in enumerate(self.sources) for at in row}
        for t, row in enumerate(zip(self.sources, self.weights, strict=True)):
            for at, weight in zip(*row, strict=True):
                weights[t, at] += weight
        mirror = (weights.get((self.outputs - 1 - t, self.inputs - 1 - at), 0) for t, at in weights)
        return np.allclose(list(weights.values()), list(mirror), rtol=0, atol=1e-14)

    @property
    def is_identity(self) -> bool:
        return self == picked(self.inputs, range(self.inputs))

    @property
    def gain(self) -> float:
        """The most by which it can multiply a standard deviation."""
        return max(sum(map(abs, row)) for row in self.weights)


def sliding(length: int, size: int, stride: int, padding: Padding, dilation: int = 1) -> Window:
    """Its `outputs` are below 1 if the window does not fit."""
    span = (size - 1) * dilation + 1
    if padding in ("same", "circular"):
        outputs = -(-length // stride)
        before = max((outputs - 1) * stride + span - length, 0) // 2
    else:
        before = padding if isinstance(padding, int) else 0
        outputs = (length + 2 * before - span) // stride + 1
    # What changes nothing is left out: the stride of a single position, and the gaps of a single tap.
    stride = 1 if length == outputs == 1 else stride
    return Window(
        size, stride, before, length, outputs, padding == "circular" and size > 1, dilation if size > 1 else 1
    )


def spread_length(length: int, span: int, stride: int, padding: Padding) -> int:
    """The outputs of a transposed convolution."""
    if isinstance(padding, int):
        return (length - 1) * stride + span - 2 * padding
    return length * stride + (max(span - stride, 0) if padding == "valid" else 0)


@lru_cache(maxsize=256)
def spread(length: int, span: int, stride: int, padding: Padding) -> Taps:
    """Zeros between and around the inputs. An unpadded convolution of these is a transposed one."""
    cropped = padding if isinstance(padding, int) else 0 if padding == "valid" else max(span - stride, 0) // 2
    places = np.arange(spread_length(length, span, stride, padding) + span - 1) - (span - 1 - cropped)
    places = places % (length * stride) if padding == "circular" else places
    return Taps.of(length, places[:, None] // stride, places[:, None] % stride == 0)


@lru_cache(maxsize=256)
def blurred(length: int, stride: int) -> Taps:
    offsets = np.arange(-stride, stride + 1)
    weights = np.exp(-((offsets / stride) ** 2))
    return Taps.of(length, np.arange(0, length, stride)[:, None] + offsets, weights / weights.sum())


@lru_cache(maxsize=256)
def resized(length: int, outputs: int, method: str) -> Taps:
    """Pixels are squares with their value at the centre. A linear filter widens as it shrinks the image."""
    doubled_centres = (2 * np.arange(outputs)[:, None] + 1) * length
    if method == "nearest" or outputs == length:
        return Taps.of(length, doubled_centres // (2 * outputs))
    centres, reach = doubled_centres / (2 * outputs) - 0.5, max(length / outputs, 1)
    sources = np.floor(centres - reach).astype(int) + 1 + np.arange(math.ceil(2 * reach))
    weights = np.maximum(1 - np.abs(sources - centres) / reach, 0) * ((sources >= 0) & (sources < length))
    return Taps.of(length, sources, weights / weights.sum(axis=1, keepdims=True))


@lru_cache(maxsize=256)
def picked(length: int, positions: range) -> Taps:
    return Taps.of(length, np.array(positions)[:, None])
