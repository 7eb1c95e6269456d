"""Which samples have the same values, whatever their dtype and memory order."""

import hashlib
from collections.abc import Callable, Iterator

import numpy as np

from widelimit.core.checks import Array, spans


def canonical_blocks(x: Array) -> Iterator[tuple[slice, Array]]:
    for span in spans(len(x), max(1, (1 << 14) // x[0].size)):
        yield span, np.add(x[span], 0.0, dtype="float64", order="C")  # adding 0 turns -0.0 into 0.0


def sample_numbering() -> Callable[[Array], Array]:
    """A function that numbers samples, giving equal samples the same number in every call."""
    seen: dict[bytes, int] = {}

    def number(x: Array) -> Array:
        numbers = np.empty(len(x), np.int32)
        for span, block in canonical_blocks(x):
            numbers[span] = [
                seen.setdefault(hashlib.sha1(sample, usedforsecurity=False).digest(), len(seen)) for sample in block
            ]
        return numbers

    return number
