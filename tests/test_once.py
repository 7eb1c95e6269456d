"""On its way through a fit, the input is checked, preprocessed and hashed once."""

import sys
from collections import Counter

import numpy as np
import pytest
from typer.testing import CliRunner

import widelimit as wl
from widelimit._util import checks, hashing
from widelimit.cli.app import app
from widelimit.matrices import samples

COUNT = 60
IMAGES, LABELS = np.random.default_rng(0).random((COUNT, 4, 4, 1)), np.arange(COUNT) % 3
KERNEL = wl.Kernel(wl.Serial(wl.Flatten(), wl.Dense(9), wl.Relu(), wl.Dense(1)))


@pytest.fixture
def passes(monkeypatch, tmp_path):
    """How often each job has been done on every sample. A few, as examples and probes, make no pass."""
    monkeypatch.chdir(tmp_path)
    rows = Counter()

    def counting(job, original, place):
        def counted(*arguments):
            x = arguments[place]
            if x.shape[1:] == IMAGES.shape[1:] and sys._getframe(1).f_code.co_name != "check_unchanged":
                raw = x.min() >= 0  # preprocessing centres them
                rows[job if raw else f"{job} after preprocessing"] += len(x)
            return original(*arguments)

        return counted

    for job, original, place in (
        ("check", checks._check_finite, 1),
        ("hash", hashing.data_hash, 0),
        ("hash each", samples._row_hashes, 0),
    ):
        for module in [module for name, module in sys.modules.items() if name.startswith("widelimit.")]:
            if vars(module).get(original.__name__) is original:
                monkeypatch.setattr(module, original.__name__, counting(job, original, place))
    for step in (wl.ZCA, wl.Standardize):
        monkeypatch.setattr(step, "_apply", counting("preprocess", step._apply, 1))
    return lambda: {job: count // COUNT for job, count in rows.items() if count >= COUNT}


ONCE = {"check": 1, "hash": 1, "hash each": 1, "preprocess": 1, "check after preprocessing": 1}


@pytest.mark.parametrize("store", [None, "kept"])
@pytest.mark.parametrize(
    "model",
    [
        wl.KernelRegressor(KERNEL, preprocess=wl.ZCA()),
        wl.KernelClassifier(2 * KERNEL + wl.Rbf(1), preprocess=wl.Standardize()),
        wl.KernelRegressor(wl.RandomFeatures(KERNEL.net, 9), preprocess=wl.ZCA()),
        wl.AutoRegressor(net="mlp"),
        wl.AutoClassifier(net="mlp", features=99, preprocess="zca"),
    ],
)
def test_an_estimator(passes, model, store):
    model.set_params(store=store).fit(IMAGES, LABELS)
    assert passes() == ONCE


@pytest.mark.parametrize("store", ["", "--store kept"])
def test_the_command_line(passes, store):
    np.savez("images.npz", x=IMAGES, y=LABELS)
    result = CliRunner().invoke(app, f"fit images.npz --net mlp --preprocess zca -o model.wl {store}".split())
    assert result.exit_code == 0
    assert passes() == ONCE | {"check": 2}  # the reader's own check comes before the fit, and names the file


def test_without_preprocessing_or_a_store_only_equal_samples_are_looked_for(passes):
    wl.KernelClassifier(KERNEL).fit(IMAGES, LABELS)
    assert passes() == {"check": 1, "hash each": 1}


def test_samples_too_large_to_copy_share_their_hash_with_the_store(passes):
    model = wl.KernelRegressor(wl.Linear(), ridge=1, store="kept", memory=3.9 * IMAGES.nbytes).fit(IMAGES, LABELS)
    assert model.x_train_ is IMAGES
    assert passes() == {"check": 1, "hash": 1, "hash each": 1}


def test_mirror_images_that_join_the_samples_are_treated_once_too(passes):
    model = wl.KernelClassifier(lambda a, b: a[:, 0, 0] @ b[:, 0, 0].T, preprocess=wl.ZCA(), flips=True)
    assert model.fit(IMAGES, LABELS).flips_ == "doubled"
    assert passes() == dict.fromkeys(ONCE, 2) | {"check": 1}
