"""Training on each image's mirror and copies. Where the kernel allows it, the system keeps the images' own size."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from widelimit._util.checks import Array, spans, whole_number
from widelimit._util.errors import WidelimitError
from widelimit._util.progress import Progress, forwarding, tracked
from widelimit._util.ragged import Ragged
from widelimit._util.rows import plain
from widelimit.engines.tiling import copy_lower_triangle
from widelimit.kernels.algebra import CompoundKernel, KernelSum
from widelimit.kernels.base import BaseKernel
from widelimit.kernels.copies import MOST_COPIES, Averaged, windows
from widelimit.kernels.feature_form import FeatureForm, Finish, ScaledMap

_log = logging.getLogger(__name__)
_STRIPS = 8


def mirror(images: Array) -> Array:
    return images.mapped(lambda image: image[:, ::-1]) if isinstance(images, Ragged) else images[:, :, ::-1]


@dataclass(frozen=True)
class Augmentation:
    """How a model learns from mirror images, and from shifted or cropped copies."""

    # Mirrors are "folded" into the kernel, "averaged" like the copies, or "doubled": appended to the samples.
    mode: str = "none"
    copies: int = 0

    @classmethod
    def asked(cls, flips: bool, copies: int, x: Array) -> "Augmentation":
        if (copies := whole_number("augment", copies, minimum=0)) > MOST_COPIES:
            raise WidelimitError(f"augment must be at most {MOST_COPIES} copies of each image, not {copies:,}.")
        if (flips or copies) and x.ndim != 4:
            name = "flips" if flips else "augment"
            raise WidelimitError(
                f"{name} needs images of shape (n, height, width, channels), but X has shape {x.shape}."
            )
        return cls("doubled" if flips else "none", copies)

    def __str__(self) -> str:
        """What follows a number of samples."""
        copies = f"{self.copies} shifted or cropped {'copy' if self.copies == 1 else 'copies'} of each"
        return f", with {copies}" * bool(self.copies) + " and their mirrors" * (self.mode != "none")

    def folded_if_possible(self, kernel: BaseKernel, x: Array, preprocess: Callable[[Array], Array]) -> "Augmentation":
        if self.copies and len(shape := preprocess(x[:1]).shape[1:]) != 3:
            raise WidelimitError(f"augment needs images, and preprocess gives the shape {shape}. Leave one out.")
        if self.mode == "none" or isinstance(x, Ragged):  # mirroring can align two sizes in another way
            return self
        # A fitted step is what it is, so try it: on noise, which has a part in every direction.
        probe = x[:1] + np.random.default_rng(0).standard_normal((2, *x.shape[1:])) * (float(x[:16].std()) or 1)
        seen, other = preprocess(probe), preprocess(mirror(probe))
        allowed = 0 if kernel._has_dropout else 1e-7
        commutes = seen.ndim == 4 and np.abs(mirror(seen) - other).max() <= allowed * np.abs(seen).max()
        folds = commutes and kernel._ignores_mirroring(seen.shape[1:])
        _log.info("Mirror images: %s.", "folded into the kernel" if folds else "twice the samples")
        return replace(self, mode="folded" if folds else "doubled")

    @property
    def views(self) -> int:
        """The images that a sample stands for, apart from its copies."""
        return 1 if self.mode == "none" else 2

    @property
    def pairs(self) -> int:
        """The entries of a kernel without features that it takes to compare two samples."""
        return self.views * (1 + self.copies) ** 2

    @property
    def rows(self) -> int:
        """Those of the solved system, for each sample."""
        return 2 if self.mode == "doubled" else 1

    def all_views(self, x: Array) -> Array:
        if self.mode == "none":
            return x
        both = np.concatenate([plain(x), plain(mirror(x))])
        return cast(Array, Ragged(both)) if isinstance(x, Ragged) else both

    def samples(self, x: Array) -> Array:
        """Those of the solved system."""
        return self.all_views(x) if self.mode == "doubled" else x

    def kernel(self, kernel: BaseKernel) -> BaseKernel:
        """That of the solved system."""
        return self.averaged(_Folded(kernel, _OnMirrors(kernel)) if self.mode == "folded" else kernel)

    def averaged(self, kernel: BaseKernel) -> BaseKernel:
        shown = windows(self.copies)
        shown += tuple(window._replace(mirrored=True) for window in shown if self.mode == "averaged")
        return Averaged(kernel, shown) if len(shown) > 1 else kernel


@dataclass(frozen=True)
class _OnMirrors(CompoundKernel):
    """k(x, mirror x'). It is symmetric if `kernel` ignores mirroring both images."""

    kernel: BaseKernel
    _has_diagonal = False  # error bars and similarities are those of the kernel itself

    @property
    def precision(self) -> float:
        return self.kernel.precision

    def _fingerprint_from(self, parts: list[str]) -> str:
        return f"mirrored {parts[0]}"

    def _compute_matrix(self, x1: Array, x2: Array | None, progress: Progress, memory: int) -> Array:
        if x2 is not None:
            return self.kernel._matrix(x1, mirror(x2), progress, memory)
        # Strips cover one triangle, which the kernel cannot know is enough.
        result, strips = np.empty((len(x1), len(x1))), list(spans(len(x1), max(16, -(-len(x1) // _STRIPS))))
        with tracked(progress, sum(result[rows, : rows.stop].size for rows in strips)) as advance:
            for rows in strips:
                report, room = forwarding(advance, result[rows, : rows.stop].size), memory - result.nbytes
                result[rows, : rows.stop] = self.kernel._matrix(x1[rows], mirror(x1[: rows.stop]), report, room)
        copy_lower_triangle(result)
        return result


class _Folded(KernelSum):
    """k(x, x') + k(x, mirror x')."""

    _depth = 0  # the limit is for the user's own kernel

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return _Folded, (self.first, self.second)

    @property
    def precision(self) -> float:
        return self._parts[0].precision

    def _fingerprint_from(self, parts: list[str]) -> str:
        return f"folded {parts[0]}"

    @property
    def _feature_form(self) -> FeatureForm | None:
        """Mirroring an image negates some of its features, so no mirror image need be computed."""
        if (form := self._parts[0]._feature_form) is None or form.odd_from is None:
            return None
        if form.finish is None:  # the odd features cancel, and the others count twice
            return form._replace(map=ScaledMap(form.map, "folded", 2, form.odd_from))
        return form._replace(finish=partial(_finish_both, form.finish), split=form.odd_from)


def _finish_both(finish: Finish, even: Array, var1: Array, var2: Array, odd: Array) -> None:
    """An image has even + odd with another, and even − odd with the other's mirror."""
    even += odd
    odd *= -2
    odd += even
    for products in (even, odd):
        finish(products, var1, var2)
    even += odd
