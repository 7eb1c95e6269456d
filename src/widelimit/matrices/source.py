"""Where entries come from: a kernel and its two sets of samples."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.progress import Advance, Progress, forwarding, tracked
from widelimit.kernels.base import BaseKernel
from widelimit.kernels.users import as_kernel
from widelimit.matrices.base import Gram
from widelimit.matrices.feature_table import FeatureTable
from widelimit.matrices.grid import Region
from widelimit.matrices.samples import Samples


@dataclass
class Source:
    kernel: BaseKernel
    rows: Samples
    columns: Samples | None = None  # None if they are the rows
    working_bytes: int = 0  # for each call of the kernel

    def __post_init__(self) -> None:
        for side in self.sides if self.kernel._has_dropout else ():
            side.keep_equal_samples_equal()

    @staticmethod
    def of(kernel: BaseKernel, rows: Samples, columns: Samples | None) -> "Source":
        """It notices columns that equal the rows."""
        return Source(kernel, rows, None if columns is None or rows.same_as(columns) else columns)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "x1" in state:
            self._migrate(vars(self))

    def _migrate(self, old: dict[str, Any]) -> None:
        """From the pickle of a Gram of an earlier release, which keeps the entries that it has computed."""
        x1, x2, step = (old.pop(name) for name in ("x1", "x2", "step"))
        self.kernel, self.rows = as_kernel(self.kernel), Samples(x1, step)
        self.columns = None if x2 is None else Samples(x2, step)
        for recomputed in ("inputs", "form"):
            old.pop(recomputed, None)

    @property
    def symmetric(self) -> bool:
        return self.columns is None

    @property
    def sides(self) -> list[Samples]:
        """One or two. The columns' samples are the last."""
        return [self.rows] if self.columns is None else [self.rows, self.columns]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.sides[-1])

    @property
    def description(self) -> str:
        return f"A {self.shape[0]:,} × {self.shape[1]:,} kernel matrix"

    @property
    def input_bytes(self) -> int:
        return sum(side.preprocessed_bytes for side in self.sides)

    @property
    def features(self) -> FeatureTable | None:
        """Those of the columns' samples, if the entries come from features."""
        return None

    @property
    def unprepared(self) -> bool:
        """Whether `prepare` has long work to do."""
        return False

    def allow(self, working_bytes: int) -> None:
        self.working_bytes = working_bytes

    def prepare(self, progress: Progress = None) -> None:
        """Do the work that all tiles share."""
        for side in self.sides:
            side.preprocessed  # noqa: B018

    @contextmanager
    def tracked(self, progress: Progress, entries: int) -> Iterator[Advance]:
        """Features come first. They get a bar of their own, or the first half of a callback's total."""
        if progress is True and self.unprepared:
            self.prepare(progress)
        with tracked(progress, entries * (1 + self.unprepared)) as advance:
            if self.unprepared:
                self.prepare(forwarding(advance, entries))
            yield advance

    def tile(self, region: Region, advance: Advance | None = None) -> Array:
        report = forwarding(advance or (lambda units: None), region.entries)
        values = self._tile(region, report)
        report(1, 1)
        return values

    def _tile(self, region: Region, progress: Progress) -> Array:
        return self._entries(region.rows, None if region.triangular else region.columns, progress, self.working_bytes)

    def block(self, rows: Array, columns: Array, progress: Progress = None) -> Array:
        memory = self.working_bytes + 8 * len(rows) * len(columns)
        return self._entries(rows, None if self._same(rows, columns) else columns, progress, memory)

    def _same(self, rows: Array, columns: Array) -> bool:
        return self.symmetric and np.array_equal(rows, columns)

    def _entries(self, rows: slice | Array, columns: slice | Array | None, progress: Progress, memory: int) -> Array:
        self.prepare()
        others = None if columns is None else self.sides[-1].part(columns)
        return self.kernel._matrix(self.rows.part(rows), others, progress, memory)


class SourceGram(Gram):
    def __init__(self, source: Source, spare_bytes: int) -> None:
        self._source, self._spare_bytes, self._features = source, spare_bytes, source.features
        self.shape, self._symmetric = source.shape, source.symmetric

    @property
    def precision(self) -> float:
        return self._source.kernel.precision
