"""The accuracy of the automatic classifier from a few images, on several draws, beside its own held-out estimate."""

import argparse
import itertools
import logging
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from measuring import print_header, print_row

import widelimit as wl

MODELS: dict[str, dict[str, Any]] = {
    "default": {},
    "exact": {"net": "myrtle5"},
    "patches": {"patches": True},
    "mlp": {"net": "mlp"},
    "dinov2": {"backbone": "facebook/dinov2-small"},
    "resnet": {"backbone": "microsoft/resnet-50"},
}


def trial(model: Any, fitted: tuple[Any, Any], scored: tuple[Any, Any]) -> tuple[float, ...]:
    """The accuracy, its estimate and that one's error, whether it mirrored, and the processor's seconds for the fit."""
    start = time.process_time()
    estimate, seconds = model.fit(*fitted).held_out_, time.process_time() - start
    return model.score(*scored), estimate["accuracy"], estimate["standard_error"], model.flips_ != "none", seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="an image set, as `widelimit fit` reads it")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["default", "exact"])
    parser.add_argument("--counts", nargs="+", type=int, default=[200], help="of images, in the classes' proportions")
    parser.add_argument("--augment", nargs="+", type=int, default=[0])
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--scored", type=int, default=1000, help="the number of images that are scored")
    parser.add_argument("--test", action="store_true", help="score the test split, and not other training images")
    arguments = parser.parse_args()
    logging.getLogger("widelimit").setLevel(logging.ERROR)

    x, y = wl.read(arguments.data)
    new, truth = wl.read(arguments.data, split="test") if arguments.test else (x, y)
    rows = wl.subsample(truth, arguments.scored)
    pool = np.arange(len(y)) if arguments.test else np.delete(np.arange(len(y)), rows)
    print_header("Model", "Copies", "Images", "Accuracy", "Range", "Estimate", "Within two errors", "Mirrored", "Fit")
    with tempfile.TemporaryDirectory() as store:  # a backbone then sees the scored images once
        for name, copies, count in itertools.product(arguments.models, arguments.augment, arguments.counts):
            settings = MODELS[name] | {"augment": copies, "store": store if "backbone" in MODELS[name] else None}
            draws = (pool[wl.subsample(y[pool], count, seed=seed)] for seed in range(arguments.draws))
            trials = [trial(wl.AutoClassifier(**settings), (x[at], y[at]), (new[rows], truth[rows])) for at in draws]
            scores, estimates, errors, mirrored, seconds = np.transpose(trials)
            held = np.sum(np.abs(scores - estimates) <= 2 * errors)
            figures = f"{scores.mean():.1%}", f"{100 * scores.min():.1f} to {100 * scores.max():.1f}"
            own = f"{estimates.mean():.1%} ± {100 * errors.mean():.1f}", f"{held} of {len(trials)}"
            print_row(name, copies, count, *figures, *own, int(mirrored.sum()), f"{seconds.max():.0f} s")


if __name__ == "__main__":
    main()
