"""A cluster gives the single machine's results. The contract of its Gram is in test_gram.py."""

import gc
import json
import os
import pickle
import threading
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from clusters import LoggingKernel, gaussian, wait_until
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from typer.testing import CliRunner

import widelimit as wl
from widelimit._util.threads import thread_count
from widelimit.cli.app import app
from widelimit.cluster import connection, layout

RNG = np.random.default_rng(0)
X, IMAGES = RNG.standard_normal((150, 4)), RNG.standard_normal((70, 8, 8, 1))
Y, LABELS = np.sin(X[:, 0]) + X[:, 1], (IMAGES.mean((1, 2, 3)) > 0).astype(int)
PATCHES = wl.PatchFeatures(filters=4, size=3)


def assert_close(found, expected, share):
    np.testing.assert_allclose(found, expected, rtol=0, atol=share * np.abs(expected).max())


@pytest.mark.parametrize("solver", [None, wl.ConjugateGradient(rank=20), wl.Boosting(50), wl.GradientFlow()], ids=repr)
def test_every_solver_gets_the_dense_solution(client, solver):
    solution = wl.solve(wl.gram(wl.Rbf(2), X, client=client), Y, ridge=3, solver=solver)
    assert_close(solution.coef, np.linalg.solve(gaussian(X, X) + 3 * np.eye(len(X)), Y), 1e-3)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("kernel", [None, wl.RandomFeatures(wl.mlp(1), 24), wl.RandomFeatures(wl.mlp(1), 5000)])
def test_a_regressor_and_its_error_bars(client, tmp_path, kernel, stored):
    alone = wl.KernelRegressor(kernel, ridge=0.1, preprocess=wl.Standardize())
    shared = clone(alone).set_params(client=client, store=tmp_path if stored else None).fit(X[:120], Y[:120])
    mean, std = alone.fit(X[:120], Y[:120]).predict(X[120:], return_std=True)
    assert_close(shared.predict(X[120:]), mean, 1e-4)
    assert_close(shared.predict(X[120:], return_std=True), [mean, std], 1e-4)
    assert_close(shared.predict(X[120:121]), mean[:1], 1e-4)
    assert_close(shared.influence(X[120:122]), alone.influence(X[120:122]), 1e-3)
    assert_close(shared.set_params(client=None).predict(X[120:], return_std=True), [mean, std], 1e-4)


@pytest.mark.parametrize("kernel", [wl.Kernel(wl.myrtle(5)), PATCHES, wl.Composed(PATCHES, wl.mlp(1))])
def test_a_classifier_of_images_with_flips(client, kernel):
    alone, seen = wl.KernelClassifier(kernel, ridge=0.01, preprocess=wl.ZCA(), flips=True), []
    shared = clone(alone).set_params(client=client).fit(IMAGES[:50], LABELS[:50], progress=lambda *at: seen.append(at))
    expected = alone.fit(IMAGES[:50], LABELS[:50]).decision_function(IMAGES[50:])
    assert_close(shared.decision_function(IMAGES[50:]), expected, 1e-3)
    assert (shared.features_ is None) == (alone.features_ is None)
    assert seen == sorted(seen)
    assert seen[-1][0] == seen[-1][1]


@pytest.mark.parametrize("width", [40, 3000])
def test_features_that_the_workers_cannot_keep_are_computed_again(client, width):
    kernel, x = wl.RandomFeatures(wl.mlp(1), width), RNG.standard_normal((1_500_000 // width, 4))
    features = kernel.transform(x)
    gram = wl.gram(kernel, x, client=client, memory="5MB")
    assert_close(gram @ x, features @ (features.T @ x), 1e-5)
    assert_close(gram.block([5, 1], slice(None)), features[[5, 1]] @ features.T, 1e-5)
    assert_close(gram.block([5, 1], [60, 2]), features[[5, 1]] @ features[[60, 2]].T, 1e-5)


def test_both_workers_compute_one_triangle_once_and_the_client_nothing(client, tmp_path):
    kernel = LoggingKernel(tmp_path / "log", 0.01)
    gram = wl.gram(kernel, X, client=client)
    assert not kernel.calls
    wl.solve(gram, Y, ridge=1, solver=wl.ConjugateGradient(rank=10))
    assert kernel.processes == set(client.run(os.getpid).values())
    assert 0.5 <= kernel.entries / len(X) ** 2 < 0.62


@pytest.mark.parametrize("memory", [None, "200kB"])
def test_the_samples_reach_each_worker_once(client, monkeypatch, memory):
    def large_transfers(dask_worker):
        return sum(entry["total"] > x.nbytes for entry in dask_worker.transfer_incoming_log)

    sent, scatter, x = [], client.scatter, RNG.standard_normal((300, 100))
    monkeypatch.setattr(client, "scatter", lambda data, **flags: sent.append(data) or scatter(data, **flags))
    client.run(lambda dask_worker: dask_worker.transfer_incoming_log.clear())
    gram = wl.gram(wl.Rbf(10), x, client=client, memory=memory)
    for _ in range(4):
        gram @ x[:, 0]
        client.amm.run_once()  # drops the copies that no task needs, as it does every two seconds
        wait_until(lambda: all(len(places) == 1 for places in client.who_has().values() if places))
    assert [len(pickle.dumps(data)) > x.nbytes for data in sent].count(True) == 1
    assert sum(client.run(large_transfers).values()) == 1  # from the first worker to the second


def test_a_fit_leaves_nothing_on_the_workers(client):
    gc.collect()
    gc.disable()
    try:
        for kernel in (wl.Rbf(2), wl.RandomFeatures(wl.mlp(1), 24)):
            wl.KernelClassifier(kernel, client=client).fit(X, Y > 0).predict(X[:9])
        wait_until(lambda: not client.who_has())
    finally:
        gc.enable()


def test_a_solve_never_gathers_the_matrix(client):
    x = RNG.standard_normal((9000, 2))
    gram = wl.gram(wl.Rbf(2), x, client=client)
    tracemalloc.start()
    solution = wl.solve(gram, x[:, 0], ridge=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * len(x) ** 2 / 5
    assert_close(gaussian(x[:50], x) @ solution.coef + solution.coef[:50], x[:50, 0], 1e-4)


@pytest.mark.parametrize("shape", [(10**6, 10**6), (10**4, 10**6), (1, 10**6)])
def test_a_million_samples_make_few_tasks_that_cover_every_entry(shape):
    grid = layout.tile_grid(shape, shape[0] == shape[1], 1000, 2048, fine=True)
    panels, strips = layout.panels(grid), layout.strips((shape[1], 800_000), 0, 1000, 10**8, 1024)
    assert 400 < len(panels) <= 4096
    assert len(strips) <= 4096
    assert sorted(region for panel in panels for region in panel.regions) == list(grid)
    assert layout.units(strips) == shape[1] * 800_000


def test_a_task_takes_one_thread(client):
    def threads(a, b):
        from threadpoolctl import threadpool_info

        return np.full((len(a), len(b)), max(thread_count(), *(pool["num_threads"] for pool in threadpool_info())))

    assert np.asarray(wl.gram(threads, X[:4], client=client)).max() == 1


@pytest.mark.parametrize("first_shared", [False, True])
def test_a_store_serves_a_cluster_and_a_single_machine_alike(client, tmp_path, first_shared):
    kernel, store = LoggingKernel(tmp_path / "log"), tmp_path / "store"
    wl.gram(kernel, X, store=store, client=client if first_shared else None).compute()
    calls = kernel.calls
    assert_close(
        np.asarray(wl.gram(kernel, X, store=store, client=None if first_shared else client)), gaussian(X, X), 0
    )
    assert kernel.calls == calls


def test_stored_features_are_the_single_machines_files(client, tmp_path):
    kernel = wl.RandomFeatures(wl.mlp(1), 24)
    wl.gram(kernel, X, store=tmp_path, client=client).compute()
    files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.safetensors")}
    assert_close(np.asarray(wl.gram(kernel, X, store=tmp_path)), kernel(X), 1e-6)
    assert files == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.safetensors")}


def test_a_tile_that_is_damaged_during_a_solve_is_computed_again(client, tmp_path):
    gram = wl.gram(wl.Rbf(2), X, store=tmp_path, client=client).compute()
    first, second, *_ = tmp_path.glob("*/*.tile")
    first.unlink()
    second.write_bytes(second.read_bytes()[:-8] + bytes(8))
    assert_close(gram @ Y, gaussian(X, X) @ Y, 1e-12)


def test_a_store_that_the_workers_cannot_see_is_named(client, tmp_path):
    gram = wl.gram(wl.Rbf(2), X, store=tmp_path / "store", client=client)
    (tmp_path / "store").rename(tmp_path / "elsewhere")
    with pytest.raises(wl.ResourceError, match="shared file system"):
        gram.compute()


def test_inputs_that_changed_cannot_poison_a_store(client, tmp_path):
    x = X.copy()
    gram = wl.gram(wl.Rbf(2), x, store=tmp_path, client=client)
    x += 1
    with pytest.raises(wl.WidelimitError, match="changed"):
        gram.compute()


def test_clones_share_the_client_and_files_leave_it_out(client, tmp_path):
    kernel = LoggingKernel(tmp_path / "log")
    GridSearchCV(wl.KernelRegressor(kernel, client=client), {"ridge": [1]}, cv=2).fit(X[:20], Y[:20])
    assert kernel.calls
    assert os.getpid() not in kernel.processes
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = wl.AutoRegressor(net="mlp", client=client).fit(frame, Y)
    wl.save(model, tmp_path / "m.wl")
    for restored in (wl.load(tmp_path / "m.wl"), pickle.loads(pickle.dumps(model))):
        assert restored.client is restored.estimator_.client is None
        assert_close(restored.predict(frame[:9]), model.predict(frame[:9]), 1e-6)
    assert model.client is client


def test_the_command_line(client, tmp_path, monkeypatch):
    def run(command):
        result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    def on_the_workers(command):
        before = client.run(lambda dask_worker: dask_worker.state.executed_count)
        printed = run(f"{command} --scheduler {client.scheduler.address} --store relative")
        assert client.run(lambda dask_worker: dask_worker.state.executed_count) != before
        return printed

    monkeypatch.chdir(tmp_path)
    np.savez("table.npz", x_train=X[:120], y_train=Y[:120], x_test=X[120:], y_test=Y[120:])
    run("fit table.npz --net mlp --ridge 0.1 -o alone.wl")
    on_the_workers("fit table.npz --net mlp --ridge 0.1 -o shared.wl")
    score = json.loads(on_the_workers("evaluate shared.wl table.npz --json"))["rmse"]
    assert score == pytest.approx(json.loads(run("evaluate alone.wl table.npz --json"))["rmse"])
    tables = on_the_workers("predict shared.wl table.npz"), run("predict alone.wl table.npz")
    assert_close(*(np.loadtxt(table.splitlines()[1:], delimiter=",") for table in tables), 1e-6)


def test_mistakes_are_explained(client, monkeypatch):
    monkeypatch.setattr(connection, "_CONNECT_SECONDS", 1)  # the dashboard never answers
    lock = threading.Lock()
    for kernel, given, message in (
        (wl.Rbf(2), 8786, "must be a Dask Client"),
        (wl.Rbf(2), "", "empty"),
        (wl.Rbf(2), "127.0.0.1:port", "not a scheduler's address"),
        (wl.Rbf(2), "http://127.0.0.1:1", "not a scheduler's address"),
        (wl.Rbf(2), f"127.0.0.1:{client.scheduler_info()['services']['dashboard']}", "No Dask scheduler answers"),
        (wl.Rbf(2), min(client.nthreads()), "No Dask scheduler answers"),
        (lambda a, b: lock, client, "cannot be sent"),
        (lambda a, b: a, client, "must return the shape"),
    ):
        with pytest.raises(wl.WidelimitError, match=message):
            wl.gram(kernel, X, client=given).compute()
