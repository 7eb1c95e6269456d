"""The rows of the published CIFAR-10 tables, and how each is fitted."""

import itertools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

import widelimit as wl
from widelimit.features.ensemble import plain_copies
from widelimit.kernels.augmentation import Augmentation, mirror

BLOCKS, RATE, MOST_STEPS = 8, 1.0, 8192
SMALL_NETWORKS_EPS = 1e-4


class Row(NamedTuple):
    title: str
    depth: int
    published: dict[int, str]  # accuracy, by the number of training images
    method: str = "ridge"  # or "boosting", "small" or "wide"
    activation: Any = wl.Relu()
    flips: bool = False


RFF = wl.NormalizedRff()
ROWS = {
    "exact5": Row("Exact Myrtle5", 5, {1280: "61.9 ± 0.7"}),
    "exact7": Row("Exact Myrtle7", 7, {50_000: "86.6"}),
    "exact10": Row("Exact Myrtle10", 10, {1280: "64.4 ± 0.5", 50_000: "87.5"}),
    "rff": Row("Myrtle10, `NormalizedRff`, ridge", 10, {50_000: "88.2"}, "ridge", RFF),
    "rff-boosting": Row("Myrtle10, `NormalizedRff`, boosting", 10, {50_000: "88.0"}, "boosting", RFF),
    "flips": Row("Myrtle10, `NormalizedRff`, flips, ridge", 10, {50_000: "89.8"}, "ridge", RFF, flips=True),
    "flips-boosting": Row(
        "Myrtle10, `NormalizedRff`, flips, boosting", 10, {50_000: "89.5"}, "boosting", RFF, flips=True
    ),
    "small5": Row("Small `pyramid(5)` networks", 5, {1280: "64.2 ± 0.3"}, "small"),
    "small7": Row("Small `pyramid(7)` networks", 7, {1280: "65.3 ± 0.8", 50_000: "85.1"}, "small"),
    "small10": Row("Small `pyramid(10)` networks", 10, {1280: "66.6 ± 0.8", 50_000: "86.1"}, "small"),
    "wide10": Row("One wide Myrtle10 of the same cost", 10, {50_000: "at most 80"}, "wide"),
}


@dataclass
class Draw:
    """Seeded subsets of one data set."""

    x: np.ndarray
    y: np.ndarray
    train: np.ndarray
    seed: int
    whitenings: dict[tuple[bool, bool], wl.ZCA] = field(default_factory=dict)

    def whitening(self, row: Row) -> wl.ZCA:
        """It needs no labels, so it sees the whole training split. Rows with and without flips share one."""
        key = mirrors, finite = row.activation == RFF, row.method in ("small", "wide")
        if key not in self.whitenings:
            step = wl.ZCA(eps=SMALL_NETWORKS_EPS) if finite else wl.ZCA()
            self.whitenings[key] = step.fit(np.concatenate([self.x, mirror(self.x)]) if mirrors else self.x)
        return self.whitenings[key]


def multiplications_per_feature(net: wl.Serial) -> float:
    """On one 32×32 image, with every convolution summed directly."""
    copies = plain_copies(net, (32, 32, 3), 0)
    sizes = (math.prod(window.size * window.outputs for window in spec.windows) for spec in copies.weighted)
    total = sum(size * spec.channels * spec.layer.width for size, spec in zip(sizes, copies.weighted, strict=True))
    return total / copies.columns_per_copy


def equally_costly_width(depth: int, multiplications: float) -> int:
    def cost(width: int) -> float:
        return width * multiplications_per_feature(wl.Serial(*wl.myrtle(depth, width=width).layers[:-1]))

    return next(width for width in itertools.count(2, 2) if cost(width) >= multiplications)


def kernel_of(row: Row, features: int, engine: str, seed: int) -> tuple[Any, str]:
    """The kernel, and what the row's title leaves out."""
    if row.method == "small":
        return wl.SmallNetworks(wl.pyramid(row.depth), features, seed=seed), f"{features:,} features"
    if row.method == "wide":
        wide = equally_costly_width(row.depth, features * multiplications_per_feature(wl.pyramid(row.depth)))
        return wl.RandomFeatures(wl.myrtle(row.depth, width=wide), wide, seed=seed, last_width=1), f"width {wide:,}"
    return wl.Kernel(wl.myrtle(row.depth, activation=row.activation), kind="nngp", engine=engine), ""


def leave_one_out(model: wl.KernelClassifier) -> float | None:
    """The accuracy on the training images, if the ridge search has seen them all."""
    assert model._held_out
    rows, outputs = model._held_out.rows, model._held_out.outputs
    return float(np.mean(outputs.argmax(axis=1) == model.class_numbers_)) if len(rows) == len(model.support_) else None


def boosting(samples: int, steps: int, seed: int) -> wl.Boosting:
    return wl.Boosting(max(1, samples // BLOCKS), steps=steps, rate=RATE, tol=0, seed=seed)


def validated_steps(gram: wl.Gram, y: np.ndarray, seed: int) -> int:
    """The steps double for as long as the squared error falls on a fifth of the samples, which is not fitted."""
    validation = wl.subsample(y, len(y) // 5, seed=seed)
    train = np.setdiff1d(np.arange(len(y)), validation)
    matrix, cross = gram.block(train, train), gram.block(validation, train)
    one_hot = (y[:, None] == np.unique(y)).astype(float)

    def error(steps: int) -> float:
        model = wl.KernelRegressor("precomputed", ridge=0, solver=boosting(len(train), steps, seed))
        return float(np.mean(np.square(model.fit(matrix, one_hot[train]).predict(cross) - one_hot[validation])))

    steps, best = BLOCKS, error(BLOCKS)
    while steps < MOST_STEPS and (found := error(2 * steps)) < best:
        steps, best = 2 * steps, found
    return steps


def boosted(model: wl.KernelClassifier, draw: Draw, progress: Callable[[int, int], None]) -> str:
    """Fit with no ridge and a fixed rate."""
    x, y = draw.x[draw.train], draw.y[draw.train]
    kernel = Augmentation("folded" if model.flips else "none").kernel(model.kernel)  # whose entries the model stores
    placement = {name: getattr(model, name) for name in ("preprocess", "store", "client", "memory")}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # stopping early is the method
        steps = validated_steps(wl.gram(kernel, x, **placement).compute(progress=progress), y, draw.seed)
        model.set_params(ridge=0, solver=boosting(len(y), steps, draw.seed)).fit(x, y, progress=progress)
    return f"{steps:,} steps"
