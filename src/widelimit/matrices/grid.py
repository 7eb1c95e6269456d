"""Rectangles of a matrix, and the grid of tiles that covers it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

LARGEST_SIDE = 2048
_MOST_TILES_PER_SIDE = 1000  # beyond that, the bookkeeping of tiny tiles would take longer than their entries


def smallest_side(shape: tuple[int, int]) -> int:
    return max(8, max(shape) // _MOST_TILES_PER_SIDE)


class Region(NamedTuple):
    top: int
    bottom: int
    left: int
    right: int
    triangular: bool  # on the diagonal of a symmetric matrix, where one triangle is enough

    @property
    def rows(self) -> slice:
        return slice(self.top, self.bottom)

    @property
    def columns(self) -> slice:
        return slice(self.left, self.right)

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    @property
    def bytes(self) -> int:
        return 8 * self.shape[0] * self.shape[1]

    @property
    def entries(self) -> int:
        """The number that must be computed."""
        height, width = self.shape
        return height * (height + 1) // 2 if self.triangular else height * width

    def contains(self, other: "Region") -> bool:
        return (
            self.top <= other.top < other.bottom <= self.bottom and self.left <= other.left < other.right <= self.right
        )

    def within(self, outer: "Region") -> tuple[slice, slice]:
        """Its rows and columns among the entries of a region that contains it."""
        rows = slice(self.top - outer.top, self.bottom - outer.top)
        return rows, slice(self.left - outer.left, self.right - outer.left)

    def halves(self) -> list["Region"]:
        """Always cut in the same place, so that the parts that different runs save fit together."""
        row, column = (self.top + self.bottom) // 2, (self.left + self.right) // 2
        if self.triangular:
            below = self._replace(top=row, right=column, triangular=False)
            return [self._replace(bottom=row, right=column), below, self._replace(top=row, left=column)]
        if self.shape[0] >= self.shape[1]:
            return [self._replace(bottom=row), self._replace(top=row)]
        return [self._replace(right=column), self._replace(left=column)]


@dataclass(frozen=True)
class Grid:
    """Tiles between these edges. Of a symmetric matrix, only those on and below the diagonal."""

    row_edges: tuple[int, ...]
    column_edges: tuple[int, ...]
    symmetric: bool

    @classmethod
    def even(cls, shape: tuple[int, int], symmetric: bool, side: int, *, fine: bool) -> Self:
        """Tiles of at most side × side. If `fine`, none is more than a tenth of the work, where the shape allows."""
        counts = [-(-size // side) for size in shape]
        if fine and symmetric:
            counts = [max(counts[0], min(shape[0], 5 if shape[0] >= 50 else 10))] * 2
        while fine and (-(-shape[0] // counts[0]) * -(-shape[1] // counts[1])) > max(1, shape[0] * shape[1] // 10):
            counts[shape[0] * counts[1] < shape[1] * counts[0]] += 1
        rows, columns = (tuple(size * at // n for at in range(n + 1)) for size, n in zip(shape, counts, strict=True))
        return cls(rows, columns, symmetric)

    def __iter__(self) -> Iterator[Region]:
        for top, bottom in itertools.pairwise(self.row_edges):
            for left, right in itertools.pairwise(self.column_edges):
                if not self.symmetric or left <= top:
                    yield Region(top, bottom, left, right, self.symmetric and left == top)

    @property
    def entries(self) -> int:
        return Region(0, self.row_edges[-1], 0, self.column_edges[-1], self.symmetric).entries

    @property
    def bytes(self) -> int:
        whole = 8 * self.row_edges[-1] * self.column_edges[-1]
        diagonal = sum(8 * (bottom - top) ** 2 for top, bottom in itertools.pairwise(self.row_edges))
        return (whole + diagonal) // 2 if self.symmetric else whole

    @property
    def largest_tile_bytes(self) -> int:
        height, width = (max(b - a for a, b in itertools.pairwise(e)) for e in (self.row_edges, self.column_edges))
        return 8 * height * width
