"""The kernel of a training set with its mirror images, at the size of the training set alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from widelimit.core.checks import Array, spans
from widelimit.core.kernel import OwnKernel
from widelimit.core.progress import Progress, forwarding, tracked

_STRIPS = 8


def mirror(images: Array) -> Array:
    return images[:, :, ::-1]


@dataclass(frozen=True)
class Folded(OwnKernel):
    """k(x, x') + k(x, mirror x'). It is symmetric if `kernel` ignores mirroring both images."""

    kernel: Any

    @property
    def fingerprint(self) -> str:
        return f"folded {self.kernel.fingerprint}"

    @property
    def precision(self) -> float:
        return self.kernel.precision

    def __call__(self, x1: Array, x2: Array | None, *, progress: Progress, memory: int) -> Array:
        count = len(x1)
        if x2 is None:  # strips cover one triangle, which the kernel cannot know is enough
            parts = [(rows, x1[: rows.stop]) for rows in spans(count, max(16, -(-count // _STRIPS)))]
        else:
            parts = [(slice(0, count), x2)]
        plain = count * (count + 1) // 2 if x2 is None else count * len(x2)
        with tracked(progress, plain + sum(len(x1[rows]) * len(others) for rows, others in parts)) as advance:

            def entries(first: Array, second: Array | None, size: int) -> Array:
                return self.kernel(first, second, progress=forwarding(advance, size), memory=max(memory // 2, 1))

            result = entries(x1, x2, plain)
            for rows, others in parts:
                result[rows, : len(others)] += entries(x1[rows], mirror(others), len(x1[rows]) * len(others))
        return result if x2 is not None else np.where(np.tri(count, dtype=bool), result, result.T)
