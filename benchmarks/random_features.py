"""Accuracy against the number of Myrtle5 features on 1,280 CIFAR-10 images, beside one wide network of equal cost."""

import argparse
import resource
from pathlib import Path

import numpy as np
from measuring import print_header, print_row
from published.rows import equally_costly_width, multiplications_per_feature

import widelimit as wl

SIZES = (3200, 12_800, 51_200, 204_800, 800_000)
WIDTH, LAST_WIDTH, TRAIN, TEST = 16, 256, 1280, 1000
DOCS = Path(__file__).parent.parent / "docs"


def measure(kernel: wl.RandomFeatures, x: np.ndarray, y: np.ndarray) -> float:
    matrix = kernel(x, memory="3GB")
    model = wl.KernelClassifier("precomputed").fit(matrix[:TRAIN, :TRAIN], y[:TRAIN])
    return model.score(matrix[TRAIN:, :TRAIN], y[TRAIN:])


def run(cifar: Path) -> list[tuple[float, float]]:
    (x, y), (new, truth) = wl.read(cifar), wl.read(cifar, split="test")
    train, test = wl.subsample(y, TRAIN), wl.subsample(truth, TEST)
    x, y = wl.ZCA().fit(x).transform(np.concatenate([x[train], new[test]])), np.concatenate([y[train], truth[test]])
    print_header("Features", "Accuracy", "Width of one network of that cost", "Its accuracy")
    rows = []
    for size in SIZES:
        narrow = wl.RandomFeatures(wl.myrtle(5, width=WIDTH), size, last_width=LAST_WIDTH)
        width = equally_costly_width(5, size * multiplications_per_feature(narrow._ensemble(x.shape[1:]).body))
        many = measure(narrow, x, y)
        one = measure(wl.RandomFeatures(wl.myrtle(5, width=width), width, last_width=1), x, y)
        rows.append((many, one))
        print_row(f"{size:,}", f"{many:.1%}", f"{width:,}", f"{one:.1%}")
    return rows


def plot(rows: list[tuple[float, float]], exact: float | None, path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(6, 3.5), layout="constrained")
    labels = [f"Many networks of width {WIDTH}", "One wide network of the same cost"]
    axes.semilogx(SIZES, 100 * np.array(rows), "o-", label=labels)
    if exact:
        axes.axhline(exact, color="black", linestyle="--", label="Exact kernel")
    axes.set(xlabel="Features of the narrow networks", ylabel="Test accuracy, %")
    axes.legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar", type=Path, required=True, help="the folder of CIFAR-10's Parquet files")
    parser.add_argument("--exact", type=float, help="the exact kernel's accuracy in percent, for the plot")
    parser.add_argument("--plot", type=Path, default=DOCS / "random-features.svg")
    arguments = parser.parse_args()
    results = run(arguments.cifar)
    print(f"\nPeak resident memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB")
    plot(results, arguments.exact, arguments.plot)
