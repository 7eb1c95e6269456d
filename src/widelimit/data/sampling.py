"""Seeded samples of a data set."""

import numpy as np
from numpy.typing import ArrayLike

from widelimit._util.checks import Array, whole_number
from widelimit._util.errors import WidelimitError, explained


def subsample(y: ArrayLike, limit: int, *, seed: int = 0, stratify: bool = True) -> Array:
    """A seeded choice of samples, as `--limit` makes it.

    Args:
        y: The targets, with the n samples on the first axis.
        limit: The most samples to choose.
        seed: Of the choice.
        stratify: Keep the proportions of the classes in `y`. Turn it off for a regression.

    Returns:
        The sorted indices of min(limit, n) samples.

    Examples:
        >>> import numpy as np
        >>> import widelimit as wl
        >>> y = np.array(["cat"] * 6 + ["dog"] * 3)
        >>> y[wl.subsample(y, 3)].tolist()
        ['cat', 'cat', 'dog']
    """
    labels, limit = np.asarray(y), whole_number("limit", limit)
    if not labels.ndim:
        raise WidelimitError(f"y must have a target for each sample, not be {y!r:.60}. Without any, pass np.zeros(n).")
    order = np.random.default_rng(whole_number("seed", seed, minimum=0)).permutation(len(labels))
    if not stratify or limit >= len(labels):
        return np.sort(order[:limit])
    if labels.dtype == object:  # NumPy compares no rows of objects
        cause = "y mixes text with numbers or missing values"
        with explained(cause, "Make every class text.", TypeError, kind=WidelimitError):
            labels = np.unique(labels, return_inverse=True)[1].reshape(labels.shape)
    _, classes, counts = np.unique(labels[order], return_inverse=True, return_counts=True, axis=0)
    quotas, remainders = np.divmod(counts * limit, len(labels))
    # The places left over go first to classes that have none, then by the largest remainder.
    quotas[np.lexsort((-remainders, quotas > 0))[: limit - quotas.sum()]] += 1
    members = np.split(order[np.argsort(classes.ravel(), kind="stable")], np.cumsum(counts)[:-1])
    return np.sort(np.concatenate([group[:quota] for group, quota in zip(members, quotas, strict=True)]))
