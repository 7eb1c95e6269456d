"""Active learning: the samples whose labels would tell a Gaussian process most."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._util.checks import (
    Array,
    column_names,
    in_order_of,
    real_number,
    samples,
    shape_text,
    spans,
    whole_number,
)
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import Memory, budget, require
from widelimit._util.progress import Progress, tracked
from widelimit.kernels.base import BaseKernel, KernelLike
from widelimit.kernels.users import as_kernel
from widelimit.matrices.fitting import fitted_kernel
from widelimit.matrices.samples import Samples
from widelimit.matrices.source import Source
from widelimit.planning.gram import Matrix
from widelimit.solvers.spectrum import Spectrum, eigh_bytes
from widelimit.solvers.system import noise_level

_MOST_CANDIDATES = 256
_COLUMNS_PER_BLOCK = 8192
_LARGEST_ERROR = 1e-3  # of a variance, as a share of the largest, that rounding may explain
_ROWS_PER_SQUARE = 8  # from which the diagonal of a plain function is read


def select(
    kernel: KernelLike,
    pool: ArrayLike,
    count: int,
    *,
    known: ArrayLike | None = None,
    toward: ArrayLike | None = None,
    ridge: float = 0.0,
    memory: Memory = None,
    progress: Progress = None,
) -> Array:
    """Active learning: the rows of `pool` that are most worth labelling.

    Each has the largest posterior variance, k(x, x) − k(x, S) (k(S, S) + ridge · I)⁻¹ k(S, x), given the set S of those
    before it and the `known` samples. Data frames with named columns are matched by those names.

    Args:
        kernel: Any kernel, or a function of (x1, x2).
        pool: The samples to choose from. They need no labels.
        count: How many to choose.
        known: What is labelled already: samples, or row numbers or a mask of `pool`, which are not chosen again.
        toward: Samples, row numbers or a mask. Each choice then lowers the sum of their variances most, which keeps
            outliers from being chosen.
        ridge: The noise of a label, as in a fit.
        memory: The most that the call may allocate, such as `"2GB"`.
        progress: True for a bar, or a function of (done, total).

    Returns:
        The row numbers, of shape (count,), best first.

    Examples:
        >>> import widelimit as wl
        >>> wl.select(wl.Rbf(2.0), [[0.0], [1.0], [2.0], [3.0], [4.0]], 2, known=[0])  # the far end, then the middle
        array([4, 2])
    """
    count, ridge, allowed = whole_number("count", count), real_number("ridge", ridge, minimum=0), budget(memory)
    wrapped, x, (seen, labelled), (wanted, _) = _checked(as_kernel(kernel), pool, known, toward)
    if count > (left := len(x) - len(np.unique(labelled))):
        raise WidelimitError(f"count is {count:,}, but the pool has only {left:,} samples that could be chosen.")
    if toward is not None and not len(wanted):
        raise WidelimitError("toward is empty. Pass the samples whose predictions matter, or leave it out.")
    # Comparing so many candidates with each other costs no more than one row of the matrix.
    width, given = min(_MOST_CANDIDATES, math.isqrt(len(x)), count), len(seen) + len(wanted)
    needed = 8 * len(x) * (given + count + 2 * width + 6) + 16 * given * min(len(x), _COLUMNS_PER_BLOCK)
    needed += eigh_bytes(len(seen)) + 16 * len(seen) * len(wanted)
    job = f"Choosing {count:,} of {len(x):,} samples" + f", beside {given:,} others," * bool(given)
    require(needed, allowed, job, "Allow more memory, or use a smaller pool.")

    entries = _Entries(fitted_kernel(wrapped, Samples(x), None, allowed - needed), x, (allowed - needed) // 2)
    chosen: list[int] = []
    with tracked(progress, count, "Select") as advance:
        posterior = _Posterior(entries, seen, wanted, ridge, count)
        posterior.variances[labelled] = -np.inf
        while len(chosen) < count:
            batch = posterior.most_telling() if len(wanted) else posterior.least_sure(width)[: count - len(chosen)]
            posterior.observe(batch)
            chosen += batch
            advance(len(batch))
    return np.array(chosen)


def _checked(kernel: BaseKernel, pool: Any, known: Any, toward: Any) -> tuple[BaseKernel, Array, Any, Any]:
    """For `known` and for `toward`: the samples, and their row numbers if they were given by those."""
    known, toward = _matched(pool, "known", known), _matched(pool, "toward", toward)
    others = [one for one in (known, toward) if not _are_row_numbers(one)]
    wrapped, x, converted = kernel._as_arrays(pool, others[0] if others else None)
    if wrapped is not kernel and x is not pool and len(others) > 1:
        raise WidelimitError("With a module's own inputs, give known or toward as row numbers of the pool.")
    wrapped._check_samples("pool", x := samples("pool", x))

    def checked(name: str, given: Any) -> tuple[Array, Array]:
        if (rows := row_numbers(name, given, len(x))) is not None:
            return x[rows] if len(rows) else rows, rows
        wrapped._check_samples(name, own := samples(name, converted if given is others[0] else given))
        shapes = f"The samples of pool have shape {shape_text(x)} and those of {name} {shape_text(own)}."
        wrapped._check_sizes(x, own, shapes)
        return own, np.empty(0, int)

    return wrapped, x, checked("known", known), checked("toward", toward)


def _matched(pool: Any, name: str, given: Any) -> Any:
    wanted, found = column_names(pool), column_names(given)
    if wanted and found and (unmatched := sorted(set(wanted) ^ set(found))):
        raise WidelimitError(
            f"pool and {name} differ in the columns {', '.join(map(repr, unmatched)):.200}. Give both the same ones."
        )
    return in_order_of(pool, given)


def row_numbers(name: str, given: Any, size: int) -> Array | None:
    """From numbers or a mask. None if it holds something else, such as samples."""
    if not _are_row_numbers(given):
        return None
    rows = np.asarray(() if given is None else given).ravel()
    if rows.dtype == bool and len(rows) != size:
        raise WidelimitError(f"{name} is a mask of {len(rows):,} values, but the pool has {size:,} rows.")
    rows = np.flatnonzero(rows) if rows.dtype == bool else rows
    if len(outside := rows[(rows < 0) | (rows >= size)]):
        raise WidelimitError(f"{name} has the row {outside[0]}, but the pool's are from 0 to {size - 1:,}.")
    return rows.astype(int)


def _are_row_numbers(given: Any) -> bool:
    """Samples have two axes at least. An empty set counts, since a loop of active learning starts with one."""
    if given is None or getattr(given, "shape", ())[:1] == (0,):
        return True
    listed = given.tolist() if getattr(given, "ndim", 0) == 1 and hasattr(given, "tolist") else given
    return isinstance(listed, list | tuple | range) and all(isinstance(one, Integral | np.bool_) for one in listed)


@dataclass
class _Entries:
    """The kernel between any samples and the pool. No entry is kept, but the pool's features are, if it has some."""

    kernel: BaseKernel
    pool: Array
    memory: int

    def __post_init__(self) -> None:
        self.own = Matrix(Source(self.kernel, Samples(self.pool)), None, None, self.memory, reused=False).gram()

    def diagonal(self) -> Array:
        if (form := self.kernel._feature_form) and (table := self.own.compute()._features):
            return np.array(form.diagonal(table.squared_norms()), np.float64)
        if self.kernel._has_diagonal:
            return self.kernel._diagonal(self.pool, None, self.memory)
        squares = (np.arange(at.start, at.stop) for at in spans(len(self.pool), _ROWS_PER_SQUARE))
        return np.concatenate([self.own._block(rows, rows).diagonal() for rows in squares])

    def rows(self, chosen: Array) -> Array:
        blocks = spans(len(self.pool), _COLUMNS_PER_BLOCK)
        return np.hstack([self.own._block(chosen, np.arange(at.start, at.stop)) for at in blocks])

    def between(self, x1: Array, x2: Array | None = None) -> Array:
        return self.kernel._matrix(x1, x2, None, self.memory + 8 * len(x1) * len(x1 if x2 is None else x2))


class _Posterior:
    """The pool's covariance is K − FᵀF, and each observation adds a row to F, as in a pivoted Cholesky factor."""

    def __init__(self, entries: _Entries, known: Array, toward: Array, ridge: float, count: int) -> None:
        self._entries, self.variances, size = entries, entries.diagonal(), len(entries.pool)
        noise = noise_level(self.variances, entries.kernel.precision)
        self._largest_error = max(_LARGEST_ERROR * self.variances.max(), 100 * noise)
        # The floor keeps the choice meaningful beyond the kernel's rank, where it is the limit of a small ridge.
        self._ridge, self._filled = max(ridge, 10 * noise), len(known)
        self._allow_for_errors()
        self._factor, self._cross = np.empty((len(known) + count, size)), np.empty((len(toward), size))
        for at in spans(size * bool(len(toward)), _COLUMNS_PER_BLOCK):
            self._cross[:, at] = entries.between(toward, entries.pool[at])
        if len(known):
            self._know(known, toward)
            self._allow_for_errors()
        # Only the gains' order counts, and their squares must stay in range.
        self._cross /= max(self._cross.max(initial=0), -self._cross.min(initial=0)) or 1

    def _allow_for_errors(self) -> None:
        """A negative variance shows how large the entries' errors really are. A smaller ridge would magnify them."""
        least = self.variances.min(where=self.variances != -np.inf, initial=0)
        if not -least <= self._largest_error:
            raise WidelimitError(
                f"The kernel is not positive semidefinite: it gives a variance of {least:.3g}. If that comes from "
                "rounding, as in float32, pass a ridge well above the entries' errors."
            )
        self._ridge = max(self._ridge, -10 * least)

    def _know(self, known: Array, toward: Array) -> None:
        entries, own = self._entries, self._entries.between(known)
        spectrum = Spectrum.of(own, noise_level(own.diagonal(), entries.kernel.precision))
        whitening = (spectrum.vectors / np.sqrt(spectrum.values + max(self._ridge, spectrum.noise))).T
        shared = whitening @ entries.between(known, toward) if len(toward) else np.empty((len(known), 0))
        for at in spans(len(entries.pool), _COLUMNS_PER_BLOCK):
            self._factor[: len(known), at] = rows = whitening @ entries.between(known, entries.pool[at])
            self.variances[at] -= np.einsum("ij,ij->j", rows, rows)
            self._cross[:, at] -= shared.T @ rows

    def least_sure(self, width: int) -> list[int]:
        """The next choices, as far as they lie among the `width` largest variances. The others' can only fall."""
        order = np.argsort(-self.variances, kind="stable")
        best, rival = np.sort(order[:width]), self.variances[order[width:][:1]].max(initial=-np.inf)
        earlier, variances, batch = self._factor[: self._filled, best], self.variances[best], list[int]()
        covariance = self._entries.own._block(best, best) - earlier.T @ earlier
        while variances[at := np.argmax(variances)] > rival or not batch:
            batch.append(int(best[at]))
            row = covariance[at] / self._deviation(variances[at])
            covariance -= np.outer(row, row)
            variances -= row**2
            variances[at] = -np.inf
            if variances.min(where=variances != -np.inf, initial=0) < -self._ridge:
                break
        return batch

    def most_telling(self) -> list[int]:
        gains = np.sqrt(np.einsum("ij,ij->j", self._cross, self._cross)) / self._deviation(self.variances)
        return [int(np.argmax(np.where(self.variances > -np.inf, gains, -1)))]

    def observe(self, batch: list[int]) -> None:
        earlier, new = self._factor[: self._filled], self._factor[self._filled : self._filled + len(batch)]
        new[:] = self._entries.rows(np.array(batch))
        new -= earlier[:, batch].T @ earlier
        for done, (chosen, row) in enumerate(zip(batch, new, strict=True)):
            row -= new[:done, chosen] @ new[:done]
            row /= (deviation := self._deviation(self.variances[chosen]))
            for target in self._cross:
                target -= target[chosen] / deviation * row
            self.variances -= row**2
            self.variances[chosen] = -np.inf
            self._allow_for_errors()
        self._filled += len(batch)

    def _deviation(self, variances: Any) -> Array:
        """Of an observation, with its noise."""
        return np.sqrt(np.maximum(variances, 0) + self._ridge)
