"""A store never loses finished work, and never returns a wrong entry."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from counting import CountingKernel

import widelimit as wl
from widelimit.matrices import on_disk

X = np.random.default_rng(0).standard_normal((120, 5))
IMAGES = np.random.default_rng(0).standard_normal((60, 6, 6, 2))
EXPECTED = CountingKernel()(X, X)
FIXTURES = Path(__file__).parent / "fixtures"


def stored(store, x=X, kernel=None, **options):
    """The matrix, and the entries that had to be computed for it."""
    kernel = kernel or CountingKernel()
    return np.asarray(wl.gram(kernel, x, store=store, **options)), kernel.entries


def child(store, script, **environment):
    prelude = "import os, sys, numpy as np, widelimit as wl\nfrom test_store import *\nstore = sys.argv[1]\n"
    path = os.pathsep.join(str(Path(file).parent) for file in (__file__, wl.__path__[0]))
    environment = {**os.environ, "PYTHONPATH": path, **environment}
    return subprocess.Popen([sys.executable, "-c", prelude + script, str(store)], env=environment, stdout=-1, text=True)


def test_a_second_run_computes_nothing_whatever_its_memory_or_dtype(tmp_path):
    x = X.astype(np.float32)
    first, _ = stored(tmp_path, x)
    again, entries = stored(tmp_path, x.astype(float), memory="1MB")
    assert np.array_equal(first, again)
    assert entries == 0


def test_other_data_kernels_and_preprocessing_never_get_stale_entries(tmp_path):
    changed = X.copy()
    changed[77, 3] += 1e-3
    jobs = [(wl.Rbf(2), X, None), (wl.Rbf(2), changed, None), (wl.Rbf(2), X[::-1], None), (wl.Rbf(3), X, None)]
    jobs += [(wl.Rbf(2), X, step) for step in (wl.ZCA(), wl.ZCA(eps=1), wl.ZCA().fit(X[:50]), wl.Standardize())]
    for kernel, x, step in jobs * 2:
        expected = np.asarray(wl.gram(kernel, x, preprocess=step))
        np.testing.assert_allclose(
            np.asarray(wl.gram(kernel, x, preprocess=step, store=tmp_path)), expected, atol=1e-13
        )
    assert len(list(tmp_path.glob("*/manifest.json"))) == len(jobs)


def test_the_first_fit_of_the_preprocessing_is_kept(tmp_path):
    first, _ = stored(tmp_path, preprocess=wl.ZCA())
    elsewhere = wl.ZCA().fit(X)
    elsewhere.gains_ = elsewhere.gains_ * (1 + 1e-13)  # as on another machine
    next(tmp_path.glob("*/0-24_0-24.tile")).unlink()
    again, entries = stored(tmp_path, preprocess=elsewhere)
    assert np.array_equal(first, again)
    assert entries < 2 * 24 * 24


@pytest.mark.parametrize("damage", ["flip", "cut", "empty", "swap", "precision"])
def test_a_damaged_tile_is_computed_again(tmp_path, damage):
    stored(tmp_path)
    tile, other = next(tmp_path.glob("*/24-48_0-24.tile")), next(tmp_path.glob("*/48-72_0-24.tile"))
    good = tile.read_bytes()
    bad = {"flip": good[:99] + bytes([good[99] ^ 1]) + good[100:], "cut": good[:-8], "empty": b""}
    tile.write_bytes((bad | {"swap": other.read_bytes(), "precision": good[:8] + bytes(8) + good[16:]})[damage])
    matrix, entries = stored(tmp_path)
    assert np.array_equal(matrix, EXPECTED)
    assert 24 * 24 <= entries < 2 * 24 * 24
    assert tile.read_bytes() == good


def test_a_damaged_manifest_or_preprocessing_file_is_replaced_and_a_newer_one_refused(tmp_path):
    first, _ = stored(tmp_path, preprocess=wl.ZCA())
    manifest = next(tmp_path.glob("*/manifest.json"))
    newer = json.dumps(json.loads(manifest.read_text()) | {"version": 2})
    for path in (manifest, next(tmp_path.glob("preprocessing/*"))):
        path.write_bytes(path.read_bytes()[:50])
    again, entries = stored(tmp_path, preprocess=wl.ZCA())
    assert np.array_equal(first, again)
    assert entries == 0
    manifest.write_text(newer)
    with pytest.raises(wl.FileFormatError, match="Upgrade"):
        stored(tmp_path, preprocess=wl.ZCA())


def test_the_reference_engine_replaces_coarser_tiles_and_the_cpu_engine_keeps_finer_ones(tmp_path):
    cpu, reference = (wl.Kernel(wl.myrtle(5), kind="nngp", engine=engine) for engine in ("cpu", "reference"))
    x = IMAGES[:12]
    coarse = wl.gram(cpu, x, store=tmp_path).compute()
    assert coarse.precision == cpu.precision
    exact = np.asarray(wl.gram(reference, x, store=tmp_path))
    np.testing.assert_allclose(exact, reference(x), rtol=1e-13)
    assert np.array_equal(np.asarray(coarse), exact)
    assert coarse.precision == reference.precision
    next(tmp_path.glob("*/*.tile")).unlink()
    assert coarse.compute().precision == cpu.precision


@pytest.mark.parametrize("shape", [(120, None), (120, 7), (1, 120), (13, None), (11, 11)])
def test_progress_counts_only_what_is_on_disk_in_steps_of_a_tenth(tmp_path, shape):
    seen = []

    def check(done, total):
        assert sum(path.stat().st_size for path in tmp_path.rglob("*.tile")) >= 8 * done
        seen.append(Fraction(done, total))

    wl.gram(wl.Rbf(2), X[: shape[0]], shape[1] and X[::-1][: shape[1]], store=tmp_path).compute(progress=check)
    assert seen[-1] == 1
    assert np.diff(seen).max() <= Fraction(1, 10)


def test_a_slow_kernel_is_saved_in_parts_that_survive_an_interruption(tmp_path, monkeypatch):
    monkeypatch.setattr(on_disk, "_SECONDS_PER_SAVE", 0)  # every entry is then a part
    x, tile_entries = X[:50], 10 * 11 // 2

    def interrupt(done, total):
        if done == tile_entries - 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        wl.gram(CountingKernel(), x, store=tmp_path).compute(progress=interrupt)
    assert not list(tmp_path.glob("*/*.tile"))
    monkeypatch.undo()
    matrix, entries = stored(tmp_path, x)
    assert np.array_equal(matrix, EXPECTED[:50, :50])
    assert entries < stored(tmp_path / "fresh", x)[1] - 50
    assert not list(tmp_path.glob("*/parts/*"))


def myrtle_matrix(store):
    return np.asarray(wl.gram(wl.Kernel(wl.myrtle(5)), IMAGES, preprocess=wl.Standardize(), store=store))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return myrtle_matrix(tmp_path_factory.mktemp("unbroken"))


@pytest.mark.parametrize("moment", ["progress 0.05", "progress 0.5", "progress 0.9", "fsync 1", "fsync 2", "fsync 9"])
def test_a_run_killed_with_sigkill_resumes_to_the_unbroken_result(tmp_path, moment, unbroken):
    """It is killed between tiles, or while the preprocessing, the manifest or a tile is half written."""
    kind, amount = moment.split()
    script = f"""
calls = []
def fsync(file):
    calls.append(file)
    if {kind == "fsync"} and len(calls) == {amount}: os.kill(os.getpid(), 9)
def progress(done, total):
    print(done, flush=True)
    if {kind == "progress"} and done > {amount} * total: os.kill(os.getpid(), 9)
os.fsync = fsync
wl.gram(wl.Kernel(wl.myrtle(5)), IMAGES, preprocess=wl.Standardize(), store=store).compute(progress=progress)
"""
    with child(tmp_path / "broken", script, OMP_NUM_THREADS="1") as run:
        reported = [0, *map(int, run.stdout)][-1]
    assert run.returncode == -signal.SIGKILL
    finished = {path: path.stat().st_ino for path in tmp_path.rglob("*.tile")}
    assert len(finished) * 12 * 12 >= reported
    assert np.array_equal(myrtle_matrix(tmp_path / "broken"), unbroken)
    assert finished == {path: path.stat().st_ino for path in finished}


def test_two_processes_share_a_store(tmp_path):
    script = "print(stored(store, kernel=CountingKernel(seconds_per_call=0.05), preprocess=wl.ZCA())[0].sum())"
    runs = [child(tmp_path, script) for _ in range(2)]
    sums = [float(run.communicate()[0]) for run in runs]
    matrix, entries = stored(tmp_path, preprocess=wl.ZCA())
    assert sums == [matrix.sum()] * 2
    assert entries == 0
    np.testing.assert_allclose(matrix, np.asarray(wl.gram(CountingKernel(), X, preprocess=wl.ZCA())))


def test_a_full_disk_loses_nothing(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(done, total):
        if done > total / 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))

    try:
        with pytest.raises(wl.ResourceError, match="free some disk space"):
            wl.gram(CountingKernel(), X, store=tmp_path).compute(progress=fill_the_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.rglob("*.partial"))
    matrix, entries = stored(tmp_path)
    assert np.array_equal(matrix, EXPECTED)
    assert entries < 0.3 * EXPECTED.size


def test_a_matrix_larger_than_the_disk_is_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path, usage=shutil.disk_usage: usage(path)._replace(free=1000))
    kernel = CountingKernel()
    with pytest.raises(wl.ResourceError, match=r"needs 69\.1 kB"):
        stored(tmp_path, kernel=kernel)
    assert kernel.entries == 0


def test_another_solver_or_ridge_costs_no_kernel_time(tmp_path):
    kernel, y = CountingKernel(), X[:, 0] > 0
    wl.KernelClassifier(kernel, preprocess=wl.ZCA(), store=tmp_path).fit(X[:90], y[:90]).predict(X[90:])
    kernel.entries = 0
    model = wl.KernelClassifier(kernel, ridge=2, solver=wl.Boosting(30), preprocess=wl.ZCA(), store=tmp_path)
    model.fit(X[:90], y[:90]).predict(X[90:])
    assert kernel.entries == 0


def test_a_store_of_version_1_still_opens(tmp_path):
    store = shutil.copytree(FIXTURES / "store_v1", tmp_path / "store")
    files = {path: path.stat().st_ino for path in store.rglob("*")}
    x, z = np.arange(12.0).reshape(3, 4) ** 2, np.array([[1.0, 5, 2, 0]])
    for inputs in ((x,), (z, x)):
        kept, fresh = (wl.gram(wl.Kernel(wl.mlp(1)), *inputs, preprocess=wl.ZCA(), store=s) for s in (store, None))
        np.testing.assert_allclose(np.asarray(kept), np.asarray(fresh), rtol=1e-8)
    assert files == {path: path.stat().st_ino for path in store.rglob("*")}


def test_inputs_changed_after_the_gram_was_made_never_reach_the_store(tmp_path):
    x = X.copy()
    gram = wl.gram(CountingKernel(), x, store=tmp_path)
    gram.block([0], [0])
    x[100] *= 2
    with pytest.raises(wl.WidelimitError, match="were changed"):
        gram.compute()
    assert np.array_equal(stored(tmp_path, memory="15kB")[0], EXPECTED)


def test_a_setting_changed_after_the_fit_gets_no_stale_entries(tmp_path):
    step = wl.ZCA().fit(X)
    stored(tmp_path, preprocess=step)
    x = step.set_params(normalize=False).transform(X)
    np.testing.assert_allclose(stored(tmp_path, preprocess=step)[0], CountingKernel()(x, x))


@pytest.mark.parametrize("in_parts", [False, True])
def test_flips_take_the_plain_entries_from_the_store(tmp_path, monkeypatch, in_parts):
    if in_parts:
        monkeypatch.setattr(on_disk.OnDisk, "_small_enough", lambda self, region: region.entries < 40)
    x, y, new, kernel = IMAGES[:50], np.arange(50) % 3, IMAGES[50:], wl.Rbf(8)
    entries, call = [], wl.Rbf.__call__

    def counted(self, x1, x2=None, **options):
        entries.append(len(x1) * len(x1 if x2 is None else x2))
        return call(self, x1, x2, **options)

    monkeypatch.setattr(wl.Rbf, "__call__", counted)
    expected = wl.KernelClassifier(kernel, ridge=0.1).fit(np.concatenate([x, x[:, :, ::-1]]), np.tile(y, 2))
    expected = expected.decision_function(new)
    wl.KernelClassifier(kernel, ridge=0.1, store=tmp_path).fit(x, y).predict(new)
    next(tmp_path.glob("*/10-20_0-10.tile")).write_bytes(b"damaged")

    def entries_with_flips(store):
        entries.clear()
        model = wl.KernelClassifier(kernel, ridge=0.1, flips=True, store=store).fit(x, y)
        np.testing.assert_allclose(model.decision_function(new), expected, atol=1e-10)
        return sum(entries)

    assert entries_with_flips(tmp_path) < 0.6 * entries_with_flips(tmp_path / "empty")


def test_a_users_kernel_is_never_taken_for_a_sum(tmp_path):
    stored(tmp_path, kernel=(first := CountingKernel()))
    other = CountingKernel()
    other.fingerprint, other._terms = "other", (first, first)
    assert np.array_equal(stored(tmp_path, kernel=other)[0], EXPECTED)
