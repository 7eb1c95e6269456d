"""The body of a plan as segments. Each is one kernel, and only what lies between two of them touches the card's memory.

As on the CPU, Σ[p, q] is split into planes of fixed displacement d = q − p. A thread takes one pair of images down a
strip of one plane, a few columns wide, with every layer's unfinished sums in registers. Its strip begins wider by the
reach of the convolutions, so it needs nothing from any other thread.
"""

import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from widelimit._util.checks import Array
from widelimit.engines.cpu.bands import LARGEST_FLOAT32_POOL
from widelimit.engines.cpu.fields import FieldLayout
from widelimit.engines.cpu.stages import Stage
from widelimit.networks.plan import Affine, Average, Collapse, Window, Windows

ABSENT = -(1 << 30)  # the offset of a line that nothing needs
LONGEST_REACH = 6  # of a segment's convolutions together; more would not fit in the registers

Size = tuple[int, int]


def windows_of(step: object) -> Windows | None:
    return step.windows if isinstance(step, Affine | Average) else None


def outputs(windows: Windows) -> Size:
    return windows[0].outputs, windows[1].outputs


@dataclass
class Lines:
    """One axis of a tensor in memory. The pair of positions (p, q) is at offsets[q − p + positions − 1] + p."""

    positions: int
    displacements: list[int]

    def __post_init__(self) -> None:
        needed = np.array(self.displacements)
        ends = np.cumsum(self.positions - np.abs(needed))
        self.size, self.offsets = int(ends[-1]), np.full(2 * self.positions - 1, ABSENT)
        self.offsets[needed + self.positions - 1] = ends - self.positions + np.maximum(needed, 0)


@dataclass
class Segment:
    size: Size  # of the planes that enter its operations
    # A pool or convolution that it applies as it reads, by loops. That serves those that cannot stream.
    gathers: Affine | Average | None = None
    operations: list[Any] = field(default_factory=list)
    end: Average | Collapse | None = None  # None stores the planes as they are
    displacements: list[list[int]] = field(default_factory=list)  # of its planes, along each axis
    reads: list[Lines] = field(default_factory=list)
    writes: list[Lines] = field(default_factory=list)

    @property
    def convolutions(self) -> list[Windows]:
        """Those that it streams."""
        steps = [operation.step for operation in self.operations[isinstance(self.gathers, Affine) :]]
        return [windows for step in steps if (windows := windows_of(step))]

    @property
    def last_size(self) -> Size:
        return outputs(self.convolutions[-1]) if self.convolutions else self.size

    @property
    def lag(self) -> int:
        """The rows by which its output trails its input."""
        return sum(down.size - 1 - down.before for down, _ in self.convolutions)

    def tasks(self, strip: int) -> Array:
        """Each strip's two displacements and first column. Neighbours read the same rows of both images."""
        width = self.last_size[1]
        starts = [(dx, x) for dx in self.displacements[1] for x in range(max(0, -dx), width - max(0, dx), strip)]
        rows = sorted(self.displacements[0], key=abs)
        return np.column_stack([np.repeat(rows, len(starts)), np.tile(starts, (len(rows), 1))]).astype(np.int64)


def split_segments(stages: list[Stage], layout: FieldLayout) -> list[Segment]:
    segments = [Segment((stages[0].axes[0].inputs, stages[0].axes[1].inputs))]

    def gather(step: Any) -> None:
        if len(segments) > 1 and not (segments[-1].operations or segments[-1].gathers):
            segments.pop()  # it would only copy
        segments.append(Segment(outputs(step.windows), step))

    for stage, operations in zip(stages, layout.operations, strict=True):
        for operation in operations:
            if windows := windows_of(operation.step):
                if any(window.circular for window in windows) or _reach([windows]) > LONGEST_REACH:
                    gather(operation.step)
                elif _reach([*segments[-1].convolutions, windows]) > LONGEST_REACH:
                    segments.append(Segment(segments[-1].last_size))
            segments[-1].operations.append(operation)
        if isinstance(stage.end, Collapse):
            segments[-1].end = stage.end
        elif _adds_in_place(stage.end.windows):
            segments[-1].end = stage.end
            segments.append(Segment(outputs(stage.end.windows)))
        else:
            gather(stage.end)
    for axis in (0, 1):
        _choose_planes(segments, axis)
    return segments


def _reach(convolutions: list[Windows]) -> int:
    return max(sum(windows[axis].size - 1 for windows in convolutions) for axis in (0, 1))


def _adds_in_place(pool: Windows) -> bool:
    return all(window.size == window.stride for window in pool) and pool[0].size * pool[1].size <= LARGEST_FLOAT32_POOL


def _choose_planes(segments: list[Segment], axis: int) -> None:
    """From the end backwards, only those that reach the result."""
    last = segments[-1].last_size[axis]
    needed = list(range(1 - last, last)) if segments[-1].end == Collapse(all_pairs=True) else [0]
    segments[-1].displacements.append(needed)
    for segment, earlier in itertools.pairwise(segments[::-1]):
        positions = segment.size[axis]
        if windows := windows_of(segment.gathers):
            positions, needed = (
                windows[axis].inputs,
                _feeding(needed, windows[axis], isinstance(segment.gathers, Average)),
            )
        segment.reads.append(lines := Lines(positions, needed))
        earlier.writes.append(lines)
        if isinstance(earlier.end, Average):
            needed = _feeding(needed, earlier.end.windows[axis], pool=True)
        earlier.displacements.append(needed)


def _feeding(needed: list[int], window: Window, pool: bool) -> list[int]:
    shifts = range(1 - window.size, window.size) if pool else (-window.inputs, 0, window.inputs)
    near = {window.stride * d + shift for d in needed for shift in (shifts if pool or window.circular else [0])}
    return sorted(d for d in near if abs(d) < window.inputs)
