"""The command line's cache of factored matrices: it saves the work, and nothing in it can change a number."""

import errno
import io
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import widelimit as wl
from widelimit.cli.app import app
from widelimit.estimators.base import KernelModel
from widelimit.estimators.factor_cache import FactorCache

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((70, 3))
Y, WEIGHTS = np.sin(X[:, 0]) + RANDOM.normal(0, 0.1, len(X)), RANDOM.uniform(0.5, 2, len(X))
NEW = np.vstack([X[:2], X[2:4] + 1e-3, RANDOM.standard_normal((2, 3)), 30 * X[:2]])  # on, near, among and far from X
FIT = "fit train.npz --net mlp --ridge 0.01 --preprocess none -o model.wl"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("widelimit.cli.fitting.FactorCache", partial(FactorCache, Path("cache"), fewest_rows=50))
    monkeypatch.setattr("widelimit.solvers.cholesky._LARGEST_TILE", 24)  # tiles of unequal size
    np.savez("train.npz", x=X, y=Y)
    np.save("new.npy", NEW)


@pytest.fixture
def matrices(monkeypatch):
    """It gets an item whenever a model makes its training matrix."""
    made, original = [], KernelModel._regression
    monkeypatch.setattr(KernelModel, "_regression", lambda *given: made.append(1) or original(*given))
    return made


def run(command):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def entries():
    return sorted(Path("cache").glob("*.factor"))


def check_prediction(flags=""):
    """Against the formula of a Gaussian process with a flat prior on its mean."""
    result, model = run(f"predict model.wl new.npy {flags}"), wl.load("model.wl")
    model = getattr(model, "estimator_", model)
    prepared = model.preprocess_.transform if model.preprocess_ else np.asarray
    kernel, x, new = model.kernel_, prepared(model.x_train_), prepared(NEW)
    inverse, cross = np.linalg.inv(kernel(x) + np.diag(model.ridge_ / model.weights_)), kernel(x, new)
    variance = kernel.diag(new) - np.sum(cross * (inverse @ cross), axis=0) + model.ridge_
    variance += model.fit_intercept * (1 - inverse.sum(axis=0) @ cross) ** 2 / inverse.sum()
    np.testing.assert_allclose(pd.read_csv(io.StringIO(result.stdout))["std"], model.scale_ * variance**0.5, 1e-7)
    return result


@pytest.mark.parametrize("flags", ["", "--solver cg", "--preprocess standard"])
def test_the_first_prediction_after_a_fit_needs_no_training_matrix(flags, matrices, monkeypatch):
    monkeypatch.setattr("widelimit.estimators.kernel_models.LARGEST_AUTOMATIC_CHOLESKY", 0)  # as for many rows
    run(f"{FIT} {flags}")
    check_prediction()
    assert len(matrices) == len(entries()) == 1
    assert Path("cache").stat().st_mode & 0o077 == 0


def test_models_that_differ_in_anything_but_their_targets_share_no_factor(matrices):
    def model(x=X, y=Y, weights=None, **settings):
        return wl.KernelRegressor(**{"kernel": wl.Rbf(1.0), "ridge": 0.01} | settings).fit(x, y, weights)

    moved = X.copy()
    moved[-1, -1] += 0.1
    others = [model(moved), model(weights=WEIGHTS), model(ridge=0.02), model(kernel=wl.Rbf(2.0))]
    others += [model(fit_intercept=False), *(model(preprocess=wl.Standardize().fit(x)) for x in (X, 2 * X))]
    for count, each in [*enumerate([model(), *others], 1), (8, model(y=-Y))]:
        wl.save(each, "model.wl")
        check_prediction()
        made = len(matrices)
        check_prediction()
        assert (len(matrices), len(entries())) == (made, count)


DAMAGE = {
    "empty": lambda contents: b"",
    "only its checksum": lambda contents: contents[:16],
    "cut inside a number": lambda contents: contents[:-3],
    "longer": lambda contents: contents + bytes(8),
    "one bit": lambda contents: contents[:5006] + bytes([contents[5006] ^ 1]) + contents[5007:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_factor_is_made_again(damage, matrices):
    run(FIT)
    (entry,) = entries()
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    check_prediction()
    check_prediction()
    assert len(matrices) == 2


def test_a_factor_under_the_name_of_another_is_not_used():
    run(f"{FIT} --ridge 1")
    (other,) = entries()
    run(FIT)
    other.replace(*set(entries()) - {other})
    check_prediction()


def _full(descriptor):
    raise OSError(errno.ENOSPC, "No space left on device")


OBSTACLES = {
    "a file in its place": lambda patch: Path("cache").touch(),
    "read-only": lambda patch: patch.setattr(os, "access", lambda path, mode: "cache" not in Path(path).parts),
    "nearly full": lambda patch: patch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 40_000})),
    "full while writing": lambda patch: patch.setattr(os, "fsync", _full),
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_a_cache_that_cannot_be_written_only_gives_a_note(obstacle, monkeypatch):
    run(f"{FIT} --no-cache")
    OBSTACLES[obstacle](monkeypatch)
    assert "cannot be cached" in check_prediction().stderr
    assert not list(Path().glob("cache/*"))


def test_no_cache_neither_writes_nor_reads(matrices):
    run(f"{FIT} --no-cache")
    check_prediction("--no-cache")
    assert not Path("cache").exists()
    check_prediction()
    check_prediction("--no-cache")
    assert len(matrices) == 4


@pytest.mark.parametrize("flags", ["--limit 40", "--features 100", "--time 10", "--dry-run", "--task classify"])
def test_fits_that_have_no_use_for_a_factor_cache_none(flags):
    np.savez("train.npz", x=X, y=np.round(Y))
    run(f"{FIT} --task regress {flags}")
    assert not entries()


def test_those_used_longest_ago_make_room():
    cache, keys, numbers = FactorCache(Path("cache"), most_bytes=2500), [digit * 32 for digit in "0123"], np.ones(100)
    for second, key in enumerate(keys[:3]):
        cache.write(key, [numbers])
        os.utime(f"cache/{key}.factor", (second, second))
    Path("cache/mine.factor").write_bytes(bytes(5000))
    np.testing.assert_array_equal(cache.read(keys[0], 1000), numbers)
    assert cache.read(keys[1], 500) is None  # too large for the memory
    cache.write(keys[3], [numbers])
    cache.write(keys[1], [numbers] * 4)  # too large for the cache
    assert [path.stem for path in entries()] == [keys[0], keys[2], keys[3], "mine"]


def test_predict_imports_nothing_that_only_other_work_needs():
    code = "import sys, widelimit.cli.predicting; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "widelimit.saving" in loaded
    assert not {"sklearn.impute", "sklearn.metrics", "xlsxwriter", "widelimit.views.reporting", "torch"} & set(loaded)
