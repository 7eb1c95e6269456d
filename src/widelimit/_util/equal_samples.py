"""Which samples have the same values, whatever their dtype and memory order."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit._util.rows import Rows, SparseRows, nonzero_content

_VALUES_PER_BLOCK = 1 << 14
_WORTH_SKETCHING = 64  # samples
_SPREAD = np.arange(1, 33) * (5**0.5 - 1) / 2 % 1  # the golden ratio keeps clear of any period, such as an image's rows
_FACTORS = np.cumprod(np.full(len(_SPREAD), 0x9E3779B97F4A7C15, np.uint64))


def canonical_blocks(x: Array) -> Iterator[tuple[slice, Array]]:
    for span in spans(len(x), max(1, _VALUES_PER_BLOCK // x[0].size)):
        yield span, np.add(x[span], 0.0, dtype="float64", order="C")  # adding 0 turns -0.0 into 0.0


def contents(x: Array, *, as_sparse: bool = False) -> Iterator[Any]:
    """A buffer for each sample. With `as_sparse`, a dense sample's is that of its sparse form."""
    if isinstance(x, Rows):
        return x.contents()
    dense = (sample for _, block in canonical_blocks(x) for sample in block)
    return (nonzero_content(at := np.flatnonzero(sample), sample[at]) for sample in dense) if as_sparse else dense


def sample_numbering(*, as_sparse: bool = False) -> Callable[[Array], Array]:
    """A function that numbers samples, giving equal samples the same number in every call."""
    seen: dict[bytes, int] = {}

    def number(x: Array) -> Array:
        keys = (hashlib.sha1(sample, usedforsecurity=False).digest() for sample in contents(x, as_sparse=as_sparse))
        return np.fromiter((seen.setdefault(key, len(seen)) for key in keys), np.int32, len(x))

    return number


def first_equals(*sets: Array) -> list[Array]:
    """For each sample of each set, the place of the first that equals it, counting through all the sets."""
    ends = np.cumsum([len(x) for x in sets])
    places = np.arange(ends[-1], dtype=np.int32)
    suspects = places[_shares_a_sketch(sets)]
    number = sample_numbering(as_sparse=any(isinstance(x, SparseRows) for x in sets))
    numbers = []
    for x, end in zip(sets, ends, strict=True):
        chosen = suspects[(suspects >= end - len(x)) & (suspects < end)] - (end - len(x))
        if len(chosen) == len(x):
            numbers.append(number(x))
        else:
            numbers += [number(x[chosen[at]]) for at in spans(len(chosen), max(1, _VALUES_PER_BLOCK // x[0].size))]
    if numbers:
        _, firsts, groups = np.unique(np.concatenate(numbers), return_index=True, return_inverse=True)
        places[suspects] = suspects[firsts[groups]]
    return [places[end - len(x) : end] for x, end in zip(sets, ends, strict=True)]


def _shares_a_sketch(sets: tuple[Array, ...]) -> Array | slice:
    """The samples that agree with another in a few of their values. Only those need to be read whole."""
    if sum(map(len, sets)) < _WORTH_SKETCHING or any(isinstance(x, Rows) for x in sets):
        return slice(None)
    _, groups, counts = np.unique(np.concatenate(list(map(_sketch, sets))), return_inverse=True, return_counts=True)
    return np.asarray(counts[groups] > 1)


def _sketch(x: Array) -> Array:
    size, sketch = x[0].size, np.empty(len(x), np.uint64)
    chosen = np.arange(size) if size <= len(_SPREAD) else np.sort(_SPREAD * size).astype(int)
    for span in spans(len(x), _VALUES_PER_BLOCK // len(chosen)):
        index: Any = span, *np.unravel_index(chosen, x.shape[1:])
        bits = np.add(x[index], 0.0, dtype="float64").view(np.uint64)
        sketch[span] = (bits ^ (bits >> 32)) @ _FACTORS[: len(chosen)]  # a whole number has only high bits
    return sketch
