"""Kernels that an engine computes, tile by tile."""

from widelimit._util.checks import Array
from widelimit._util.progress import Progress
from widelimit.engines.evaluator import Evaluator
from widelimit.engines.tiling import kernel_diagonal, kernel_matrix
from widelimit.kernels.algebra import PublicKernel


class TiledKernel(PublicKernel):
    def _evaluator(self, input_shape: tuple[int, ...]) -> Evaluator:
        raise NotImplementedError

    def _prepared(self, *sets: Array) -> tuple[Evaluator, list[Array]]:
        """An engine for these samples, and the samples as it takes them."""
        return self._evaluator(sets[0].shape[1:]), list(sets)

    def _column_groups(self, x: Array, memory: int) -> list[Array]:
        return [self.transform(x)] if hasattr(self, "transform") else []  # a user's subclass may add it

    def _compute_matrix(self, x1: Array, x2: Array | None, progress: Progress, memory: int) -> Array:
        evaluator, sets = self._prepared(x1) if x2 is None else self._prepared(x1, x2)
        return kernel_matrix(evaluator, sets[0], None if x2 is None else sets[1], progress, memory)

    def _compute_diagonal(self, x: Array, progress: Progress, memory: int) -> Array:
        evaluator, (x,) = self._prepared(x)
        return kernel_diagonal(evaluator, x, progress, memory)
