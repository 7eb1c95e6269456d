"""What can be distilled, and the form in which the descent takes it."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from widelimit._util.checks import Array, real_array
from widelimit._util.errors import WidelimitError
from widelimit.data.preprocessing import ZCA, Preprocessor, Standardize
from widelimit.data.validation import same_shape
from widelimit.kernels.base import BaseKernel
from widelimit.kernels.of_network import NetworkKernel
from widelimit.networks.containers import leaves
from widelimit.networks.layers import Embedding

_MOST_NUMBERED_CLASSES = 20  # or as many as there are samples to make; more whole numbers are likely a quantity


def check_kernel(kernel: BaseKernel, shape: tuple[int, ...]) -> None:
    def checked(leaf: BaseKernel) -> BaseKernel:
        if isinstance(leaf, NetworkKernel) and any(isinstance(layer, Embedding) for layer in leaves(leaf.net)):
            raise WidelimitError("Tokens cannot be distilled, since they have no gradient. Use select to choose some.")
        if type(leaf).__call__ is not BaseKernel.__call__ and type(leaf).torch.__module__.startswith("widelimit."):
            leaf._refuse_gradients()  # what it inherits is the gradient of another function
        return leaf

    kernel._with_leaves(checked).torch(np.zeros((1, *shape)))


def check_step(step: object) -> None:
    if step is not None and type(step) not in (ZCA, Standardize):
        raise WidelimitError(f"preprocess must be ZCA() or Standardize(), which distill can undo, not {step!r:.80}.")


class Targets(NamedTuple):
    given: Array  # (n, c) values, or each sample's class by its number
    classes: int  # 0 for values
    shape: tuple[int, ...]  # of a distilled sample's

    @classmethod
    def of(cls, y: ArrayLike, count: int, size: int) -> "Targets":
        try:
            given = np.asarray(y)
        except ValueError:
            given = real_array("y", y)  # refuses it, with the cause
        if given.ndim not in (1, 2) or len(given) != count:
            raise WidelimitError(f"y must have shape ({count},) or ({count}, c), as x has, not {given.shape}.")
        if given.ndim == 1 and pd.isna(given).any():
            raise WidelimitError(f"y has no value for sample {pd.isna(given).argmax()}. Remove such samples.")
        given = pd.Series(given).infer_objects().to_numpy() if given.ndim == 1 and given.dtype == object else given
        if given.ndim == 2 or given.dtype.kind not in "biuUSO":
            return cls(real_array("y", given).astype(np.float64).reshape(count, -1), 0, given.shape[1:])
        classes, numbers = np.unique(given.astype(str) if given.dtype == object else given, return_inverse=True)
        if len(classes) < 2:
            raise WidelimitError(f"y has only one class, {classes.tolist()[0]!r}. Add samples of another.")
        if given.dtype.kind in "iu" and len(classes) > max(size, _MOST_NUMBERED_CLASSES):
            raise WidelimitError(
                f"y has {len(classes):,} different whole numbers, which as classes are more than size. If they are "
                "values, pass y.astype(float). If they are classes, pass them as text."
            )
        return cls(numbers, len(classes), (len(classes),))

    def columns(self, rows: Array) -> Array:
        """What is regressed on. Classes are centred and one-hot, as a classifier has them."""
        if not self.classes:
            return self.given[rows]
        return (self.given[rows, None] == np.arange(self.classes)) - 1 / self.classes

    @property
    def spreads(self) -> Array:
        """Of each column, and never 0."""
        if self.classes:
            return np.full(self.classes, self.classes**-0.5)
        units = np.where(self.given.any(axis=0), np.abs(self.given).max(axis=0), 1)  # keeps the squares in range
        return units * np.where(np.ptp(self.given, axis=0) > 0, (self.given / units).std(axis=0), 1)

    def drawn(self, size: int, rng: np.random.Generator) -> Array:
        """Rows to start from: one of each class in turn, or evenly by the first value's rank, and in that order."""
        order = rng.permutation(len(self.given))
        if not self.classes:
            ranked = order[np.argsort(self.given[order, 0], kind="stable")]
            return ranked[(2 * np.arange(size) + 1) * len(order) // (2 * size)]
        grouped, counts = order[np.argsort(self.given[order], kind="stable")], np.bincount(self.given)
        turns, classes = np.divmod(np.arange(size), self.classes)
        places = (np.cumsum(counts) - counts)[classes] + turns % counts[classes]
        return grouped[places[np.argsort(classes, kind="stable")]]


class Table:
    """The data as the descent sees it: a row holds a sample's preprocessed values, and then its targets."""

    def __init__(self, x: Array, step: Preprocessor | None, targets: Targets) -> None:
        if step:
            same_shape(step, x, any_size=step._takes_any_size)
        self.step, self._x, self._targets = step, x, targets
        self._unit = targets.spreads.max()  # of the targets, so that no square overflows

    def rows(self, chosen: Array) -> Array:
        x = self.step._apply(self._x[chosen]) if self.step else self._x[chosen]
        return np.hstack([x.reshape(len(x), -1), self._targets.columns(chosen) / self._unit])

    def parts(self, rows: Any) -> tuple[Any, Any]:
        """The samples and the targets, of an array or a tensor."""
        return rows[:, : self._x[0].size].reshape(-1, *self._x.shape[1:]), rows[:, self._x[0].size :]

    def spreads(self, typical: Array) -> Array:
        """Of each place in a row. All positions of a channel share one."""
        x, _ = self.parts(self.rows(typical))
        of_values = np.broadcast_to(x.reshape(-1, x.shape[-1]).std(axis=0), x.shape[1:])
        return np.append(of_values, self._targets.spreads / self._unit)

    def undone(self, rows: Array, typical: Array) -> tuple[Array, Array]:
        """The samples and the targets, in the user's units."""
        x, y = self.parts(rows)
        x = self.step._undone(x, self._x[typical]) if self.step else x.copy()
        return x, self._unit * y.reshape(len(y), *self._targets.shape)
