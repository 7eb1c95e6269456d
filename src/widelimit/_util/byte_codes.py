"""A float32 matrix in a byte for each value, where that loses nothing."""

import numpy as np

from widelimit._util.checks import Array, scan_spans

LARGEST_CODE = 127


def as_byte_codes(values: Array) -> tuple[Array, Array] | None:
    """Codes and a power of two for each column, whose product is exactly `values`, if there are such."""
    if values.dtype != np.float32 or values.ndim != 2 or not values.size:
        return None
    with np.errstate(all="ignore"):
        largest = np.maximum(values.max(0), -values.min(0))
        steps = np.ldexp(np.float32(1), np.frexp(largest / (LARGEST_CODE + 1))[1])
        codes = np.empty(values.shape, np.int8)
        for rows in scan_spans(values):
            codes[rows] = values[rows] / steps
            if not np.array_equal(codes[rows] * steps, values[rows]):
                return None
    return codes, steps
