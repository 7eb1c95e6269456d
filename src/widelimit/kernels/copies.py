"""Shifted and cropped copies of images, and the kernel that averages over them. Saved models depend on which."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit._util.progress import Progress, forwarding, tracked
from widelimit._util.ragged import Ragged
from widelimit.kernels.algebra import CompoundKernel
from widelimit.kernels.base import BaseKernel, digest
from widelimit.kernels.feature_form import FeatureForm, FeatureMap

_SIDEWAYS, _DIAGONAL = ((0, 1), (0, -1), (1, 0), (-1, 0)), ((1, 1), (1, -1), (-1, 1), (-1, -1))
_REACHES = (4, 8, 2, 6, 1, 5, 3, 7)  # in 64ths of a side
MOST_COPIES = 12 * len(_REACHES)
_SAMPLES_PER_DIAGONAL = 8


class Window(NamedTuple):
    """What a copy shows of an image. Its centre's offsets and its side are shares of the image's sides."""

    down: float = 0
    across: float = 0
    side: float = 1
    mirrored: bool = False

    def __call__(self, images: Array) -> Array:
        if isinstance(images, Ragged):
            return images.mapped(lambda image: self(image[None])[0])
        for axis, offset in ((1, self.down), (2, self.across)):
            images = _resampled(images, axis, offset, self.side) if offset else images
        return images[:, :, ::-1] if self.mirrored else images


def _resampled(images: Array, axis: int, offset: float, side: float) -> Array:
    size = images.shape[axis]
    if side == 1:  # by whole pixels, which blurs nothing, and reflected at the edge
        step = max(1, math.floor(abs(offset) * size + 0.5))
        places = np.pad(np.arange(size), step, "reflect")
        return images.take(places[-size:] if offset > 0 else places[:size], axis)
    exact = (size * (0.5 + offset) + (np.arange(size) + 0.5 - size / 2) * side - 0.5).clip(0, size - 1)
    before = images.take(low := exact.astype(int), axis).astype(np.result_type(images, np.float32), copy=False)
    after = images.take(np.minimum(low + 1, size - 1), axis) - before
    after *= (exact - low).reshape(-1, *[1] * (images.ndim - 1 - axis))
    return before + after


def windows(copies: int) -> tuple[Window, ...]:
    """The image itself, and then its copies: eight shifts and the four corners, at one reach after the other."""

    def in_order() -> Iterator[Window]:
        for reach in (part / 64 for part in _REACHES):
            yield from (Window(down * reach, across * reach) for down, across in _SIDEWAYS + _DIAGONAL)
            yield from (Window(down * reach, across * reach, 1 - 2 * reach) for down, across in _DIAGONAL)

    return Window(), *itertools.islice(in_order(), copies)


@dataclass(frozen=True)
class Averaged(CompoundKernel):
    """The mean of k over all pairs of two images' copies. If k has features, they are averaged, below any layers.

    A sample stays one row of the system, so whatever leaves it out leaves its copies out too.
    """

    kernel: BaseKernel
    windows: tuple[Window, ...]
    _depth = 0  # the limit is for the user's own kernel

    @property
    def precision(self) -> float:
        return self.kernel.precision

    def _fingerprint_from(self, parts: list[str]) -> str:
        return digest(f"{parts[0]} over {self.windows}")

    def _pairs_per_entry(self, example: Array) -> int:
        return len(self.windows) ** 2 * self.kernel._pairs_per_entry(example)

    def _ignores_mirroring(self, input_shape: tuple[int, ...]) -> bool:
        return False

    @property
    def _feature_form(self) -> FeatureForm | None:
        form = self.kernel._feature_form
        return form and form._replace(map=AveragedMap(form.map, self.windows), odd_from=None)

    def _compute_matrix(self, x1: Array, x2: Array | None, progress: Progress, memory: int) -> Array:
        if form := self._feature_form:
            return form.matrix(self, x1, x2, progress, memory)
        others, count = x1 if x2 is None else x2, len(self.windows)
        total = np.zeros((len(x1), len(others)))
        room = max(memory - total.nbytes - 8 * (x1.size + others.size), memory // 2)
        with tracked(progress, count**2 * total.size) as advance:
            for at, first in enumerate(self.windows):
                rows = first(x1)
                for second in self.windows[at if x2 is None else 0 :]:
                    square = x2 is None and second is first
                    twice = x2 is None and not square
                    report = forwarding(advance, total.size * (1 + twice))
                    part = self.kernel._matrix(rows, None if square else second(others), report, room)
                    total += part + part.T if twice else part
        total /= count**2
        return total

    def _compute_diagonal(self, x: Array, progress: Progress, memory: int) -> Array:
        blocks = (self._compute_matrix(x[at], None, None, memory) for at in spans(len(x), _SAMPLES_PER_DIAGONAL))
        return np.concatenate([block.diagonal() for block in blocks])


@dataclass(frozen=True)
class AveragedMap(FeatureMap):
    whole: FeatureMap
    windows: tuple[Window, ...]

    @property
    def fingerprint(self) -> str:
        return digest(f"{self.whole.fingerprint} over {self.windows}")

    def _fingerprint_on(self, example: Array) -> str:
        return digest(f"{self.whole._fingerprint_on(example)} over {self.windows}")

    @property
    def _series(self) -> str | None:
        return self.whole._series and digest(f"{self.whole._series} over {self.windows}")

    def _column_blocks(self, input_shape: tuple[int, ...]) -> list[slice]:
        return self.whole._column_blocks(input_shape)

    def _columns(self, x: Array, block: slice, memory: int) -> Array:
        total = np.zeros((len(x), block.stop - block.start), np.float32)
        for window in self.windows:
            total += self.whole._columns(window(x), block, memory)
        total /= len(self.windows)
        return total
