"""Samples that are copies of each other, exactly or nearly."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np
import xxhash
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from widelimit._util.checks import Array
from widelimit.data.images.shaping import resized

NEIGHBOURS = 10  # the last of them shows how far apart samples usually are there, so more near copies go unseen
_CHANCE = 1e-3  # that an independent sample has a neighbour close enough to pass for its copy
_LARGEST_RATIO, _LARGEST_SHARE = 0.3, 0.1  # of that neighbour's distance, and of the distance between any two samples
_BLOCK, _ROUNDS = 2048, 4
_SKETCH_SIDE = 16


class Duplicates(NamedTuple):
    """Each has a value for every sample."""

    sets: Array  # a number that it shares with its copies, and with theirs
    partners: Array  # one of its copies, which is an exact one if it has any, or -1
    exact: Array  # whether the partner is

    @classmethod
    def among(cls, numbers: Array, points: Array | None) -> Self:
        """Equal samples have equal `numbers`. Near ones are sought among the rows of `points`, if there are any."""
        _, firsts, kinds, counts = np.unique(numbers, return_index=True, return_inverse=True, return_counts=True)
        everyone, partners = np.arange(len(numbers)), np.full(len(numbers), -1)
        pairs = np.empty((2, 0), int) if points is None else firsts[_near_pairs(points, firsts)]
        ends = np.stack([pairs, pairs[::-1]], axis=-1).reshape(2, -1)
        paired, closest = np.unique(ends[0], return_index=True)
        partners[paired] = ends[1, closest]
        later = everyone[firsts[kinds] != everyone]
        partners[later] = firsts[kinds[later]]
        repeated, second = np.unique(partners[later], return_index=True)
        partners[repeated] = later[second]
        links = np.hstack([pairs, [later, partners[later]]])
        graph = coo_array((np.ones(links.shape[1]), tuple(links)), (len(numbers),) * 2)
        return cls(connected_components(graph, directed=False)[1], partners, counts[kinds] > 1)

    @property
    def sizes(self) -> Array:
        """Of each sample's set."""
        return np.bincount(self.sets)[self.sets]

    def differ_in(self, y: Array) -> Array:
        """Whether the members of each sample's set have different targets."""
        firsts = np.unique(self.sets, return_index=True)[1]
        unlike = (y != y[firsts][self.sets]).reshape(len(y), -1).any(axis=1)
        return np.bincount(self.sets, unlike)[self.sets] > 0


def sketched(pictures: Iterable[Array]) -> tuple[Array, Array]:
    """A number that equal pictures share, and for each a row so coarse that resizing and compression hardly move it."""
    seen, numbers, sketches = dict[object, int](), [], []
    for picture in map(np.ascontiguousarray, pictures):
        numbers.append(seen.setdefault((picture.shape, xxhash.xxh3_128_digest(picture.data)), len(seen)))
        sketches.append(resized(np.atleast_3d(picture), (_SKETCH_SIDE, _SKETCH_SIDE)).ravel())
    return np.array(numbers), np.array(sketches)


def _near_pairs(points: Array, rows: Array) -> Array:
    """Places in `rows`, as (2, pairs), with the closest pair first. Both are far closer than their other neighbours."""
    if len(rows) < 4:
        return np.empty((2, 0), int)
    others, distances = _neighbours(points, rows, count := min(NEIGHBOURS, len(rows) - 1))
    reach, rng = distances[:, -1], np.random.default_rng(0)
    # On a surface of d dimensions, a neighbour falls within the share r of the reach with probability r^d. The nearer
    # half of the neighbours may be copies, so the others tell d.
    inner = distances[:, count // 2 : -1]
    shares = np.divide(inner, reach[:, None], out=np.ones(inner.shape), where=inner > 0)
    expected = np.mean([np.sum(1 / np.arange(rank, count)) for rank in range(count // 2 + 1, count)])
    ratio = min(_LARGEST_RATIO, (_CHANCE / (count - 1)) ** (-np.log(shares).mean() / expected))
    first, second = (points[rng.choice(rows, _BLOCK // 4)].astype(np.float64) for _ in range(2))
    usual = np.median(np.linalg.norm(first - second, axis=1))
    limits = np.minimum(ratio * np.minimum(reach[:, None], reach[others]), _LARGEST_SHARE * usual)
    close = np.nonzero(distances <= limits)
    return np.array([close[0], others[close]])[:, np.argsort(distances[close], kind="stable")]


def _neighbours(points: Array, rows: Array, count: int) -> tuple[Array, Array]:
    """The places of each one's nearest, and their distances. Time grows with the rows, and not with their square."""
    others, distances = np.zeros((len(rows), count), int), np.full((len(rows), count), np.inf)
    for seed in range(1 if len(rows) <= _BLOCK else _ROUNDS):
        for block in _blocks(points, rows, np.arange(len(rows)), np.random.default_rng(seed)):
            part = points[rows[block]].astype(np.float64)
            part -= part.mean(axis=0)
            halves = part @ part.T  # minus half of each squared distance, apart from a term for the row
            halves -= (norms := halves.diagonal().copy()) / 2
            np.fill_diagonal(halves, -np.inf)
            nearest = np.argpartition(halves, -count, axis=1)[:, -count:]
            found = np.sqrt(np.maximum(norms[:, None] - 2 * np.take_along_axis(halves, nearest, axis=1), 0))
            ranks, found = np.argsort(found, axis=1), np.sort(found, axis=1)
            better = found.sum(axis=1) < distances[block].sum(axis=1)  # no cut came as close to these in this round
            others[block[better]] = block[np.take_along_axis(nearest, ranks, axis=1)[better]]
            distances[block[better]] = found[better]
    return others, distances


def _blocks(points: Array, rows: Array, places: Array, rng: np.random.Generator) -> Iterator[Array]:
    """Halved again and again, across the line between two random samples. A cut seldom parts near copies."""
    if len(places) <= _BLOCK:
        yield places
        return
    first, second = points[rows[rng.choice(places, 2, replace=False)]].astype(np.float64)
    pieces = np.array_split(places, len(places) // _BLOCK)
    heights = np.concatenate([points[rows[piece]] @ (first - second) for piece in pieces])
    for half in np.array_split(places[np.argsort(heights, kind="stable")], 2):
        yield from _blocks(points, rows, half, rng)
