"""The solvers on Fashion-MNIST: beside scikit-learn's KernelRidge, or (--full) on all 60,000 images.

The images are Debian's package dataset-fashion-mnist, or the same four files from Zalando Research.
"""

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from measuring import in_new_process, print_header, print_row, time_and_memory
from sklearn.kernel_ridge import KernelRidge

import widelimit as wl

SOLVERS = {
    "default": None,
    "Cholesky": wl.Cholesky(),
    "ConjugateGradient": wl.ConjugateGradient(),
    "Boosting": wl.Boosting(),
    "GradientFlow": wl.GradientFlow(),
}


def images(folder: Path, split: str, count: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    pixels, labels = wl.read(folder, split=split)
    assert labels is not None
    return pixels.reshape(-1, 784)[:count] / 255, labels[:count]


def kernel_ridge(x: np.ndarray, y: np.ndarray, sigma: float, ridge: float) -> KernelRidge:
    return KernelRidge(alpha=ridge, kernel="rbf", gamma=0.5 / sigma**2).fit(x, np.eye(10)[y] - 0.1)


def tuned_for_kernel_ridge(folder: Path) -> tuple[float, float]:
    """The sigma and ridge with its best accuracy on 5,000 held-out training images, after fitting 5,000 others."""
    x, y = images(folder, "train", 10_000)

    def accuracy(setting: tuple[float, float]) -> float:
        return float(np.mean(kernel_ridge(x[:5000], y[:5000], *setting).predict(x[5000:]).argmax(1) == y[5000:]))

    return max(((sigma, ridge) for sigma in (4, 5.5, 7.5, 10) for ridge in (0.01, 0.03, 0.1, 0.3)), key=accuracy)


def measure(folder: Path, name: str, count: int, sigma: float, ridge: float) -> tuple[float, int, float]:
    (x, y), (new, truth) = images(folder, "train", count), images(folder, "test")
    if name == "KernelRidge":
        peer, seconds, memory = time_and_memory(lambda: kernel_ridge(x, y, sigma, ridge))
        return seconds, memory, float(np.mean(peer.predict(new).argmax(1) == truth))
    model = wl.KernelClassifier(wl.Rbf(sigma), ridge=ridge, solver=SOLVERS[name], fit_intercept=False)
    _, seconds, memory = time_and_memory(lambda: model.fit(x, y))
    return seconds, memory, model.score(new, truth)


def beside_kernel_ridge(folder: Path, sizes: list[int]) -> None:
    sigma, ridge = tuned_for_kernel_ridge(folder)
    print(f"sigma {sigma}, ridge {ridge}. Each cell: the fit's time, its peak memory, test accuracy.")
    print_header("Solver", *(f"{size:,} images" for size in sizes), "Time grows as")
    for name in ("KernelRidge", *SOLVERS):
        runs = [in_new_process(measure, folder, name, size, sigma, ridge) for size in sizes]
        power = np.polyfit(np.log(sizes), [math.log(run[0]) for run in runs], 1)[0] if len(sizes) > 1 else math.nan
        print_row(name, *(f"{s:.1f} s, {m / 1e9:.2f} GB, {a:.2%}" for s, m, a in runs), f"N^{power:.2f}")


def measure_full(folder: Path, name: str, store: str) -> tuple[Any, ...]:
    (x, y), (new, truth) = images(folder, "train"), images(folder, "test")
    model = wl.KernelClassifier(solver=SOLVERS[name], preprocess=wl.Standardize(), store=store, memory="8GB")
    accuracy, seconds, memory = time_and_memory(lambda: model.fit(x, y, progress=True).score(new, truth))
    figures = f"{seconds / 60:.1f} min", f"{memory / 1e9:.1f} GB", f"{model.ridge_:.2g}", f"{model.residual_:.0e}"
    return name, *figures, f"{accuracy:.2%}"


def on_everything(folder: Path) -> None:
    print_header("Solver", "Fit and predict", "Peak memory", "Ridge", "Residual", "Test accuracy")
    for name in ("ConjugateGradient", "Boosting"):
        with tempfile.TemporaryDirectory() as store:  # 20 GB; each solver starts with it empty
            print_row(*in_new_process(measure_full, folder, name, store))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--sizes", type=int, nargs="+", default=[2000, 5000, 10_000, 20_000])
    parser.add_argument("--full", action="store_true", help="the fully connected NTK on all 60,000 images, in 8 GB")
    arguments = parser.parse_args()
    if not arguments.data.is_dir():
        parser.error(f"{arguments.data} is missing. Install dataset-fashion-mnist, or name the folder with --data.")
    if arguments.full:
        on_everything(arguments.data)
    else:
        beside_kernel_ridge(arguments.data, arguments.sizes)


if __name__ == "__main__":
    main()
