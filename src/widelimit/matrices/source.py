"""Where entries come from: a kernel, its raw inputs and their preprocessing."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from widelimit._util.checks import Array, samples
from widelimit._util.hashing import OwnStep
from widelimit._util.lazy import lazy_property
from widelimit._util.memory import Memory
from widelimit._util.progress import Advance, Progress, forwarding, tracked
from widelimit._util.rows import SparseRows, dense, plain
from widelimit.kernels.interface import entries_of
from widelimit.matrices.grid import Region


@dataclass
class Source:
    kernel: Any
    x1: Array
    x2: Array | None
    step: Any  # fitted preprocessing, or None
    working_bytes: int = 0  # for each call of the kernel

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.x1), len(self.x1 if self.x2 is None else self.x2)

    @property
    def description(self) -> str:
        return f"A {self.shape[0]:,} × {self.shape[1]:,} kernel matrix"

    @property
    def input_bytes(self) -> int:
        return 0 if self.step is None else sum(_result_bytes(self.step, x) for x in (self.x1, self.x2) if x is not None)

    @property
    def features(self) -> Any:
        """Those of the columns' samples, if the entries come from features."""
        return None

    @property
    def unprepared(self) -> bool:
        """Whether `prepare` has long work to do."""
        return False

    def allow(self, working_bytes: int) -> int:
        self.working_bytes = working_bytes
        return working_bytes

    def prepare(self, progress: Progress = None) -> None:
        """Do the work that all tiles share."""
        self.inputs  # noqa: B018

    @contextmanager
    def tracked(self, progress: Progress, entries: int) -> Iterator[Advance]:
        """Features come first. They get a bar of their own, or the first half of a callback's total."""
        if progress is True and self.unprepared:
            self.prepare(progress)
        with tracked(progress, entries * (1 + self.unprepared)) as advance:
            if self.unprepared:
                self.prepare(forwarding(advance, entries))
            yield advance

    @lazy_property
    def inputs(self) -> tuple[Array, Array]:
        first = preprocessed(self.step, self.x1)
        return first, first if self.x2 is None else preprocessed(self.step, self.x2)

    def tile(self, region: Region, advance: Advance | None = None) -> Array:
        return self._tile_of(self.kernel, region, advance)

    def _tile_of(self, kernel: Any, region: Region, advance: Advance | None) -> Array:
        first, second = self.inputs
        report = forwarding(advance or (lambda units: None), region.entries)
        others = None if region.triangular else second[region.columns]
        values = entries_of(kernel, first[region.rows], others, report, self.working_bytes)
        report(1, 1)
        return values

    def block(self, rows: Array, columns: Array) -> Array:
        first, second = self.inputs
        others = None if self.x2 is None and rows is columns else second[columns]
        return entries_of(self.kernel, first[rows], others, None, self.working_bytes + 8 * len(rows) * len(columns))


def preprocessed(step: Any, x: Array) -> Array:
    return x if step is None else samples("The preprocessing's result", step.transform(as_step_takes(step, x)))


def as_step_takes(step: Any, x: Array, memory: Memory = None) -> Any:
    return plain(x) if isinstance(x, SparseRows) and _keeps_sparse(step) else dense(x, type(step).__name__, memory)


def _keeps_sparse(step: Any) -> bool:
    from sklearn.utils import get_tags

    return not isinstance(step, OwnStep) and hasattr(step, "__sklearn_tags__") and get_tags(step).input_tags.sparse


def _result_bytes(step: Any, x: Array) -> int:
    if not (isinstance(x, SparseRows) and _keeps_sparse(step)):
        return 8 * x.size
    example = preprocessed(step, x[:1])
    return 2 * x.nbytes if isinstance(example, SparseRows) else 8 * len(x) * example.size
