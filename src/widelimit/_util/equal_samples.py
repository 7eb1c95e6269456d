"""Which samples have the same values, whatever their dtype and memory order."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit._util.rows import Rows, nonzero_content


def canonical_blocks(x: Array) -> Iterator[tuple[slice, Array]]:
    for span in spans(len(x), max(1, (1 << 14) // x[0].size)):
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
