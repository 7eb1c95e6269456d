"""Sample weights and an unpenalized intercept, folded into a Gram matrix so that any solver handles them."""

from collections.abc import Sequence

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.lazy import lazy_property
from widelimit._util.progress import Progress
from widelimit.matrices.base import Gram, Root


class AdjustedGram(Gram):
    """D K D with D = √weights; if `centred`, in the feature space centred on the weighted mean.

    Centring makes u = D1 / ‖D1‖ a null vector. It is given the eigenvalue `lift`, so that the matrix is singular only
    where K is. Centred targets have no part along u, so the solution is unchanged.
    """

    def __init__(self, base: Gram, weights: Array, *, centred: bool) -> None:
        self._base, self.weights, self.roots = base, weights, np.sqrt(weights)
        self.shape, self._symmetric, self._spare_bytes = base.shape, True, base._spare_bytes
        self._most_gathered = base._most_gathered
        self.shares = weights / weights.sum()
        self.plain_diagonal = weights * base._diagonal()  # rounding errors have this size, whatever centring removes
        self.lift = float(self.plain_diagonal.mean()) or 1.0
        self.centred = centred
        # An entry is Dᵢ Dⱼ (Kᵢⱼ − offsetᵢ − offsetⱼ).
        self.means = base._product(self.shares[:, None])[:, 0] if centred else np.zeros(len(weights))
        self._offsets = self.means - centred * (self.shares @ self.means + self.lift / weights.sum()) / 2

    @property
    def _root(self) -> Root | None:
        """Not stored: the cycle would keep the features in memory until Python next looks for garbage."""
        return self._base._root and Root(self._base._root.width + self.centred, self._root_rows)

    @lazy_property
    def _mean_features(self) -> Array:
        assert self._base._features
        return self._base._features.transposed_times(self.shares)

    def _root_rows(self, rows: slice) -> Array:
        assert self._base._root
        features = self._base._root.rows(rows)
        if self.centred:
            features -= self._mean_features
            features = np.column_stack([features, np.full(len(features), np.sqrt(self.lift / self.weights.sum()))])
        features *= self.roots[rows, None]
        return features

    @property
    def precision(self) -> float:
        return self._base.precision

    def _compute_diagonal(self) -> Array:
        return self.plain_diagonal - 2 * self.weights * self._offsets

    def _product(self, vectors: Array, progress: Progress = None) -> Array:
        scaled = self.roots[:, None] * vectors
        product = self._base._product(scaled, progress)
        return self.roots[:, None] * (product - np.outer(self._offsets, scaled.sum(axis=0)) - self._offsets @ scaled)

    def _blocks(self, requests: Sequence[tuple[Array, Array]]) -> list[Array]:
        blocks = self._base._blocks(requests)
        for block, (rows, columns) in zip(blocks, requests, strict=True):
            if self.centred:
                block -= self._offsets[rows, None]
                block -= self._offsets[columns]
            if (self.roots != 1).any():
                block *= self.roots[rows, None]
                block *= self.roots[columns]
        return blocks
