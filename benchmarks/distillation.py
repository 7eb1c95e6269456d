"""The test accuracy of distilled images, from the command's defaults, beside that of as many real ones."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import print_header, print_row

import widelimit as wl


def command(*words: object) -> dict:
    line = [sys.executable, "-m", "widelimit", *map(str, words), "--json"]
    return json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)


def cpu_minutes() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) / 60


def real_accuracies(data: Path, model: wl.AutoClassifier, draws: int) -> list[float]:
    """With the distilled model's kernel, whitening and ridge."""
    (x, y), (new, truth) = wl.read(data), wl.read(data, split="test")
    real = wl.KernelClassifier(model.kernel_, ridge=model.ridge_, fit_intercept=False, preprocess=model.preprocess_)
    drawn = (wl.subsample(y, len(model.dual_coef_), seed=seed) for seed in range(draws))
    return [real.fit(x[rows], y[rows]).score(new, truth) for rows in drawn]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="CIFAR-10, or other small images, as `widelimit fit` reads them")
    parser.add_argument("--per-class", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--draws", type=int, default=3, help="of real images")
    arguments, passed_on = parser.parse_known_args()
    print_header("Images", "Steps", "Minutes", "CPU minutes", "Held out", "Test", "Test, from real images")
    for count in arguments.per_class:
        with tempfile.TemporaryDirectory() as folder:
            before = cpu_minutes()
            made = command("distill", arguments.data, "--per-class", count, "-o", f"{folder}/small.npz", *passed_on)
            times = f"{made['seconds'] / 60:.1f}", f"{cpu_minutes() - before:.1f}"
            scores = made["held_out"], command("evaluate", made["model"], arguments.data)
            real = np.array(real_accuracies(arguments.data, wl.load(made["model"]), arguments.draws))
        accuracies = (f"{one['accuracy']:.1%} ± {100 * one['standard_error']:.1f}" for one in scores)
        print_row(made["n"], made["steps"], *times, *accuracies, f"{real.min():.1%} to {real.max():.1%}")


if __name__ == "__main__":
    main()
