"""A module's inputs, as the samples of a kernel or an estimator."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from widelimit._util.ragged import Ragged
from widelimit._util.rows import ModuleRows
from widelimit.empirical.batches import Batch, ModuleInputs


def _size(part: Any) -> int:
    return part.size if isinstance(part, Ragged) else math.prod(part.shape)


def _content(sample: Any) -> bytes:
    if isinstance(sample, Ragged):
        return next(sample.contents())
    array = sample if isinstance(sample, np.ndarray) else sample.cpu().double().numpy()
    return bytes(np.add(array, 0.0, dtype="float64").tobytes())


@dataclass(frozen=True, eq=False)
class Bundle(ModuleRows):
    batch: Batch

    @property
    def plain(self) -> ModuleInputs:
        return self.batch.part(slice(None))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.batch), sum(_size(array[:1]) for array in self.batch.arrays)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.batch.arrays)

    def contents(self) -> Iterator[bytes]:
        for row in range(len(self)):
            yield b"".join(_content(array[row : row + 1]) for array in self.batch.arrays)

    def _picked(self, rows: Any) -> Self:
        return type(self)(replace(self.batch, arrays=[array[rows] for array in self.batch.arrays]))
