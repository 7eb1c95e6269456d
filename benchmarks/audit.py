"""How well `widelimit audit` ranks labels that were changed at random, and finds planted copies."""

import argparse
import io
import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from measuring import print_header, print_row
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

import widelimit as wl
from widelimit.auto.auditing import find_duplicates

CLASSES = ("classify_segmentation", "classify_vehicle", "classify_australian")
NUMBERS = ("regress_housing", "regress_airfoil")
CHANGED, PLANTED, PICTURES = 0.1, 0.05, 2000


def table(folder: Path, name: str) -> tuple[pd.DataFrame, Any]:
    x, y = wl.read(folder / f"{name}.parquet")
    return pd.DataFrame(x), y


def ranked(x: Any, y: Any, classifies: bool, flags: list[str], seed: int) -> tuple[float, float, float, float]:
    """The command's AUC, the changed share of as many first rows, the share of those it corrects, and its seconds."""
    rng, noisy = np.random.default_rng(seed), y.copy()
    changed = rng.permutation(len(y)) < round(CHANGED * len(y))
    for row in np.flatnonzero(changed):  # another class, or another row's number
        noisy[row] = rng.choice(np.setdiff1d(y, y[row]) if classifies else y[y != y[row]])
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(x, pd.DataFrame):
            x.assign(target=noisy).to_parquet(path := Path(folder, "data.parquet"))
        else:
            np.savez(path := Path(folder, "data.npz"), x=x, y=noisy)
        command = [sys.executable, "-m", "widelimit", "audit", path, "--task", "classify" if classifies else "regress"]
        start = time.perf_counter()
        text = subprocess.run([*command, *flags], capture_output=True, text=True, check=True).stdout
    listed, seconds = pd.read_csv(io.StringIO(text), dtype={"suggestion": str}), time.perf_counter() - start
    wrong, corrected = changed[listed["row"]], listed["suggestion"] == y[listed["row"]].astype(str)
    return roc_auc_score(wrong, listed["score"]), wrong[: wrong.sum()].mean(), corrected[wrong].mean(), seconds


def labels(arguments: argparse.Namespace) -> None:
    def cases(store: str) -> Iterator[tuple[str, Any, Any, bool, list[str]]]:
        yield "digits", *load_digits(return_X_y=True), True, []
        for name in (*CLASSES, *NUMBERS) if arguments.tables else ():
            yield name, *table(arguments.tables, name), name in CLASSES, []
        if arguments.cifar:
            x, y = wl.read(arguments.cifar)
            rows = wl.subsample(y, PICTURES)
            yield "CIFAR-10", x[rows], y[rows], True, ["--backbone", "facebook/dinov2-small", "--store", store]

    print_header("Data", "Samples", "AUC", "Lowest", "Changed among the first tenth", "Corrected", "First run")
    with tempfile.TemporaryDirectory() as store:  # the backbone then sees each picture once
        for name, x, y, classifies, flags in cases(arguments.store or store):
            draws = np.array([ranked(x, y, classifies, flags, seed) for seed in range(arguments.draws)])
            auc, first, corrected, _ = draws.mean(axis=0)
            figures = f"{auc:.4f}", f"{draws[:, 0].min():.4f}", f"{first:.0%}", f"{corrected:.0%}" * classifies
            print_row(name, f"{len(y):,}", *figures, f"{draws[0, 3]:.0f} s")


def compressed(pixels: Any, quality: int) -> Any:
    Image.fromarray(pixels.squeeze()).save(file := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(file)).reshape(pixels.shape)


def rescaled(pixels: Any, factor: float) -> Any:
    """There and back, as a reader would bring it to the others' size."""
    picture = Image.fromarray(pixels.squeeze())
    other = picture.resize((round(factor * picture.width), round(factor * picture.height)))
    return np.asarray(other.resize(picture.size, Image.Resampling.BILINEAR)).reshape(pixels.shape)


def jittered(x: pd.DataFrame, rows: Any, share: float) -> pd.DataFrame:
    """Each number moves by about that share of its column's deviation. Columns of few values stay."""
    varied = [name for name, column in x.items() if column.dtype.kind in "if" and column.nunique() > 20]
    noise = share * x[varied].std().to_numpy() * np.random.default_rng(0).standard_normal((len(rows), len(varied)))
    return x.iloc[rows].assign(**dict((x.iloc[rows][varied] + noise).items()))


def print_copies(name: str, x: Any, changes: list[Callable[[Any], Any]]) -> None:
    def found(samples: Any) -> Any:
        return find_duplicates(wl.AutoRegressor(net="mlp"), samples, np.arange(len(samples)))

    start, clean = time.perf_counter(), found(x)
    seconds, shares = time.perf_counter() - start, []
    rows = np.random.default_rng(0).permutation(len(x))[: round(PLANTED * len(x))]
    for change in changes:
        joined = pd.concat([x, change(rows)]) if isinstance(x, pd.DataFrame) else np.concatenate([x, change(rows)])
        sets = found(joined).sets
        shares.append(f"{np.mean(sets[rows] == sets[len(x) :]):.0%}")
    near = np.count_nonzero((clean.partners >= 0) & ~clean.exact)
    print_row(name, f"{len(x):,}", f"{clean.exact.sum():,}", f"{near:,}", *shares, f"{seconds:.1f} s")


def copies(arguments: argparse.Namespace) -> None:
    edits = {f"JPEG {quality}": partial(compressed, quality=quality) for quality in (90, 50)}
    edits |= {"Twice the size": partial(rescaled, factor=2), "Half the size": partial(rescaled, factor=0.5)}
    edits["Moved by a pixel"] = partial(np.roll, shift=1, axis=1)
    print_header("Pictures", "Samples", "Exact", "Near", *edits, "Time")
    for name, path in (("CIFAR-10", arguments.cifar), ("Fashion-MNIST", arguments.fashion)):
        if path:
            x = np.asarray(wl.read(path, split="test")[0])
            print_copies(name, x, [lambda rows, x=x, edit=edit: list(map(edit, x[rows])) for edit in edits.values()])
    shares = (0.001, 0.01, 0.05)
    print_header("Table", "Samples", "Exact", "Near", *(f"Noise of {share:.1%}" for share in shares), "Time")
    for path in sorted(arguments.tables.glob("*.parquet")) if arguments.tables else ():
        frame = table(path.parent, path.stem)[0]
        print_copies(path.stem, frame, [partial(jittered, frame, share=share) for share in shares])
    for count, columns in ((20_000, 2), (200_000, 10)):
        frame = pd.DataFrame(np.random.default_rng(1).standard_normal((count, columns))).rename(columns="x{}".format)
        print_copies(f"{columns} normal columns", frame, [partial(jittered, frame, share=share) for share in shares])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=("labels", "copies"), default=["labels", "copies"])
    parser.add_argument("--cifar", type=Path, help="CIFAR-10, as `widelimit fit` reads it")
    parser.add_argument("--fashion", type=Path, help="Fashion-MNIST")
    parser.add_argument("--tables", type=Path, help="a folder of the tables of `make bench-tables`")
    parser.add_argument("--store", help="a folder that keeps the backbone's features for the next run")
    parser.add_argument("--draws", type=int, default=3)
    arguments = parser.parse_args()
    logging.getLogger("widelimit").setLevel(logging.ERROR)
    for part in arguments.parts:
        {"labels": labels, "copies": copies}[part](arguments)


if __name__ == "__main__":
    main()
