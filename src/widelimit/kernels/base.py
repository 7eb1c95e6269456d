"""What all of widelimit's own kernels share: checked inputs, tiles, progress and a fingerprint."""

import hashlib

from numpy.typing import ArrayLike

from widelimit._util.checks import Array, sample_pair, samples
from widelimit._util.memory import Memory
from widelimit._util.progress import Progress
from widelimit.engines.tiling import Evaluator, kernel_diagonal, kernel_matrix
from widelimit.kernels.interface import OwnKernel


class TiledKernel(OwnKernel):
    def __call__(
        self, x1: ArrayLike, x2: ArrayLike | None = None, *, progress: Progress = None, memory: Memory = None
    ) -> Array:
        """The float64 matrix k(x1[i], x2[j]). Without `x2` it is k(x1, x1), and one triangle is computed."""
        first, second = sample_pair(x1, x2)
        return kernel_matrix(self._evaluator(first.shape[1:]), first, second, progress, memory)

    def diag(self, x: ArrayLike, *, progress: Progress = None, memory: Memory = None) -> Array:
        """The entries k(x[i], x[i]), which equal the diagonal of k(x)."""
        checked = samples("x", x)
        return kernel_diagonal(self._evaluator(checked.shape[1:]), checked, progress, memory)

    @property
    def fingerprint(self) -> str:
        """Identifies the kernel as a function, whichever engine computes it."""
        return hashlib.sha256(self._identity().encode()).hexdigest()

    @property
    def precision(self) -> float:
        """The most rounding error of an entry k(x, x'), as a share of the larger of k(x, x) and k(x', x')."""
        return 1e-13

    def _identity(self) -> str:
        return repr(self)

    def _evaluator(self, input_shape: tuple[int, ...]) -> Evaluator:
        raise NotImplementedError

    def _ignores_mirroring(self, input_shape: tuple[int, ...]) -> bool:
        """Whether k(mirror x, mirror x') = k(x, x') for all images of this shape."""
        return False
