"""`widelimit predict` of one row with its standard deviation, against importing the libraries that it stands on."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import best_seconds, print_header, print_row

ROWS = 10_000
IMPORTS = "import numpy, pandas, sklearn"


def synthetic_table() -> pd.DataFrame:
    random = np.random.default_rng(0)
    x = random.standard_normal((ROWS + 1, 20))
    town = random.integers(0, 5, len(x))
    target = np.sin(x[:, 0]) + x[:, 1] * x[:, 2] + town / 2 + random.normal(0, 0.1, len(x))
    return pd.DataFrame(x).add_prefix("x").assign(town=np.array(list("ABCDE"))[town], target=target)


def measure(name: str, table: pd.DataFrame) -> None:
    """In a cache of its own, which holds only what the fit has left."""
    with tempfile.TemporaryDirectory() as place:
        folder = Path(place)
        table[:ROWS].to_csv(folder / "train.csv", index=False)
        table[ROWS : ROWS + 1].to_csv(folder / "new.csv", index=False)
        environment = os.environ | {"WIDELIMIT_CACHE": str(folder / "cache")}

        def python(*arguments: object) -> str:
            command = [sys.executable, *map(str, arguments)]
            return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout

        widelimit, model, stds = partial(python, "-m", "widelimit"), folder / "model.wl", []

        def predict(*flags: str) -> None:
            stds.append(float(widelimit("predict", model, folder / "new.csv", *flags).split()[1].split(",")[1]))

        widelimit("fit", folder / "train.csv", "--target", "target", "--task", "regress", "-o", model)
        once = best_seconds({"first": predict, "uncached": partial(predict, "--no-cache")}, 1)
        best = best_seconds({"imports": partial(python, "-c", IMPORTS), "later": predict}, 3)
        times = (f"{each:.2f} s, {each / best['imports']:.2f}×" for each in (once["first"], best["later"]))
        sizes = (sum(path.stat().st_size for path in paths) for paths in ([model], folder.glob("cache/factors/*")))
        print_row(
            name,
            f"{best['imports']:.2f} s",
            *times,
            f"{once['uncached']:.1f} s",
            f"{np.ptp(stds) / stds[0]:.0e}",
            *(f"{size / 1e6:,.1f} MB" for size in sizes),
        )


def run() -> None:
    times = f"`{IMPORTS}`", "First `predict` after `fit`", "Later ones", "With `--no-cache`"
    print_header(f"Table of {ROWS:,} rows", *times, "Relative difference in `std`", "Model file", "Cache")
    measure("20 numbers and a category", synthetic_table())
