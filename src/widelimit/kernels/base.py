"""The kernel interface."""

import hashlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from widelimit._util.checks import Array, differ_only_in_size, in_order_of, of_one_shape, samples, shapes_of_pair
from widelimit._util.errors import WidelimitError, prefixed
from widelimit._util.memory import Memory, budget
from widelimit._util.progress import Progress
from widelimit._util.ragged import needs_groups, one_of_each_shape
from widelimit._util.rows import Rows
from widelimit.kernels.feature_form import FeatureForm
from widelimit.networks.settings import check_names

if TYPE_CHECKING:
    from torch import Tensor

KernelLike: TypeAlias = Callable[..., ArrayLike]  # one of our kernels, or a user's function of (x1, x2)

FLOAT64_PRECISION = 1e-14
FLOAT32_PRECISION = 1e-6


class BaseKernel:
    """All that the library may ask of a kernel. The public members check their input, and the others trust it."""

    def __call__(
        self, x1: ArrayLike, x2: ArrayLike | None = None, *, progress: Progress = None, memory: Memory = None
    ) -> Array:
        """The matrix `k(x1[i], x2[j])`.

        Args:
            x1: n1 samples, along the first axis.
            x2: n2 samples. The default is `x1`, and then only one triangle is computed.
            progress: True for a bar, or a function of `(done, total)`.
            memory: The most that the call may allocate, such as `"2GB"` or a number of bytes. The default is 80% of
                what is free.

        Returns:
            A float64 array of shape (n1, n2).
        """
        kernel, first, second = self._as_arrays(x1, x2)
        return kernel._compute_matrix(*kernel._sample_pair(first, second), progress, budget(memory))

    def diag(self, x: ArrayLike, *, progress: Progress = None, memory: Memory = None) -> Array:
        """The entries `k(x[i], x[i])`, which equal the diagonal of `k(x)`.

        Args:
            x: n samples, along the first axis.
            progress: True for a bar, or a function of `(done, total)`.
            memory: The most that the call may allocate, such as `"2GB"`.

        Returns:
            A float64 array of shape (n,).
        """
        kernel, rows, _ = self._as_arrays(x, None)
        kernel._check_samples("x", checked := samples("x", rows))
        return kernel._compute_diagonal(checked, progress, budget(memory))

    def torch(
        self, x1: Any, x2: Any = None, *, settings: Mapping[str, Any] | None = None, memory: Memory = None
    ) -> "Tensor":
        """The matrix as a PyTorch tensor that is differentiable in both inputs, also where they are equal.

        `Kernel`, `Rbf` and `Linear` have it, and so do their sums, products and multiples. Others raise an error.

        Args:
            x1: A tensor or an array of n1 samples.
            x2: One of n2 samples. The default is `x1`.
            settings: Tensors to use in the place of some of `kernel.settings`, by name, for gradients in those too.
            memory: The most that the call may allocate, such as `"2GB"`.

        Returns:
            A float64 tensor of shape (n1, n2).
        """
        return self._torch(x1, x2, settings, memory)

    @property
    def fingerprint(self) -> str:
        """Identifies the kernel as a function, whichever engine computes it."""
        return digest(repr(self))

    @property
    def precision(self) -> float:
        """The most rounding error of an entry k(x, x'), as a share of the larger of k(x, x) and k(x', x')."""
        return 1e-13

    @property
    def settings(self) -> dict[str, float]:
        """The continuous settings by name, such as `sigma`, `layers.0.w_std` or, in a sum, `first.sigma`."""
        return {}

    def _with_settings(self, values: Mapping[str, float]) -> "BaseKernel":
        """A copy in which some of `settings` have other values."""
        check_names(values, self.settings)
        return self._changed(values) if values else self

    def _changed(self, values: Mapping[str, float]) -> "BaseKernel":
        """The same, for known names. A kernel that has settings defines it."""
        raise NotImplementedError

    # What every kernel defines.

    def _compute_matrix(self, x1: Array, x2: Array | None, progress: Progress, memory: int) -> Array:
        """A new array, which counts towards `memory`. The last report of `progress` is of all the work."""
        raise NotImplementedError

    def _compute_diagonal(self, x: Array, progress: Progress, memory: int) -> Array:
        raise NotImplementedError

    # How the library calls those two.

    def _matrix(self, x1: Array, x2: Array | None, progress: Progress, memory: int) -> Array:
        """The call, for checked samples. A subclass that has replaced the public call still gets to answer."""
        if type(self).__call__ is BaseKernel.__call__:
            return self._compute_matrix(x1, x2, progress, max(memory, 1))
        return np.array(self(x1, x2, progress=progress, memory=max(memory, 1)), np.float64)  # ours to overwrite

    def _diagonal(self, x: Array, progress: Progress, memory: int) -> Array:
        """`diag`, for checked samples."""
        if type(self).diag is BaseKernel.diag:
            return self._compute_diagonal(x, progress, max(memory, 1))
        # An override need not take the options, and byte images would overflow in its arithmetic.
        taken = inspect.signature(self.diag).parameters
        options: dict[str, Any] = {"progress": progress, "memory": max(memory, 1)}
        x = x if isinstance(x, Rows) or self._takes_any_inputs else np.asarray(x, np.float64)
        return np.array(self.diag(x, **{name: options[name] for name in options.keys() & taken}), np.float64)

    def _sample_pair(self, x1: object, x2: object) -> tuple[Array, Array | None]:
        """The two inputs of a call, checked."""
        first, second = samples("x1", in_order_of(x2, x1)), None if x2 is None else samples("x2", x2)
        self._check_samples("x1", first)
        if second is not None:
            self._check_samples("x2", second)
            self._check_sizes(first, second, shapes_of_pair(first, second))
        return first, second

    def _check_sizes(self, x1: Array, x2: Array, context: str) -> None:
        """Of two sets that have each passed `_check_samples`. `context` is a sentence that states their shapes."""
        if needs_groups(x1, x2):
            with prefixed(context):
                if not (self._takes_unequal_sizes and differ_only_in_size(x1, x2)):
                    raise WidelimitError("Reshape or resize them to match.")
                self._check_together(x1, x2)

    # Capabilities. A kernel overrides those that it has, or lacks.

    _has_diagonal = True
    _computes_triangle = True  # the matrix of one set of samples costs half of its entries
    _allows_card = True  # a solver may keep its entries on a GPU
    _takes_any_inputs = False  # its samples may be whatever a PyTorch module takes, and it defines `_bundled`
    _takes_unequal_sizes = False  # its samples may be `Ragged`, and the two sets may differ in size
    _has_dropout = False  # it jumps where two samples are equal, so the last bit of their preprocessing counts

    def _torch(self, x1: Any, x2: Any, settings: Mapping[str, Any] | None, memory: Memory) -> "Tensor":
        """It checks its own input."""
        self._refuse_gradients()

    def _refuse_gradients(self) -> NoReturn:
        raise WidelimitError(
            f"{self._given!r:.80} has no gradients. Use a Kernel, Rbf or Linear, or their sums, products and multiples."
        )

    def _check_samples(self, name: str, x: Array) -> None:
        """Refuse a whole set of checked samples before any work, while they have the user's own numbers."""
        if not self._takes_unequal_sizes:
            of_one_shape(name, x, type(self).__name__)

    def _check_together(self, x1: Array, x2: Array) -> None:
        """Refuse two sets that differ only in size, and of which each has passed alone."""
        self._check_samples("the two sets together", one_of_each_shape(x1, x2))

    @property
    def _feature_form(self) -> FeatureForm | None:
        return None

    def _column_groups(self, x: Array, memory: int) -> list[Array]:
        """Arrays, perhaps sparse, whose inner products add up to it, if they are cheap enough to compute at once."""
        return []

    def _pairs_per_entry(self, example: Array) -> int:
        """The pairs of positions that go into an entry, as a rough measure of its cost."""
        return 1

    def _fingerprint_on(self, example: Array) -> str:
        """What a store files it under. A user's module is known best by what it does to a sample."""
        return self.fingerprint

    def _ignores_mirroring(self, input_shape: tuple[int, ...]) -> bool:
        """Whether k(mirror x, mirror x') = k(x, x') for all images of this shape."""
        return False

    def _bundled(self, name: str, x: object) -> Rows:
        """A module's inputs, checked."""
        raise NotImplementedError

    def _as_arrays(self, x1: Any, x2: Any) -> "tuple[BaseKernel, Any, Any]":
        """A kernel and inputs with the same matrix, where the inputs are no more than arrays."""
        return self, x1, x2

    # For kernels that are made of others.

    _depth = 0  # of the parts within parts

    @property
    def _given(self) -> KernelLike:
        """What `as_kernel` made it from."""
        return self

    def _with_leaves(self, change: "Callable[[BaseKernel], BaseKernel]") -> "BaseKernel":
        """With `change` applied to each kernel in it that has no parts."""
        return change(self)

    @property
    def _terms(self) -> "Sequence[BaseKernel]":
        """The kernels whose sum it is, if any."""
        return ()


class LearningKernel(BaseKernel):
    """It has to be fitted to samples. What it learns is named arrays, which stores and model files keep."""

    _learned: tuple[tuple[str, Array], ...]  # empty until then

    def fit(self, x: ArrayLike, *, memory: Memory = None) -> Self:
        """Learn from a seeded sample of the inputs.

        Args:
            x: The training samples, along the first axis.
            memory: The most that the call may allocate, such as `"2GB"`.

        Returns:
            A new, fitted kernel. This one stays as it is.
        """
        self._check_samples("x", checked := samples("x", x))
        return self._with(self._learn(checked[self._examples(checked)], budget(memory)))

    def _examples(self, x: Array) -> Array:
        """The rows that it learns from."""
        raise NotImplementedError

    def _learning_bytes(self, x: Array) -> int:
        raise NotImplementedError

    def _learn(self, examples: Array, memory: int) -> dict[str, Array]:
        raise NotImplementedError

    def _with(self, arrays: dict[str, Array]) -> Self:
        raise NotImplementedError


def takes_any_inputs(value: object) -> bool:
    """Of an estimator's setting, which need not be a kernel."""
    return isinstance(value, BaseKernel) and value._takes_any_inputs


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
