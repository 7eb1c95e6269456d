"""`widelimit demo`."""

import numpy as np
from sklearn.datasets import load_digits

import widelimit as wl
from widelimit.cli.output import Outcome, say, score_text
from widelimit.estimators.scores import accuracy_score


def run_demo() -> Outcome:
    digits = load_digits()
    x, y = digits.images[..., None], digits.target
    train = np.isin(np.arange(len(y)), wl.subsample(y, len(y) * 3 // 4))
    say(f"Fitting the exact Myrtle5 NNGP to {train.sum():,} handwritten digits of 8×8 pixels.")
    model = wl.KernelClassifier(wl.Kernel(wl.myrtle(5), kind="nngp"), preprocess=wl.Standardize())
    model.fit(x[train], y[train], progress=True)
    say(f"Classifying {(~train).sum():,} held-out digits.")
    score = accuracy_score(y[~train], model.predict(x[~train], progress=True))
    return Outcome([score_text(score)], score)
