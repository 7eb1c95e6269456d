"""Repeat the published CIFAR-10 tables. The same command resumes, and skips the rows that it has finished."""

import argparse
import itertools
import json
import platform
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from published.page import Result, plot_curves, tables, with_tables
from published.rows import BLOCKS, ROWS, Draw, boosted, kernel_of, leave_one_out

import widelimit as wl
from widelimit._util.atomic import replacing
from widelimit._util.hashing import data_hash, json_hash

RESULTS = Path(__file__).with_name("published") / "results.json"
PAGE = Path(__file__).parent.parent / "docs" / "published-results.md"


def read_json(path: Path, default: Any) -> Any:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else default


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


class Clock:
    """A progress callback that keeps a row's seconds in the store, so that they add up over interrupted runs."""

    def __init__(self, path: Path) -> None:
        self._path, self._before = path, read_json(path, 0.0)
        self._start = self._saved = time.monotonic()

    @property
    def seconds(self) -> float:
        return self._before + time.monotonic() - self._start

    def __call__(self, done: int, total: int) -> None:
        if time.monotonic() - self._saved > 15:
            self.save()
            print(f"{self._path.stem}: {self.seconds / 60:.1f} min, and {done / total:.0%} of this stage", flush=True)

    def save(self) -> None:
        self._saved = time.monotonic()
        write_text(self._path, json.dumps(self.seconds))


def measure(key: Result, draw: Draw, new: np.ndarray, truth: np.ndarray, flags: argparse.Namespace) -> Result:
    row = ROWS[key["row"]]
    kernel, detail = kernel_of(row, key["features"], flags.engine, draw.seed)
    placement = {"store": flags.store, "client": flags.scheduler, "memory": flags.memory}
    model = wl.KernelClassifier(kernel, preprocess=draw.whitening(row), flips=row.flips, **placement)
    clock = Clock(flags.store / "seconds" / f"{'-'.join(map(str, key.values()))}.json")
    try:
        if row.method == "boosting":
            detail = boosted(model, draw, clock)
        else:
            x = draw.x[draw.train]
            if row.method == "small" and key["features"] >= len(x):  # one pass over the features serves both matrices
                train, test = (wl.gram(kernel, rows, x, preprocess=model.preprocess, **placement) for rows in (x, new))
                train.compute(test, progress=clock)
                del train, test
            model.fit(x, draw.y[draw.train], progress=clock)
        accuracy = float(np.mean(model.predict(new, progress=clock) == truth))
    finally:
        clock.save()
    figures = {"accuracy": accuracy, "seconds": round(clock.seconds), "ridge": model.ridge_, "detail": detail}
    figures["leave_one_out"] = None if row.method == "boosting" else leave_one_out(model)
    return key | figures | {"widelimit": wl.__version__, "machine": flags.machine}


def read_results(path: Path) -> list[Result]:
    try:
        return read_json(path, [])
    except (OSError, ValueError) as error:
        raise wl.WidelimitError(f"{path} is not a file of results: {error}.") from None


def run(flags: argparse.Namespace) -> None:
    (x, y), (new, truth) = wl.read(flags.cifar), wl.read(flags.cifar, split="test")
    if y is None or truth is None:
        raise wl.WidelimitError(f"{flags.cifar} has no labels.")
    data = {"data": json_hash([data_hash(x), y.tolist(), data_hash(new), truth.tolist()]), "test_split": len(truth)}
    if any(result.get("data", data["data"]) != data["data"] for result in read_results(flags.results)):
        raise wl.WidelimitError(f"{flags.results} holds results on other images or labels. Give another --results.")
    whitenings: dict[tuple[bool, bool], wl.ZCA] = {}
    for seed in range(flags.repeats):
        train, test = wl.subsample(y, flags.train, seed=seed), wl.subsample(truth, flags.test, seed=seed)
        draw = Draw(x, y, train, seed, whitenings)
        for name, size in itertools.product(flags.rows, sorted(flags.features)):
            features = size if ROWS[name].method in ("small", "wide") else None
            key = {"row": name, "train": len(train), "test": len(test), "features": features, "seed": seed}
            if not any(key.items() <= result.items() for result in read_results(flags.results)):
                result = measure(key, draw, new[test], truth[test], flags) | data
                write_text(flags.results, json.dumps([*read_results(flags.results), result], indent=1) + "\n")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar", type=Path, help="CIFAR-10, as `widelimit fit` reads it; without it, only print")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--train", type=int, default=1280, help="training images")
    parser.add_argument("--test", type=int, default=1000, help="test images")
    parser.add_argument("--repeats", type=int, default=1, help="draws of both, with the seeds 0, 1, ...")
    parser.add_argument("--features", type=int, nargs="+", default=[400_000], help="of the small networks")
    parser.add_argument("--store", type=Path, default=Path("build/published"))
    parser.add_argument("--results", type=Path, default=Path("build/published.json"))
    parser.add_argument("--manual", action="store_true", help="add to the manual's results, and write its tables")
    parser.add_argument("--machine", default=platform.machine(), help="a description to record")
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--scheduler")
    parser.add_argument("--memory")
    flags = parser.parse_args(arguments)
    flags.results = RESULTS if flags.manual else flags.results
    for name, least in (("train", 2 * BLOCKS), ("test", 1), ("repeats", 1), ("features", 1)):
        if np.min(getattr(flags, name)) < least:
            parser.error(f"--{name} must be at least {least}.")
    try:
        results = read_results(flags.results)
        if flags.cifar:
            run(flags)
        elif not results:
            parser.error("Say where the images are, with --cifar.")
    except wl.WidelimitError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        parser.exit(130, "\nStopped. The same command resumes.\n")
    finally:
        if flags.manual:
            write_text(PAGE, with_tables(PAGE, read_results(RESULTS)))
            plot_curves(read_results(RESULTS), PAGE.with_name("small-networks.svg"))
    print(tables(read_results(flags.results)))


if __name__ == "__main__":
    main()
