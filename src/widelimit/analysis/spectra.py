"""A kernel matrix's eigenvalues, and what they say about learning a target."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq

from widelimit._util.checks import Array, one_of, real_array, real_number, whole_number
from widelimit._util.errors import AccuracyError, WidelimitError
from widelimit._util.lazy import lazy_property
from widelimit._util.memory import Memory, budget
from widelimit._util.progress import Progress
from widelimit.analysis.quadrature import Rule, by_eigh, by_lanczos, lanczos_vectors
from widelimit.kernels.base import KernelLike
from widelimit.matrices.base import Gram
from widelimit.planning.gram import gram
from widelimit.solvers.interface import check_rows, symmetric_gram
from widelimit.solvers.spectrum import eigh_bytes

_LARGEST_AUTOMATIC_EIGH = 4000
_LARGEST_KRYLOV_BASIS = 8000
_MOST_DOUBT = 0.02  # how far the mean of two rules may be from each


def spectrum(
    K: ArrayLike | Gram | KernelLike,
    y: ArrayLike | None = None,
    *,
    x: ArrayLike | None = None,
    method: str = "auto",
    steps: int = 24,
    seed: int = 0,
    memory: Memory = None,
    progress: Progress = None,
) -> "Spectrum":
    """A kernel matrix's eigenvalues, and what they say about learning a target.

    Args:
        K: An array or a `Gram` of shape (N, N), or a kernel.
        y: Targets of shape (N,) or (N, c), or classes as text. Alignments and learning curves need them.
        x: The N samples, if `K` is a kernel.
        method: "eigh", or "lanczos", which needs only products with K. "auto" takes Lanczos above 4,000 rows, or
            where the other would not fit in memory.
        steps: The number of Lanczos's products.
        seed: Of Lanczos's probes.
        memory: The most that the call may allocate, such as `"2GB"`.
        progress: True for a bar, or a function of (done, total).

    Returns:
        The eigenvalues, with the effective dimension, the alignments and the learning curve that follow from them.

    Examples:
        >>> import widelimit as wl
        >>> wl.spectrum(wl.Rbf(1.0), x=[[0.0], [1.0]]).values.round(4)  # 1 ± e^(−1/2)
        array([1.6065, 0.3935])
    """
    one_of("method", method, ("auto", "eigh", "lanczos"))
    steps, seed = whole_number("steps", steps, minimum=2), whole_number("seed", seed, minimum=0)
    if callable(K) != (x is not None):
        raise WidelimitError("Pass a matrix, as in spectrum(K, y), or a kernel with samples: spectrum(kernel, y, x=x).")
    matrix = symmetric_gram(K if x is None else gram(K, x, memory=memory), None, memory)  # type: ignore[arg-type]
    size = matrix.shape[0]
    allowed = matrix._spare_bytes if memory is None or x is not None else budget(memory)
    vectors = np.column_stack([np.ones(size), *([] if y is None else [_targets(y, matrix)])])
    basis = min(size, lanczos_vectors(vectors.shape[1], steps))
    if method == "auto":
        method = (
            "eigh" if size <= max(_LARGEST_AUTOMATIC_EIGH, 2 * basis) and eigh_bytes(size) <= allowed else "lanczos"
        )
    if method == "lanczos" and basis > _LARGEST_KRYLOV_BASIS:
        raise WidelimitError(
            f"{steps} steps of Lanczos with {vectors.shape[1] - 1:,} targets need {basis:,} vectors, and the limit is "
            f"{_LARGEST_KRYLOV_BASIS:,}. Use fewer steps, targets or samples."
        )
    decompose = by_eigh if method == "eigh" else partial(by_lanczos, steps=steps, seed=seed)
    values, rules, noise = decompose(matrix, vectors, allowed, progress)
    return Spectrum(values, size, method, rules, noise)


def _targets(y: ArrayLike, matrix: Gram) -> Array:
    """Classes become the centred one-hot columns that a classifier regresses on."""
    if (labels := np.asarray(y, object)).ndim == 1 and len(labels) and all(isinstance(one, str) for one in labels):
        classes, numbers = np.unique(labels, return_inverse=True)
        y = (numbers[:, None] == np.arange(len(classes))) - 1 / len(classes)
    check_rows(targets := real_array("y", y), matrix)
    return targets


@dataclass(frozen=True, eq=False, repr=False)
class Spectrum:
    """What `spectrum` found.

    Attributes:
        values: The eigenvalues λᵢ of K, largest first. Lanczos gives only the largest.
        size: The number of samples, N.
        method: "eigh" or "lanczos", whichever was used.

    Examples:
        >>> import widelimit as wl
        >>> found = wl.spectrum([[2, 1], [1, 2]], [1, 1])
        >>> found.values.round(6)
        array([3., 1.])
        >>> round(found.effective_dimension(1), 6), round(found.alignment, 4)  # 3/4 + 1/2, and 3/√10
        (1.25, 0.9487)
    """

    values: Array
    size: int
    method: str
    _rules: tuple[Rule, ...]  # of a vector of ones, and then of each target
    _noise: float

    def __repr__(self) -> str:
        return f"<Spectrum of {self.size:,} samples, with {len(self.values):,} eigenvalues by {self.method}>"

    def effective_dimension(self, ridge: float) -> float:
        """Σ λᵢ / (λᵢ + ridge).

        Args:
            ridge: That of a fit, at least 0.

        Returns:
            The number of directions that the fit uses. At a ridge of 0 it is the rank.
        """
        ridge = real_number("ridge", ridge, minimum=0)

        def dimension(rule: Rule) -> float:
            return float(rule.counts @ (rule.values / np.where(rule.values > 0, rule.values + ridge, 1)))

        return self._agreed(f"The effective dimension at a ridge of {ridge:g}", dimension)

    @lazy_property
    def alignment(self) -> float:
        """⟨K, yyᵀ⟩ / (‖K‖ ‖yyᵀ‖), from 0 to 1 (Cristianini et al. 2001)."""
        return _alignment(self._with_targets("The alignment")[0], centred=False)

    @lazy_property
    def centred_alignment(self) -> float:
        """The same once K and y are centred (Cortes et al. 2012), so that a constant in either does not count."""
        return _alignment(self._with_targets("The alignment")[0], centred=True)

    def learning_curve(self, sizes: ArrayLike, ridge: float) -> Array:
        """The predicted mean squared error on new samples, of a fit with no intercept to each number of samples.

        With eᵢ = λᵢ / N, it solves n = Σ eᵢ / (eᵢ + κ) + ridge / κ (Simon et al. 2021).

        Args:
            sizes: Numbers n of training samples, each below N.
            ridge: That of the fits.

        Returns:
            The errors, shaped like `sizes`.
        """
        self._with_targets("A learning curve")
        counts, ridge = real_array("sizes", np.asarray(sizes, object).ravel()), real_number("ridge", ridge, minimum=0)
        if counts.min() < 1 or counts.max() >= self.size:
            raise WidelimitError(
                f"sizes must be from 1 to {self.size - 1:,}, below the spectrum's {self.size:,} samples, but they run "
                f"from {counts.min():,g} to {counts.max():,g}. Take the spectrum of at least twice the largest size."
            )
        error = partial(_test_error, ridge=max(ridge, self._noise), size=self.size)
        errors = [self._agreed(f"The error at {n:,g} samples", partial(error, count=n)) for n in counts.tolist()]
        return np.reshape(errors, np.shape(sizes))

    @property
    def _has_targets(self) -> bool:
        return self._rules[0].parts.shape[1] > 1

    def _with_targets(self, result: str) -> tuple[Rule, ...]:
        if not self._has_targets:
            raise WidelimitError(f"{result} needs the targets. Pass them: spectrum(K, y).")
        return self._rules

    @property
    def _explained(self) -> Array:
        """The share of ‖y‖² that lies along the eigenvectors up to each of `values`."""
        powers = np.square(self._rules[0].parts[:, 1:]).sum(axis=1)
        return np.cumsum(powers)[: len(self.values)] / (powers.sum() or 1)

    def _agreed(self, result: str, compute: Callable[[Rule], float]) -> float:
        low, *_, high = sorted(2 * [float(compute(rule)) for rule in self._rules])
        if high - low > _MOST_DOUBT * (high + low):
            raise AccuracyError(
                f"{result} is between {low:.4g} and {high:.4g}, as far as Lanczos can tell. Use a larger ridge, or "
                'give spectrum more steps or the method "eigh".'
            )
        return (low + high) / 2


def _alignment(rule: Rule, *, centred: bool) -> float:
    values, ones, y = rule.values / (rule.values[0] or 1), rule.parts[:, 0], rule.parts[:, 1:]
    y, squares = y / (np.abs(y).max() or 1), rule.counts @ values**2
    if centred:
        # As sums of small terms: ‖K‖² less its constant part would cancel to nothing for a nearly constant kernel.
        ones = ones / np.linalg.norm(ones)
        y, shares = y - np.outer(ones, ones @ y), ones**2
        mean = shares[1:] @ values[1:]
        squares = (values[0] * shares[1:].sum()) ** 2 + 2 * values[0] * shares[0] * mean + mean**2
        squares += (rule.counts[0] - 1) * values[0] ** 2 + (rule.counts - 2 * shares)[1:] @ values[1:] ** 2
    norms = math.sqrt(max(squares, 0)) * np.linalg.norm(y.T @ y)
    # A constant leaves only rounding error once it is centred.
    return float(min(values @ np.square(y).sum(axis=1) / norms, 1)) if norms > 1e-22 else 0.0


def _test_error(rule: Rule, count: float, ridge: float, size: int) -> float:
    values = rule.values / size

    def surplus(log_kappa: float) -> float:
        return float(rule.counts @ (values / (values + (kappa := math.exp(log_kappa))))) + ridge / kappa - count

    kappa = math.exp(brentq(surplus, math.log(ridge / count / 2), math.log(2 * (rule.counts @ values + ridge) / count)))
    missed = kappa / (values + kappa)
    bias = missed**2 @ np.square(rule.parts[:, 1:]).mean(axis=1) / size
    slack = rule.counts @ (missed * values / (values + kappa)) + ridge / kappa  # n − Σ Lᵢ², without cancellation
    return bias * count / slack / (1 - count / size)  # the last factor leaves out the samples that were fitted
