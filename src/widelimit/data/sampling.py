"""Seeded samples of a data set."""

import numpy as np
from numpy.typing import ArrayLike

from widelimit._util.checks import Array, whole_number


def subsample(y: ArrayLike, limit: int, *, seed: int = 0, stratify: bool = True) -> Array:
    """The sorted indices of at most `limit` samples. With `stratify`, they keep the proportions of the classes in `y`.

    >>> subsample(["a"] * 6 + ["b"] * 3, 3) >= 6
    array([False, False,  True])
    """
    labels, limit = np.asarray(y), whole_number("limit", limit)
    order = np.random.default_rng(whole_number("seed", seed, minimum=0)).permutation(len(labels))
    if not stratify or limit >= len(labels):
        return np.sort(order[:limit])
    _, classes, counts = np.unique(labels[order], return_inverse=True, return_counts=True, axis=0)
    quotas, remainders = np.divmod(counts * limit, len(labels))
    # The places left over go first to classes that have none, then by the largest remainder.
    quotas[np.lexsort((-remainders, quotas > 0))[: limit - quotas.sum()]] += 1
    members = np.split(order[np.argsort(classes, kind="stable")], np.cumsum(counts)[:-1])
    return np.sort(np.concatenate([group[:quota] for group, quota in zip(members, quotas, strict=True)]))
