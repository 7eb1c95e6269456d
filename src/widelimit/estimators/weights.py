"""The samples' weights."""

import numbers
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._util.checks import Array, real_array
from widelimit._util.errors import WidelimitError


def sample_weights(sample_weight: ArrayLike | None, count: int) -> Array:
    given: Any = 1.0 if sample_weight is None else sample_weight
    given = np.full(count, given) if isinstance(given, numbers.Real) else given
    weights = real_array("sample_weight", given).astype(float)
    if weights.shape != (count,) or weights.min() < 0:
        raise WidelimitError(f"sample_weight must hold a number of at least 0 for each of the {count:,} samples.")
    if not weights.any():
        raise WidelimitError("Every sample weight is zero. At least one must be positive.")
    return weights
