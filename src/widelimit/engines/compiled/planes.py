"""The displacement planes that each stage needs.

Index Σ[p, q] by p and the displacement d = q − p. A stride-1 convolution never mixes displacements, so each plane
of fixed d can pass through a whole stage on its own. Only the pool that ends the stage mixes planes. Everything
separates by axis: a plane is a displacement of rows and one of columns.
"""

import math
from functools import lru_cache

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.memory import budget, require
from widelimit.engines.compiled.stages import Stage, links
from widelimit.networks.geometry import Taps, Window
from widelimit.networks.plan import Collapse, axis_maps

_SMALL_TABLES = 10_000_000  # bytes


class Planes:
    """The planes that reach the result.

    For an image paired with `itself`, the displacements d and −d have the same sum, so the rows may be `halved`.
    """

    def __init__(self, stages: list[Stage], *, itself: bool = False) -> None:
        self.stages = stages
        self.halved = itself and stages[-1].end == Collapse(all_pairs=True) and not stages[-1].axes[0].cyclic
        # For each stage, along the rows and along the columns, nearest first.
        self.displacements = list(zip(self._needed(0, self.halved), self._needed(1, False), strict=True))
        self.elements = sum(map(_work, stages, self.displacements))  # times steps, for one pair

    def _needed(self, at: int, halved: bool) -> list[list[int]]:
        needed: list[list[int]] = []
        for stage in reversed(self.stages):
            length = stage.axes[at].outputs
            reached = np.zeros(2 * length - 1, bool)  # negative displacements count from the end
            reached[0] = True  # for the variances
            if isinstance(stage.end, Collapse):
                reached[: length if halved else None] |= stage.end.all_pairs
            elif not stage.masked:
                reached |= _reached(axis_maps(stage.end)[at], tuple(needed[0]))
            if stage.axes[at].cyclic:
                reached[1:length] = reached[length:] = reached[1:length] | reached[length:]
            signed = np.flatnonzero(np.roll(reached, length - 1)) - (length - 1)
            needed.insert(0, sorted(signed.tolist(), key=abs))
        return needed


@lru_cache(maxsize=64)
def _reached(pool: Window | Taps, wanted: tuple[int, ...]) -> Array:
    """Which displacements go into the `wanted` ones."""
    if (size := 32 * len(wanted) * max(pool.outputs * pool.size**2, pool.inputs)) > _SMALL_TABLES:
        require(size, budget(None), f"Pooling all pairs of {pool.inputs:,} positions", "Use shorter inputs.")
    (sources, weights), reached = links(pool), np.zeros(2 * pool.inputs - 1, bool)
    used = weights != 0
    for d in wanted:
        p, q = (slice(max(0, shift), pool.outputs + min(0, shift)) for shift in (-d, d))
        reached[(sources[q, None] - sources[p, :, None])[used[q, None] & used[p, :, None]]] = True
    return reached


def _work(stage: Stage, displacements: tuple[list[int], list[int]]) -> int:
    lengths = (sum(axis.inputs - abs(d) for d in each) for axis, each in zip(stage.axes, displacements, strict=True))
    return math.prod(lengths) * (1 + len(stage.steps))
