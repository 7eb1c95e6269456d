"""Training on each image and its mirror. If the kernel allows it, they fold into a system of the images' own size."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit._util.errors import WidelimitError
from widelimit._util.progress import Progress, forwarding, tracked
from widelimit.kernels.base import BaseKernel, Combination, CompoundKernel
from widelimit.kernels.feature_form import FeatureForm, FeatureMap

_log = logging.getLogger(__name__)
_STRIPS = 8


def mirror(images: Array) -> Array:
    return images[:, :, ::-1]


@dataclass(frozen=True)
class Flips:
    """How a model learns from mirror images."""

    mode: str = "none"  # or "folded" into the kernel, or "doubled": appended to the samples, which is always right

    @classmethod
    def asked(cls, wanted: bool, x: Array) -> "Flips":
        if wanted and x.ndim != 4:
            raise WidelimitError(
                f"flips needs images of shape (n, height, width, channels), but X has shape {x.shape}."
            )
        return cls("doubled" if wanted else "none")

    def folded_if_possible(self, kernel: BaseKernel, x: Array, preprocess: Callable[[Array], Array]) -> "Flips":
        if self.mode == "none":
            return self
        # A fitted step is what it is, so try it: on noise, which has a part in every direction.
        probe = x[:1] + np.random.default_rng(0).standard_normal((2, *x.shape[1:])) * (float(x[:16].std()) or 1)
        plain, other = preprocess(probe), preprocess(mirror(probe))
        commutes = plain.ndim == 4 and np.abs(mirror(plain) - other).max() <= 1e-7 * np.abs(plain).max()
        folds = commutes and kernel._ignores_mirroring(plain.shape[1:])
        _log.info("Mirror images: %s.", "folded into the kernel" if folds else "twice the samples")
        return Flips("folded" if folds else "doubled")

    @property
    def views(self) -> int:
        """The images that a sample stands for."""
        return 1 if self.mode == "none" else 2

    @property
    def rows(self) -> int:
        """Those of the solved system, for each sample."""
        return 2 if self.mode == "doubled" else 1

    def all_views(self, x: Array) -> Array:
        return x if self.mode == "none" else np.concatenate([x, mirror(x)])

    def samples(self, x: Array) -> Array:
        """Those of the solved system."""
        return self.all_views(x) if self.mode == "doubled" else x

    def kernel(self, kernel: BaseKernel) -> BaseKernel:
        """That of the solved system."""
        return Folded(kernel) if self.mode == "folded" else kernel


@dataclass(frozen=True)
class _OnMirrors(CompoundKernel):
    """k(x, mirror x'). It is symmetric if `kernel` ignores mirroring both images."""

    kernel: BaseKernel
    _has_diagonal = False  # error bars and similarities are those of the kernel itself

    @property
    def precision(self) -> float:
        return self.kernel.precision

    def _formula(self, parts: list[str]) -> str:
        return f"mirrored {parts}"

    def _compute_matrix(self, x1: Array, x2: Array | None, progress: Progress, memory: int) -> Array:
        if x2 is not None:
            return self.kernel._matrix(x1, mirror(x2), progress, memory)
        # Strips cover one triangle, which the kernel cannot know is enough.
        result, strips = np.empty((len(x1), len(x1))), list(spans(len(x1), max(16, -(-len(x1) // _STRIPS))))
        with tracked(progress, sum(result[rows, : rows.stop].size for rows in strips)) as advance:
            for rows in strips:
                strip, corner = result[rows, : rows.stop], result[rows, rows]
                report = forwarding(advance, strip.size)
                strip[:] = self.kernel._matrix(x1[rows], mirror(x1[: rows.stop]), report, memory - result.nbytes)
                corner[:] = np.where(np.tri(len(corner), dtype=bool), corner, corner.T)
                result[: rows.start, rows] = strip[:, : rows.start].T
        return result


class Folded(_OnMirrors, Combination):
    """k(x, x') + k(x, mirror x')."""

    _operation, _compute_matrix = np.add, Combination._compute_matrix

    @property
    def _operands(self) -> Sequence[BaseKernel]:
        return self.kernel, _OnMirrors(self.kernel)

    _terms = _operands

    def _fingerprint_from(self, parts: list[str]) -> str:
        return f"folded {parts[0]}"

    @property
    def _feature_form(self) -> FeatureForm | None:
        """Mirroring an image negates some of its features, so no mirror image need be computed."""
        if (form := self.kernel._feature_form) is None or (odd_from := form.map._odd_from) is None:
            return None
        return form._replace(odd_from=odd_from) if form.finish else form._replace(map=_Even(form.map, odd_from))


@dataclass(frozen=True)
class _Even:
    """The features of a folded inner product. The odd ones cancel, and the others count twice."""

    whole: FeatureMap
    _odd_from: int

    @property
    def fingerprint(self) -> str:
        return f"folded {self.whole.fingerprint}"

    def _column_blocks(self, input_shape: tuple[int, ...]) -> list[slice]:
        return [slice(0, self._odd_from)]

    def _columns(self, x: Array, block: slice, memory: int) -> Array:
        (everything,) = self.whole._column_blocks(x.shape[1:])
        return math.sqrt(2) * self.whole._columns(x, everything, memory)[:, block]
