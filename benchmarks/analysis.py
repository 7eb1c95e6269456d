"""Predicted learning curves and chosen samples on real data, the edge of chaos, and Lanczos against eigh."""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from measuring import print_header, print_row, time_and_memory
from sklearn.datasets import load_digits

import widelimit as wl

NTK = wl.Kernel(wl.mlp(3))
SPECTRUM_SAMPLES, SIZES, DRAWS = 2000, (50, 100, 200, 500), 40
POOL, CHOSEN, TOWARD, SEEDS, MOST_TESTED = 1000, 100, 500, 10, 3000
RIDGE_SHARE = 0.01  # of the kernel's mean diagonal


class Data(NamedTuple):
    name: str
    x: np.ndarray  # centred rows, with a mean square of 1
    y: np.ndarray  # a column, or one for each class if it `classifies`
    classifies: bool


def prepared(name: str, x: np.ndarray, y: np.ndarray, classifies: bool, by_column: bool = False) -> Data:
    x = x.reshape(len(x), -1).astype(float)
    x = (x - x.mean(0)) / (np.where(x.std(0) > 0, x.std(0), 1) if by_column else x.var(0).mean() ** 0.5)
    y = 1.0 * (y[:, None] == np.unique(y)) if classifies else y[:, None]
    return Data(name, x, y, classifies)


def data_sets(arguments: argparse.Namespace) -> Iterator[Data]:
    yield prepared("Digits", *load_digits(return_X_y=True), True)
    for name, path in (("Fashion-MNIST", arguments.fashion), ("CIFAR-10", arguments.cifar)):
        if path:
            yield prepared(name, *wl.read(path, split="test"), True)
    for path in sorted(arguments.tables.glob("*.parquet")) if arguments.tables else ():
        task, _, name = path.stem.partition("_")
        if len(frame := pd.read_parquet(path)) >= 2 * POOL:
            x, y = frame.drop(columns="target").to_numpy(), frame["target"].to_numpy()
            yield prepared(name, x, y, task == "classify", by_column=True)


def outputs(matrix: np.ndarray, cross: np.ndarray, y: np.ndarray, rows: np.ndarray, ridge: float) -> np.ndarray:
    return cross[:, rows] @ np.linalg.solve(matrix[np.ix_(rows, rows)] + ridge * np.eye(len(rows)), y[rows])


def curves(sets: list[Data]) -> None:
    """The measured fits draw on the spectrum's samples, and are tested on others."""
    print_header("Data", *(f"{size}: predicted, measured" for size in SIZES), "Largest difference")
    for data in (one for one in sets if len(one.x) >= 1.5 * SPECTRUM_SAMPLES):
        random = np.random.default_rng(0)
        seen, new = np.split(random.permutation(len(data.x))[: SPECTRUM_SAMPLES + MOST_TESTED], [SPECTRUM_SAMPLES])
        matrix, cross = NTK(data.x[seen]), NTK(data.x[new], data.x[seen])
        y, truth = (data.y[rows] - data.y[seen].mean(0) for rows in (seen, new))
        ridge, measured = RIDGE_SHARE * matrix.diagonal().mean(), []
        for size in SIZES:
            draws = (random.choice(len(seen), size, replace=False) for _ in range(DRAWS))
            measured.append(np.mean([(outputs(matrix, cross, y, rows, ridge) - truth) ** 2 for rows in draws]))
        predicted = wl.spectrum(matrix, y).learning_curve(SIZES, ridge)
        cells = (f"{one:.3g}, {other:.3g}" for one, other in zip(predicted, measured, strict=True))
        print_row(data.name, *cells, f"{max(predicted / measured - 1, key=abs):+.1%}")


def selection_errors(data: Data, kernel: object, seed: int) -> list[float]:
    """Of a random choice, of the largest variances, and of the choice toward half of the pool."""
    pool, new = np.split(np.random.default_rng(seed).permutation(len(data.x))[: POOL + MOST_TESTED], [POOL])
    x, truth = data.x[pool], data.y[new]
    ridge, errors = RIDGE_SHARE * kernel.diag(x).mean(), []
    choices = [wl.select(kernel, x, CHOSEN, ridge=ridge, toward=toward) for toward in (None, range(TOWARD))]
    for rows in (np.arange(CHOSEN), *choices):
        found = wl.KernelRegressor(kernel, ridge=ridge).fit(x[rows], data.y[pool[rows]]).predict(data.x[new])
        found = found.reshape(truth.shape)
        wrong = found.argmax(1) != truth.argmax(1)
        errors.append(100 * wrong.mean() if data.classifies else math.sqrt(np.mean((found - truth) ** 2)))
    return errors


def selections(sets: list[Data]) -> None:
    print_header("Data", "`Rbf`: random", "`select`", "`toward`", "NTK: random", "`select`", "`toward`")
    for data in sets:
        cells = []
        for kernel in (wl.Rbf(math.sqrt(data.x.shape[1])), NTK):
            random, *ours = np.transpose([selection_errors(data, kernel, seed) for seed in range(SEEDS)])
            show = ("{:.1f}%" if data.classifies else "{:.3g}").format
            cells += [show(random.mean()), *(f"{show(one.mean())} ({np.sum(one < random)})" for one in ours)]
        print_row(data.name, *cells)


def edges(sets: list[Data]) -> None:
    print_header("Activation", "b_std²", "w_std²", "Published")
    for activation, b_var, published in ((wl.Tanh(), 0.05, 1.76), (wl.Relu(), 0, 2)):
        print_row(activation, b_var, f"{wl.critical_w_std(activation, math.sqrt(b_var)) ** 2:.4f}", published)


def lanczos(sets: list[Data], size: int = 5000) -> None:
    print_header("Data", "eigh", "Lanczos", "Eigenvalues found", "Their error", "Dimension's", "Learning curve's")
    for data in (one for one in sets if len(one.x) >= size):
        matrix, y = NTK(data.x[:size]), data.y[:size]
        (exact, slow, _), (found, quick, _) = (
            time_and_memory(lambda: wl.spectrum(matrix, y, method=method))  # noqa: B023
            for method in ("eigh", "lanczos")
        )
        ridge, sizes = RIDGE_SHARE * matrix.diagonal().mean(), (50, 500, size // 2)
        ratios = (
            found.values / exact.values[: len(found.values)],
            [found.effective_dimension(ridge * more) / exact.effective_dimension(ridge * more) for more in (1, 100)],
            found.learning_curve(sizes, ridge) / exact.learning_curve(sizes, ridge),
        )
        errors = (f"{np.abs(np.subtract(ratio, 1)).max():.0e}" for ratio in ratios)
        print_row(data.name, f"{slow:.1f} s", f"{quick:.1f} s", len(found.values), *errors)


def main() -> None:
    parts = {part.__name__: part for part in (edges, curves, selections, lanczos)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion", type=Path, help="Fashion-MNIST, as `widelimit fit` reads it")
    parser.add_argument("--cifar", type=Path, help="CIFAR-10, likewise")
    parser.add_argument("--tables", type=Path, help="a folder of classify_*.parquet and regress_*.parquet")
    parser.add_argument("--only", nargs="+", help="the names of some data sets")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    sets = [data for data in data_sets(arguments) if data.name in (arguments.only or [data.name])]
    for name in arguments.parts:
        parts[name](sets)


if __name__ == "__main__":
    main()
