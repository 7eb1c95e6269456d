"""The body of a compiled plan as a function of two sets of images and its settings, and that function's slopes."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit.engines.compiled.images import ImageEvaluator, Images, Slopes


class Ends(NamedTuple):
    """Σ and Θ at the end of the body, or the slopes of a loss in them."""

    pairs: Array  # (2, n1, n2), and 0 for the pairs that were not asked for
    first: Array  # (2, n1), of each image with itself, if that was asked for
    second: Array


class BodyPass:
    """Between its two directions it keeps a bit for each pair, and the fields of only the last tile."""

    def __init__(self, engine: ImageEvaluator, x1: Array, x2: Array, wanted: Array, side: int, wide: bool) -> None:
        """If `wide`, every pair runs in float64."""
        self._engine, self._sets, self._wanted, self._side = engine, (x1, x2), wanted, side
        self._in_float32 = np.zeros_like(wanted)

        @lru_cache(maxsize=2)
        def prepared(which: int, start: int) -> Images:
            images = engine.prepare((x1, x2)[which][start : start + side])
            return images._replace(safe=images.safe & (not wide))

        self._prepared = prepared

    @staticmethod
    def working_bytes(engine: ImageEvaluator, side: int) -> int:
        return engine.working_bytes(side) + engine.backward_bytes(side) + side * (40 * engine.body.size + 64 * side)

    def _tiles(self) -> Iterator[tuple[slice, Images, slice, Images]]:
        x1, x2 = self._sets
        for rows in spans(len(x1), self._side):
            for columns in spans(rows.stop if x1 is x2 else len(x2), self._side):
                yield rows, self._prepared(0, rows.start), columns, self._prepared(int(x1 is not x2), columns.start)

    def forward(self, *, with_own: bool) -> Ends | None:
        """None if an image needs more than the compiled code can give. Of one set, it pairs the lower triangle."""
        ends = Ends(np.zeros((2, *self._wanted.shape)), *(np.zeros((2, len(x))) for x in self._sets))
        for rows, first, columns, second in self._tiles():
            if any((one.fragile | one.unreached).any() for one in (first, second)):
                return None
            found, trusted = self._engine.pair_ends(first, second, self._wanted[rows, columns], lambda _: None)
            ends.pairs[:, rows, columns], self._in_float32[rows, columns] = found[:2], trusted
            if with_own:
                ends.first[:, rows], ends.second[:, columns] = first.own()[0], second.own()[0]
        return ends

    def backward(self, seeds: Ends, *, first: bool, second: bool, settings: bool) -> Slopes:
        """The slopes that are asked for."""
        engine, body = self._engine, self._engine.body
        scale = max(np.abs(part).max() for part in seeds) or 1.0  # so that they stay inside float32's range
        own_seeds = seeds.first / scale, seeds.second / scale
        sides = zip(self._sets, (first, second), strict=True)
        of_pixels = [np.zeros((len(x), body.pixels)) if asked else None for x, asked in sides]
        of_settings = np.zeros(len(body.settings)) if settings else None

        for rows, left, columns, right in self._tiles():
            of_left = np.zeros_like(left.fields[64]) if first or settings else None
            of_right = np.zeros_like(right.fields[64]) if second or settings else None
            trusted, part = self._in_float32[rows, columns], seeds.pairs[:, rows, columns] / scale
            for bits, chosen in ((32, trusted), (64, self._wanted[rows, columns] & ~trusted)):
                slopes = Slopes(of_left, of_right, of_settings)
                engine.run_back(left.fields[bits], right.fields[bits], np.where(chosen, part, 0), slopes)
            blocks = (left, rows, of_left), (right, columns, of_right)
            for (images, span, of_fields), own, total in zip(blocks, own_seeds, of_pixels, strict=True):
                if of_fields is not None:
                    engine.recorder.record_back(images.fields[64], own[:, span], of_fields, of_settings)
                    own[:, span] = 0  # they count once
                    if total is not None:
                        total[span] += of_fields[:, : body.pixels]
        return Slopes(*(None if total is None else scale * total for total in (*of_pixels, of_settings)))
