"""The NNGP, estimated from many small networks."""

from dataclasses import KW_ONLY, dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from widelimit._util.blas import row_products
from widelimit._util.checks import Array, spans, whole_number
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import Memory, budget, require
from widelimit.features.base import NetworkFeatures
from widelimit.features.ensemble import SCHEME, Ensemble, build_ensemble, checked_draw
from widelimit.matrices.feature_table import Recipe
from widelimit.matrices.samples import Samples
from widelimit.networks.layers import Layer

_COLUMNS_PER_BLOCK = 2048
_MOST_CONVOLUTIONAL_COPIES = 16  # in a block, so that a store saves often

_ensemble_of = lru_cache(16)(build_ensemble)


@dataclass(frozen=True)
class RandomFeatures(NetworkFeatures):
    """The last hidden layers of many independent, untrained copies of `net`. Their inner product estimates its NNGP.

    The variance falls with the number of copies, and the bias with their width, which is that of `net`.

    Args:
        net: The network.
        n_features: The number of columns.
        seed: Of the weights, which are never stored.
        last_width: The least width of the last hidden layer and of the last convolution, which are cheap.
        scheme: The number of the way in which weights come from `seed`.

    Examples:
        >>> import numpy as np, widelimit as wl
        >>> x = [[1.0, 0.0], [0.6, 0.8]]
        >>> np.allclose(wl.RandomFeatures(wl.mlp(2), 100_000)(x), wl.Kernel(wl.mlp(2), kind="nngp")(x), rtol=0.03)
        True
    """

    net: Layer
    n_features: int
    _: KW_ONLY
    seed: int = 0
    last_width: int = 256
    scheme: int = 1

    def __post_init__(self) -> None:
        vars(self).update(checked_draw("RandomFeatures", self.net, self.n_features, self.seed))
        vars(self).update({name: whole_number(name, getattr(self, name)) for name in ("last_width", "scheme")})
        if self.scheme > SCHEME:
            raise WidelimitError(f"This widelimit knows random features up to scheme {SCHEME}. Upgrade it.")

    def standard_error(self, x1: ArrayLike, x2: ArrayLike | None = None, *, memory: Memory = None) -> Array:
        """The sampling error of each entry of k(x1, x2), from the spread of the copies. It leaves out the bias.

        Args:
            x1: The n1 samples of the rows.
            x2: The n2 samples of the columns. The default is `x1`.
            memory: The most that the call may allocate, such as `"2GB"`.

        Returns:
            An array of shape (n1, n2).
        """
        first, second = self._sample_pair(x1, x2)
        ensemble, shape = self._ensemble(first.shape[1:]), (len(first), len(first if second is None else second))
        each, blocks = ensemble.columns_per_copy, self._column_blocks(first.shape[1:])
        if (whole := ensemble.columns // each) < 2:
            raise WidelimitError(f"A standard error needs two copies, so at least {2 * each + 1:,} features.")
        taken, allowed = 40 * shape[0] * shape[1] + 16 * sum(shape) * blocks[0].stop, budget(memory)
        require(taken, allowed, "The standard error", "Use fewer samples at a time, or allow more memory.")
        mean, squares, room = np.zeros(shape), np.zeros(shape), (allowed - taken) // 2

        def columns(x: Array, block: slice) -> Array:
            return Recipe(self, Samples(x), working_bytes=room, map_bytes=room).computed(slice(None), block)

        for block in blocks:
            left = columns(first, block).astype(np.float64)
            right = left if second is None else columns(second, block)
            for at in spans((min(block.stop, whole * each) - block.start) // each * each, each):
                estimate = row_products(left[:, at], right[:, at])
                change = estimate - mean  # Welford's update
                mean += change / ((block.start + at.stop) // each)
                squares += change * (estimate - mean)
        return np.sqrt(np.maximum(squares, 0) / (whole - 1) * ensemble.columns / each)

    def _ensemble(self, input_shape: tuple[int, ...]) -> Ensemble:
        return _ensemble_of(self.net, input_shape, self.n_features, self.last_width, self.seed)

    def _column_blocks(self, input_shape: tuple[int, ...]) -> list[slice]:
        each = self._ensemble(input_shape).columns_per_copy
        copies = max(1, _COLUMNS_PER_BLOCK // each)
        return list(
            spans(self.n_features, each * (min(copies, _MOST_CONVOLUTIONAL_COPIES) if input_shape[1:] else copies))
        )

    def _columns(self, x: Array, block: slice, memory: int) -> Array:
        from widelimit.features.copies import run_copies

        ensemble = self._ensemble(x.shape[1:])
        each, used = ensemble.columns_per_copy, max(0, min(block.stop, ensemble.columns) - block.start)
        result = np.zeros((len(x), block.stop - block.start), np.float32)
        if used:
            copies = range(block.start // each, -(-(block.start + used) // each))
            np.multiply(run_copies(ensemble, x, copies, memory)[:, :used], ensemble.scale, out=result[:, :used])
        if block.stop == self.n_features and ensemble.bias:
            result[:, -1] = ensemble.bias
        return result
