"""Kernels that an engine computes, tile by tile."""

from widelimit._util.checks import Array
from widelimit._util.progress import Progress
from widelimit.engines.evaluator import Evaluator
from widelimit.engines.tiling import kernel_diagonal, kernel_matrix
from widelimit.kernels.algebra import PublicKernel


class TiledKernel(PublicKernel):
    def _evaluator(self, input_shape: tuple[int, ...]) -> Evaluator:
        raise NotImplementedError

    def _column_groups(self, x: Array, memory: int) -> list[Array]:
        return [self.transform(x)] if hasattr(self, "transform") else []  # a user's subclass may add it

    def _compute_matrix(self, x1: Array, x2: Array | None, progress: Progress, memory: int) -> Array:
        return kernel_matrix(self._evaluator(x1.shape[1:]), x1, x2, progress, memory)

    def _compute_diagonal(self, x: Array, progress: Progress, memory: int) -> Array:
        return kernel_diagonal(self._evaluator(x.shape[1:]), x, progress, memory)
