"""The kernel of a training set with its mirror images, at the size of the training set alone."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit._util.progress import Progress, forwarding, tracked
from widelimit.kernels.feature_form import FeatureForm, FeatureMap, feature_form
from widelimit.kernels.interface import OwnKernel

_STRIPS = 8


def mirror(images: Array) -> Array:
    return images[:, :, ::-1]


@dataclass(frozen=True)
class _Even:
    """The features of a folded inner product. The odd ones cancel, and the others count twice."""

    whole: FeatureMap
    count: int

    @property
    def fingerprint(self) -> str:
        return f"folded {self.whole.fingerprint}"

    def _column_blocks(self, input_shape: tuple[int, ...]) -> list[slice]:
        return [slice(0, self.count)]

    def _columns(self, x: Array, block: slice, memory: int) -> Array:
        (everything,) = self.whole._column_blocks(x.shape[1:])
        return math.sqrt(2) * self.whole._columns(x, everything, memory)[:, block]


@dataclass(frozen=True)
class Folded(OwnKernel):
    """k(x, x') + k(x, mirror x'). It is symmetric if `kernel` ignores mirroring both images."""

    kernel: Any
    mirror_term_only: bool = False

    @property
    def _terms(self) -> tuple[Any, "Folded"]:
        return self.kernel, replace(self, mirror_term_only=True)

    @property
    def fingerprint(self) -> str:
        return f"{'mirrored' if self.mirror_term_only else 'folded'} {self.kernel.fingerprint}"

    @property
    def engine(self) -> str:
        return getattr(self.kernel, "engine", "auto")

    @property
    def precision(self) -> float:
        return self.kernel.precision

    @property
    def _feature_form(self) -> FeatureForm | None:
        """Mirroring an image negates some of its features, so no mirror image need be computed."""
        if (form := feature_form(self.kernel)) is None:
            return None
        odd_from = form.map._odd_from  # type: ignore[attr-defined]
        return FeatureForm(_Even(form.map, odd_from)) if form.finish is None else form._replace(odd_from=odd_from)

    def __call__(self, x1: Array, x2: Array | None, *, progress: Progress, memory: int) -> Array:
        count, columns = len(x1), len(x1 if x2 is None else x2)
        if x2 is None:  # strips cover one triangle, which the kernel cannot know is enough
            parts = [(rows, x1[: rows.stop]) for rows in spans(count, max(16, -(-count // _STRIPS)))]
        else:
            parts = [(slice(0, count), x2)]
        plain = 0 if self.mirror_term_only else count * (count + 1) // 2 if x2 is None else count * columns
        with tracked(progress, plain + sum(len(x1[rows]) * len(others) for rows, others in parts)) as advance:

            def entries(first: Array, second: Array | None, size: int) -> Array:
                return self.kernel(first, second, progress=forwarding(advance, size), memory=max(memory // 2, 1))

            result = entries(x1, x2, plain) if plain else np.zeros((count, columns))
            for rows, others in parts:
                result[rows, : len(others)] += entries(x1[rows], mirror(others), len(x1[rows]) * len(others))
        return result if x2 is not None else np.where(np.tri(count, dtype=bool), result, result.T)
