"""Kernels that are a function of explicit features, which cost time per sample and not per pair."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from widelimit._util.checks import Array


class FeatureMap(Protocol):
    @property
    def fingerprint(self) -> str: ...

    def _column_blocks(self, input_shape: tuple[int, ...]) -> list[slice]:
        """The runs of columns that can be computed on their own."""

    def _columns(self, x: Array, block: slice, memory: int) -> Array:
        """One block, in float32. `memory` is for the work, beyond the result."""


class FeatureForm(NamedTuple):
    """k(x, x') = finish(φ·φ', φ·φ, φ'·φ'), or just φ·φ'. `finish` overwrites its first argument."""

    map: FeatureMap
    finish: Callable[[Array, Array, Array], None] | None = None
    # If set, the kernel is k(x, x') + k(x, mirror x'), and mirroring an image negates its columns from this one on.
    odd_from: int | None = None


def feature_form(kernel: object) -> FeatureForm | None:
    return getattr(kernel, "_feature_form", None)
