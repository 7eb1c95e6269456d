"""`tune=True` against scikit-learn's Gaussian process, and against a grid of a network's w_std and b_std."""

import argparse
import itertools
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from measuring import best_seconds, print_header, print_row
from sklearn.datasets import make_friedman1
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from sklearn.preprocessing import scale

import widelimit as wl

SAMPLES, GRID_SAMPLES, NEW_SAMPLES = 2000, 500, 1000
POOR_STARTS = (0.3, 100.0)  # for sigma
GRID = list(itertools.product(np.geomspace(0.3, 5, 10), np.geomspace(0.01, 5, 10)))
NETWORKS = {"NTK, ReLU": (wl.Relu(), "ntk"), "NNGP, Erf": (wl.Erf(), "nngp")}


def tables(paths: list[Path]) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """With standardized columns and targets."""
    if not paths:
        yield "Friedman 1", *map(scale, make_friedman1(SAMPLES + NEW_SAMPLES, noise=1, random_state=0))
    for path in paths:
        frame = pd.read_parquet(path).astype(float)
        yield path.stem, scale(frame.drop(columns="target")), scale(frame["target"])


def against_scikit_learn(name: str, x: np.ndarray, y: np.ndarray, rounds: int) -> None:
    for start in POOR_STARTS:
        ours = wl.KernelRegressor(wl.Rbf(start), ridge=1, tune=True, fit_intercept=False)
        peer = GaussianProcessRegressor(ConstantKernel() * RBF(start) + WhiteKernel())
        fits = {model: lambda model=model: model.fit(x[:SAMPLES], y[:SAMPLES]) for model in (ours, peer)}
        seconds = best_seconds(fits, rounds, rest=0.2)
        likelihoods = f"{ours.log_marginal_likelihood_:.4f}", f"{peer.log_marginal_likelihood_value_:.4f}"
        times = f"{seconds[ours]:.1f} s", f"{seconds[peer]:.1f} s", f"{seconds[peer] / seconds[ours]:.1f}×"
        print_row(name, f"{start:g}", *likelihoods, *times)


def against_grid(name: str, x: np.ndarray, y: np.ndarray) -> None:
    """Each point of the grid gets its best ridge, which is all that there is to tune in a precomputed matrix."""
    (x, new), (y, truth) = (np.split(part[: GRID_SAMPLES + NEW_SAMPLES], [GRID_SAMPLES]) for part in (x, y))

    def kernel(activation: Any, kind: str, w_std: float = 0.3, b_std: float = 0.01) -> wl.Kernel:
        return wl.Kernel(wl.mlp(2, activation=activation, w_std=w_std, b_std=b_std), kind=kind)

    for title, network in NETWORKS.items():
        kernel(*network)(x)  # compiles
        began = time.perf_counter()
        ours = wl.KernelRegressor(kernel(*network), tune=True).fit(x, y)
        middle = time.perf_counter()
        kernels = [kernel(*network, *point) for point in GRID]
        fits = ((one, wl.KernelRegressor("precomputed", tune=True).fit(one(x), y)) for one in kernels)
        best, model = max(fits, key=lambda pair: pair[1].log_marginal_likelihood_)
        times = f"{middle - began:.1f} s", f"{time.perf_counter() - middle:.1f} s"
        errors = (np.sqrt(np.mean((found - truth) ** 2)) for found in (ours.predict(new), model.predict(best(new, x))))
        likelihoods = (f"{one.log_marginal_likelihood_:.3f}" for one in (ours, model))
        print_row(name, title, *likelihoods, *(f"{error:.4f}" for error in errors), *times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", type=Path, help="Parquet files of numbers, with a column `target`")
    parser.add_argument("--only", choices=["rbf", "networks"])
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    if options.only != "networks":
        print_header("Table", "First σ", "Log likelihood", "scikit-learn's", "Time", "scikit-learn's", "Speed-up")
        for table in tables(options.tables):
            against_scikit_learn(*table, options.rounds)
    if options.only != "rbf":
        print_header("Table", "Kernel", "Log likelihood", "Grid's", "Test RMSE", "Grid's", "Time", "Grid's")
        for table in tables(options.tables):
            against_grid(*table)


if __name__ == "__main__":
    main()
