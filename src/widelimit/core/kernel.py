"""What the estimators need from a kernel. Users can write their own."""

from typing import Protocol, runtime_checkable

from numpy.typing import ArrayLike

from widelimit.core.checks import Array

FLOAT64_PRECISION = 1e-14


@runtime_checkable
class KernelFunction(Protocol):
    def __call__(self, x1: ArrayLike, x2: ArrayLike | None = None) -> Array:
        """The (n1, n2) matrix of entries."""

    def diag(self, x: ArrayLike) -> Array:
        """The (n,) entries k(x, x)."""

    @property
    def fingerprint(self) -> str:
        """Text that is equal for two kernels only if they are the same function."""

    @property
    def precision(self) -> float:
        """The rounding error of an entry, as a share of the largest entry."""
