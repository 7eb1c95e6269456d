"""Preprocessing steps: scikit-learn transformers that keep the samples' shape."""

import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from widelimit._util.blas import row_products
from widelimit._util.checks import Array, real_number, spans
from widelimit._util.errors import WidelimitError
from widelimit._util.hashing import data_hash
from widelimit._util.memory import budget, require
from widelimit._util.ragged import Ragged
from widelimit._util.rows import dense, plain
from widelimit._util.threads import interruptible
from widelimit.data.validation import fitting_samples, matching_samples, record_shape, same_shape
from widelimit.matrices.samples import OwnStep

_log = logging.getLogger(__name__)
_VALUES_PER_CHUNK = 1 << 22
# The share of a whitened training sample that it owes to itself. Beyond it, new samples come out unlike those.
_MOST_LEVERAGE, _RUINOUS_LEVERAGE = 0.15, 0.5


def _chunk_size(values: int) -> int:
    return min(_VALUES_PER_CHUNK, max(values // 8, 1 << 14))


def chunk_bytes(values: int) -> int:
    """What a step needs to pass over so many values: a chunk in float64, and two temporaries."""
    return 24 * _chunk_size(values)


def _chunks(x: Array) -> Iterator[slice]:
    return spans(len(x), max(1, _chunk_size(x.size) // x[0].size))


class Preprocessor(OwnStep, OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    input_shape_: tuple[int, ...]
    n_features_in_: int
    feature_names_in_: Array

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Learn from the training samples.

        Args:
            X: The samples, on the first axis.
            y: Ignored.

        Returns:
            The step itself.
        """
        with fitting_samples(self, X) as given:
            self._check_samples(x := dense(given, type(self).__name__))
            return self._fit_checked(x, data_hash(x))

    def _fit_checked(self, x: Array, content_hash: str) -> Self:
        record_shape(self, x)
        self._learn(x)
        self.fingerprint_ = self._fingerprint_for(content_hash)
        return self

    def transform(self, X: ArrayLike) -> Array:
        """Apply what was learned.

        Args:
            X: Samples like those of the fit.

        Returns:
            The float64 result, shaped like `X`.
        """
        check_is_fitted(self)
        self._check_samples(x := matching_samples(self, X, any_size=self._takes_any_size))
        return plain(self._transform_checked(dense(x, type(self).__name__)))

    @property
    def _takes_any_size(self) -> bool:
        return False

    def _transform_checked(self, x: Array) -> Array:
        same_shape(self, x, any_size=self._takes_any_size)
        if isinstance(x, Ragged):
            return x.mapped(self._apply)
        result = np.empty(x.shape)
        for span in _chunks(x):
            result[span] = self._apply(x[span]).reshape(x[span].shape)
        return result

    def _learn(self, x: Array) -> None:
        raise NotImplementedError

    def _apply(self, x: Array) -> Array:
        raise NotImplementedError

    def _undone(self, z: Array, like: Array) -> Array:
        """Samples that it turns into `_reachable(z)`. What it would discard of them is as in the samples `like`."""
        raise NotImplementedError

    def _reachable(self, rows: Any, converted: Callable[[Array], Any]) -> Any:
        """Any flat samples, made into ones that it can give. They are of the type to which arrays are `converted`."""
        return rows


class ZCA(Preprocessor):
    """Whitening: x ↦ U (E + eps)^(−1/2) Uᵀ x, where U E Uᵀ = XᵀX / N over the N training samples.

    It is a scikit-learn transformer. Samples may have any one shape, and keep it. They should be many more than the
    values in each.

    Args:
        eps: Added to each eigenvalue, so that faint directions are not magnified without bound.
        normalize: Each sample first loses its own mean and is scaled to unit norm. A constant sample becomes 0.

    Examples:
        Here XᵀX / N is diagonal, with the entries 4 and 1.

        >>> import widelimit as wl
        >>> zca = wl.ZCA(eps=0, normalize=False).fit([[2, 1], [2, -1]])
        >>> zca.transform([[6, 5]]).round(4)
        array([[3., 5.]])
    """

    components_: Array
    gains_: Array
    other_gain_: float

    def __init__(self, *, eps: float = 1e-5, normalize: bool = True) -> None:
        self.eps = eps
        self.normalize = normalize

    def _fit_bytes(self, x: Array) -> int:
        return 48 * x[0].size * min(len(x), x[0].size)

    def _rows(self, x: Array) -> Array:
        rows = np.array(x, np.float64).reshape(len(x), -1)
        if self.normalize:
            rows -= rows[:, :1].copy()  # so that a constant sample is exactly 0, not rounding error scaled up
            rows -= rows.mean(axis=1, keepdims=True)
            for norm in (np.inf, 2):  # in two steps, since squares can overflow or vanish
                sizes = np.linalg.norm(rows, norm, axis=1, keepdims=True)
                rows /= np.where(sizes > 0, sizes, 1)
        return rows

    def _steady_eps(self, x: Array) -> float:
        """The least eps, from this one up in quarter decades, under which no few of these samples decide the result."""
        if x[0].size <= _MOST_LEVERAGE * len(x):
            return self.eps
        self._require_memory(x)
        moments = self._smaller_moments(x)
        variances = np.maximum(interruptible(lambda: np.linalg.eigvalsh(moments)), 0)
        candidates = (float(f"{self.eps * 10 ** (step / 4):.2g}") for step in itertools.count())
        return next(eps for eps in candidates if np.sum(variances / (variances + eps)) <= _MOST_LEVERAGE * len(x))

    def _warn_if_unsteady(self, count: int) -> None:
        """Of a step that was fitted to `count` samples, which a model is about to learn from."""
        if np.sum(1 - self.eps * self.gains_**2) > _RUINOUS_LEVERAGE * count:
            _log.warning(
                "%s samples are too few for ZCA with eps=%g: new ones will look unlike them, and be predicted badly. "
                "Raise eps, or fit the ZCA beforehand on more samples. The automatic estimators choose eps themselves.",
                f"{count:,}",
                self.eps,
            )

    def _require_memory(self, x: Array) -> None:
        job = f"ZCA of {len(x):,} samples of {x[0].size:,} values"
        require(self._fit_bytes(x), budget(None), job, "Use smaller images, or no ZCA.")

    def _smaller_moments(self, x: Array) -> Array:
        """XᵀX / N or, if it is smaller, XXᵀ / N, which has the same positive eigenvalues."""
        parts = [self._rows(x).T] if len(x) < x[0].size else (self._rows(x[span]) for span in _chunks(x))
        moments = np.zeros((min(len(x), x[0].size),) * 2)
        for rows in parts:
            moments += row_products(rows.T)
        return moments / len(x)

    def _learn(self, x: Array) -> None:
        eps, (count, size) = real_number("ZCA's eps", self.eps, minimum=0), (len(x), x[0].size)
        if self.normalize not in (True, False):
            raise WidelimitError(f"ZCA's normalize must be True or False, not {self.normalize!r}.")
        if not self.normalize and max(abs(float(x.min())), abs(float(x.max()))) > 1e140:
            raise WidelimitError("ZCA would overflow on values this large. Scale them down.")
        self._require_memory(x)
        if count < size:
            _, singular, axes = interruptible(lambda: np.linalg.svd(self._rows(x), full_matrices=False))
            variances = singular**2 / count
        else:
            moments = self._smaller_moments(x)
            variances, vectors = interruptible(lambda: np.linalg.eigh(moments))
            variances, axes = np.maximum(variances, 0), np.ascontiguousarray(vectors.T)
        if not variances.any():
            raise WidelimitError(
                f"ZCA would turn every sample into 0, since each is constant over its {size} feature(s). Use "
                "Standardize, or normalize=False."
            )
        if eps == 0 and (count < size or variances.min() <= 1e-13 * variances.max()):
            raise WidelimitError("ZCA with eps=0 would divide by 0: these samples span too few directions. Raise eps.")
        # With fewer samples than values, all directions that they do not span share one gain.
        self.other_gain_ = eps**-0.5 if count < size else 0.0
        self.components_, self.gains_ = axes, (variances + eps) ** -0.5

    def _apply(self, x: Array) -> Array:
        rows = self._rows(x)
        return (
            rows @ self.components_.T * (self.gains_ - self.other_gain_)
        ) @ self.components_ + self.other_gain_ * rows

    def _undone(self, z: Array, like: Array) -> Array:
        rows, least = self._reachable(z.reshape(len(z), -1), np.asarray), self.eps**0.5
        rows = (rows @ self.components_.T * (1 / self.gains_ - least)) @ self.components_ + least * rows
        if self.normalize:
            like = like.reshape(len(like), -1).astype(np.float64)
            rows = like.mean() + like.std(axis=1).mean() * z[0].size ** 0.5 * rows
        return rows.reshape(z.shape)

    def _reachable(self, rows: Any, converted: Callable[[Array], Any]) -> Any:
        if not self.normalize:
            return rows
        rows = rows - rows.mean(1)[:, None]
        variances, along = converted(self.gains_**-2 - self.eps), rows @ converted(self.components_).T
        squares = along**2 @ variances + self.eps * (rows**2).sum(1)  # of the norms before whitening
        return rows / (squares + (squares == 0))[:, None] ** 0.5


class Standardize(Preprocessor):
    """x ↦ (x − mean) / scale, for mean 0 and variance 1 in each channel of an image or column of a table.

    It is a scikit-learn transformer. Channels are the last axis, and samples keep their shape. Fitted to sequences,
    images or graphs, it takes any size of them.

    Attributes:
        mean_: Of each channel.
        scale_: Each channel's standard deviation, or 1 for a constant one, which is only shifted.

    Examples:
        >>> import widelimit as wl
        >>> wl.Standardize().fit([[10, 7], [30, 7]]).transform([[50, 8]])
        array([[3., 1.]])
    """

    mean_: Array
    scale_: Array

    @property
    def _takes_any_size(self) -> bool:
        return len(self.input_shape_) > 1

    def _check_samples(self, x: Array) -> None:
        if isinstance(x, Ragged) and x.ndim == 2:
            raise WidelimitError("Standardize needs columns or channels, and rows of unequal length have neither.")

    def _fit_bytes(self, x: Array) -> int:
        return 8 * x.size * isinstance(x, Ragged)

    def _learn(self, x: Array) -> None:
        x = x.positions() if isinstance(x, Ragged) else x
        channels, others = x.shape[-1], tuple(range(x.ndim - 1))
        low, high = x.min(axis=others).astype(np.float64), x.max(axis=others).astype(np.float64)
        # Within its range, a constant channel is exactly 0, and no square overflows or vanishes.
        width, count = np.where(high > low, high - low, 1), x.size // channels
        mean = sum(((x[span] - low) / width).sum(axis=others) for span in _chunks(x)) / count
        variance = sum(np.square((x[span] - low) / width - mean).sum(axis=others) for span in _chunks(x)) / count
        self.mean_, self.scale_ = low + width * mean, np.where(variance > 0, width * np.sqrt(variance), 1)

    def _apply(self, x: Array) -> Array:
        return (x - self.mean_) / self.scale_

    def _undone(self, z: Array, like: Array) -> Array:
        return z * self.scale_ + self.mean_
