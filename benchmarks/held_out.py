"""How often the automatic estimators' held-out score is within two of its standard errors of the score on new data."""

import argparse
import logging
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from measuring import print_header, print_row
from sklearn.datasets import load_digits
from tables import tables

import widelimit as wl

Random = np.random.Generator
Source = Callable[[Random], tuple[Any, np.ndarray]]  # shuffled samples, of which the first are fitted
NEW_SAMPLES, NEW_IMAGES, TABLE_ROWS = 5000, 1500, 100


class Task(NamedTuple):
    name: str
    model: Any
    count: int
    source: Source


def drawn(columns: int, target: Callable[[np.ndarray, Random], np.ndarray], spoiled: float = 0) -> Source:
    """Standard normal columns. A share of the cells is `spoiled` by a slip of the decimal point."""

    def source(random: Random) -> tuple[np.ndarray, np.ndarray]:
        x = random.standard_normal((NEW_SAMPLES, columns))
        return slipped(x, spoiled, random), target(x, random)

    return source


def slipped(values: np.ndarray, share: float, random: Random) -> np.ndarray:
    return np.where(random.random(values.shape) < share, 100 * values, values)


def shuffled(x: Any, y: np.ndarray, most: int = NEW_SAMPLES, signal: bool = True) -> Source:
    def source(random: Random) -> tuple[Any, np.ndarray]:
        rows = random.permutation(len(y))[:most]
        return x.iloc[rows] if isinstance(x, pd.DataFrame) else x[rows], y[rows] if signal else y[: len(rows)]

    return source


def evenly(x: np.ndarray, y: np.ndarray, count: int) -> Source:
    """The first `count` samples keep the classes' proportions exactly, as those that `--limit` draws do."""

    def source(random: Random) -> tuple[np.ndarray, np.ndarray]:
        fitted = wl.subsample(y, count, seed=int(random.integers(2**31)))
        rows = np.concatenate([fitted, random.permutation(np.delete(np.arange(len(y)), fitted))])[:NEW_IMAGES]
        return x[rows], y[rows]

    return source


def smooth(x: np.ndarray, random: Random) -> np.ndarray:
    return np.sin(x[:, 0]) + x[:, 1] + 0.2 * random.standard_normal(len(x))


def synthetic_tasks() -> Iterator[Task]:
    for name, count, source in (
        ("Smooth function", 200, drawn(4, smooth)),
        ("Smooth function, 1% of cells × 100", 200, drawn(4, smooth, 0.01)),
        ("Smooth function, 3% of targets × 100", 200, drawn(4, lambda x, r: slipped(smooth(x, r) + 5, 0.03, r))),
        ("Smooth function of 2 columns in 50", 80, drawn(50, smooth)),
        ("Noise with Student's tails", 150, drawn(4, lambda x, r: x[:, 0] + r.standard_t(4, len(x)))),
        ("No signal, numbers", 100, drawn(10, lambda x, r: r.standard_normal(len(x)))),
    ):
        yield Task(name, wl.AutoRegressor(), count, source)
    for name, count, source in (
        ("No signal, three equal classes", 120, drawn(4, lambda x, r: np.arange(len(x)) % 3)),
        ("No signal, 100 columns", 60, drawn(100, lambda x, r: r.integers(2, size=len(x)))),
        ("Two classes, 1% of cells × 100", 150, drawn(4, lambda x, r: smooth(x, r) > 0, 0.01)),
        ("One class in ten", 150, drawn(4, lambda x, r: smooth(x, r) > 1.55)),
    ):
        yield Task(name, wl.AutoClassifier(), count, source)


def table_tasks() -> Iterator[Task]:
    for name, classify, x, y in tables(Path(__file__).with_name("tables.txt")):
        if len(y) > 5 * TABLE_ROWS:  # or the score on new data would be as uncertain as the estimate
            yield Task(name, wl.AutoClassifier() if classify else wl.AutoRegressor(), TABLE_ROWS, shuffled(x, y))


def image_tasks(cifar: Path | None) -> Iterator[Task]:
    x, y = load_digits().images, load_digits().target
    glaring = slipped(np.ones((len(x), 1, 1)), 0.03, np.random.default_rng(0)) * x
    yield Task("Digits as images", wl.AutoClassifier(), 60, shuffled(x, y))
    yield Task("Digits, 3% of images × 100", wl.AutoClassifier(), 150, shuffled(glaring, y))
    yield Task("Digits, no signal", wl.AutoClassifier(), 100, shuffled(x, y, signal=False))
    yield Task("Digits, their value", wl.AutoRegressor(), 100, shuffled(x, y))
    if cifar:
        x, y = wl.read(cifar, split="test")
        exact = partial(wl.AutoClassifier, net="myrtle5")
        yield Task("CIFAR-10, 16×16", exact(size=16), 100, shuffled(x, y, NEW_IMAGES))
        yield Task("CIFAR-10, 16×16, equal classes", exact(size=16), 100, evenly(x, y, 100))
        yield Task("CIFAR-10, 12×12, flips", exact(size=12, flips=True), 150, shuffled(x, y, NEW_IMAGES))
        patches = wl.AutoClassifier(size=16, patches=True, width=64)
        yield Task("CIFAR-10, 16×16, patches", patches, 100, shuffled(x, y, NEW_IMAGES))


def trial(task: Task, seed: int) -> tuple[float, float, float]:
    """The estimate, its standard error, and the score on new data."""
    x, y = task.source(np.random.default_rng(seed))
    model = task.model.fit(x[: task.count], y[: task.count])
    predicted, truth, own = model.predict(x[task.count :]), y[task.count :], model.held_out_
    if "accuracy" in own:
        return own["accuracy"], own["standard_error"], np.mean(predicted == truth)
    return own["rmse"], own["standard_error"], np.sqrt(np.mean((predicted - truth) ** 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar", type=Path, help="CIFAR-10, as `widelimit fit` reads it, for four more tasks")
    parser.add_argument("--draws", type=int, default=10, help="of each task's samples")
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.getLogger("widelimit").setLevel(logging.ERROR)
    print_header("Task", "Samples", "Estimate", "Its error", "On new data", "Within two errors")
    within = []
    for task in (*synthetic_tasks(), *table_tasks(), *image_tasks(arguments.cifar)):
        trials = np.array([trial(task, arguments.first_seed + draw) for draw in range(arguments.draws)])
        estimates, errors, scores = trials.T
        within.append(np.abs(estimates - scores) <= 2 * errors)
        show = "{:.1%}".format if isinstance(task.model, wl.AutoClassifier) else "{:.3g}".format
        print_row(task.name, task.count, *map(show, trials.mean(axis=0)), f"{within[-1].sum()} of {arguments.draws}")
    print_row(f"All {len(within)} tasks", "", "", "", "", f"{np.mean(within):.1%}")


if __name__ == "__main__":
    main()
