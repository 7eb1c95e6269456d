"""Workers that die, come late or differ, and clients that stop."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import joblib
import numpy as np
import psutil
import pytest
from clusters import LoggingKernel, Processes, gaussian, wait_until
from sklearn.model_selection import GridSearchCV
from typer.testing import CliRunner

import widelimit as wl
from widelimit.cli.app import app
from widelimit.cluster import connection, dispatch
from widelimit.cluster.version import code_version

X = np.random.default_rng(0).standard_normal((150, 4))
EXPECTED = gaussian(X, X)
CLIENT = """
import sys, pathlib, numpy as np, widelimit as wl, clusters
x = np.random.default_rng(0).standard_normal((150, 4))
kernel = clusters.LoggingKernel(pathlib.Path(sys.argv[2]), 0.2)
wl.gram(kernel, x, client=sys.argv[1], store=sys.argv[3]).compute(progress=lambda done, total: print(done, flush=True))
"""


@pytest.fixture(scope="module")
def _scheduler(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("faults")) as processes:
        yield processes


@pytest.fixture
def cluster(_scheduler):
    """With no workers yet."""
    yield _scheduler
    for process in _scheduler.client.run(os.getpid, on_error="ignore").values():
        os.kill(process, signal.SIGKILL)
    wait_until(lambda: not _scheduler.client.nthreads())


def once_under_way(action):
    """A progress callback."""
    pending = [action]
    return lambda done, total: pending.pop()() if pending and done > total / 4 else None


def test_a_worker_is_killed_in_the_kernel_and_another_in_the_solve(cluster, tmp_path):
    workers, kernel = [cluster.add_worker() for _ in range(3)], LoggingKernel(tmp_path / "log", 0.15)
    cluster.client.wait_for_workers(3)
    gram = wl.gram(kernel, X, client=cluster.client).compute(progress=once_under_way(workers[0].kill))
    solution = wl.solve(gram, X, ridge=1, solver=wl.ConjugateGradient(rank=0), progress=once_under_way(workers[1].kill))
    assert [worker.poll() for worker in workers] == [-9, -9, None]
    np.testing.assert_allclose(solution.coef, np.linalg.solve(EXPECTED + np.eye(len(X)), X), atol=1e-5)


def test_the_only_worker_is_killed_with_the_samples_and_another_takes_over(cluster, tmp_path):
    first, kernel, seen = cluster.add_worker(), LoggingKernel(tmp_path / "log", 0.05), []
    replace = once_under_way(lambda: (first.kill(), cluster.add_worker()))
    gram = wl.gram(kernel, X, client=cluster.client)  # it waits for the first
    gram.compute(progress=lambda *pair: (seen.append(pair), replace(*pair)))
    np.testing.assert_array_equal(np.asarray(gram), EXPECTED)
    assert len(kernel.processes) == 2
    assert seen == sorted(seen)
    assert seen[-1][0] == seen[-1][1]


def test_a_worker_that_joins_late_gets_work(cluster, tmp_path):
    def join():
        first.send_signal(signal.SIGSTOP)  # so that the job cannot end before the other has started
        cluster.add_worker()
        wait_until(lambda: len(kernel.processes) == 2 or len(cluster.client.nthreads()) == 2)
        first.send_signal(signal.SIGCONT)

    first, kernel = cluster.add_worker(), LoggingKernel(tmp_path / "log", 0.2)
    gram = wl.gram(kernel, X[:60], client=cluster.client).compute(progress=once_under_way(join))
    np.testing.assert_array_equal(np.asarray(gram), EXPECTED[:60, :60])
    assert len(kernel.processes) == 2


def test_a_solve_on_a_matrix_larger_than_any_workers_memory(cluster):
    x = np.random.default_rng(0).standard_normal((12_000, 2))
    cluster.add_worker(memory="500MB"), cluster.add_worker(memory="500MB")
    cluster.client.wait_for_workers(2)
    assert 8 * len(x) ** 2 / 2 > 500e6
    solution = wl.solve(wl.gram(wl.Rbf(2), x, client=cluster.client), x[:, 0], ridge=1)
    assert solution.converged
    np.testing.assert_allclose(gaussian(x[::100], x) @ solution.coef + solution.coef[::100], x[::100, 0], atol=1e-4)


def test_a_worker_gives_back_the_memory_that_it_frees(cluster):
    def left_by_tiles():
        before = psutil.Process().memory_info().rss
        np.ones(1 << 20)  # after which glibc would serve tiles from its heap, and cannot shrink that past the last one
        tiles = [np.ones(1 << 19) for _ in range(25)]
        del tiles[:-1]
        return psutil.Process().memory_info().rss - before

    cluster.add_worker()
    wl.gram(wl.Rbf(2), X, client=cluster.client).compute()
    assert cluster.client.submit(left_by_tiles).result() < 30e6  # of 100 MB


def test_a_worker_that_pauses_for_good_is_named(cluster, monkeypatch):
    def leaking(x1, x2):
        if os.getpid() != user and not hasattr(sys, "leak"):
            sys.leak = np.ones(50_000_000)
        time.sleep(0.2)
        return gaussian(x1, x2)

    user = os.getpid()
    monkeypatch.setattr(dispatch, "_STALLED_SECONDS", 1)
    cluster.add_worker(memory="500MB")
    with pytest.raises(wl.ResourceError, match=r"127.0.0.1:\d+ has paused for lack of memory"):
        wl.gram(leaking, X, client=cluster.client).compute()


def test_a_worker_with_another_version_is_named_whenever_it_joins(cluster, tmp_path):
    other = shutil.copytree(Path(wl.__file__).parent, tmp_path / "widelimit") / "__init__.py"
    other.write_text(other.read_text().replace(wl.__version__, "0.0.1"))
    usual = cluster.add_worker()
    gram = wl.gram(wl.Rbf(2), X, client=cluster.client)
    usual.kill()
    cluster.add_worker(source=tmp_path)
    for call in (gram.compute, lambda: wl.gram(wl.Rbf(2), X, client=cluster.client)):
        with pytest.raises(
            wl.WidelimitError, match=rf"127.0.0.1:\d+ has widelimit 0.0.1 .* has widelimit {wl.__version__}"
        ):
            call()


def test_the_first_release_and_this_one_can_ask_each_other_for_their_versions(cluster, client, tmp_path):
    def asked_as_the_first_release_does():
        from widelimit.matrices.cluster.version import code_version

        return code_version()

    assert set(client.run(asked_as_the_first_release_does).values()) == {code_version()}
    (folder := tmp_path / "widelimit/matrices/cluster").mkdir(parents=True)
    (tmp_path / "widelimit/__init__.py").touch()
    (folder / "version.py").write_text("def code_version(): return 'widelimit 0.0.1'")
    cluster.add_worker(source=tmp_path)
    with pytest.raises(wl.WidelimitError, match=r"has widelimit 0\.0\.1, but this process has"):
        wl.gram(wl.Rbf(2), X, client=cluster.client)


def test_a_killed_client_resumes_from_the_store(client, tmp_path):
    kernel, store = LoggingKernel(tmp_path / "log"), tmp_path / "store"
    command = [sys.executable, "-c", CLIENT, client.scheduler.address, kernel.log, store]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parent) as process:
        done = next(int(line) for line in process.stdout if int(line) > len(X) ** 2 / 6)
        process.kill()
    wait_until(lambda: not any(client.run(lambda dask_worker: dask_worker.state.executing_count).values()))
    kernel = LoggingKernel(tmp_path / "again")
    np.testing.assert_array_equal(np.asarray(wl.gram(kernel, X, store=store, client=client)), EXPECTED)
    assert 0 < kernel.entries < 0.6 * len(X) ** 2 - done


def test_ctrl_c_stops_the_workers_and_the_gram_can_go_on(client, tmp_path):
    kernel = LoggingKernel(tmp_path / "log", 0.1)
    gram = wl.gram(kernel, X, client=client)
    with pytest.raises(KeyboardInterrupt):
        gram.compute(progress=once_under_way(threading.Timer(0, os.kill, (os.getpid(), signal.SIGINT)).start))
    wait_until(lambda: not any(client.processing().values()))
    assert kernel.entries < 0.4 * len(X) ** 2
    np.testing.assert_array_equal(np.asarray(gram), EXPECTED)


def test_ctrl_c_stops_a_tile_that_is_under_way(client, tmp_path):
    class Endless(type(wl.Rbf(1))):
        def __call__(self, x1, x2, *, progress, memory):
            while not (tmp_path / "over").exists():
                progress(1, 2)
                time.sleep(0.01)

    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    try:
        with pytest.raises(KeyboardInterrupt):
            wl.gram(Endless(1), X, client=client).compute(progress=interrupt)
        wait_until(lambda: not any(client.run(lambda dask_worker: len(dask_worker.active_threads)).values()))
    finally:
        (tmp_path / "over").touch()


def test_a_port_with_no_scheduler_is_a_users_mistake(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        result = CliRunner().invoke(app, ["fit", str(tmp_path), "--scheduler", address], catch_exceptions=False)
    assert result.exit_code == 2
    assert f"No Dask scheduler answers at {address}" in result.stderr


def test_a_closed_client_is_named(client):
    with type(client)(client.scheduler.address, set_as_default=False) as other:
        gram = wl.gram(wl.Rbf(2), X, client=other).compute()
    with pytest.raises(wl.ResourceError, match="closed"):
        gram @ X


def test_a_scheduler_that_dies_under_the_command_line_gives_one_message(tmp_path):
    np.savez(tmp_path / "table.npz", x=X, y=X[:, 0])
    with Processes(tmp_path) as doomed:
        command = f"-m widelimit fit table.npz --net mlp -o m.wl --scheduler {doomed.address}".split()
        with subprocess.Popen([sys.executable, *command], stderr=subprocess.PIPE, text=True, cwd=tmp_path) as process:
            next(line for line in process.stderr if "Waiting for a worker" in line)
            doomed.client.close()
            doomed.scheduler.kill()
            (message,) = process.stderr
    assert process.returncode == 2
    assert "lost its scheduler" in message


def test_a_search_runs_on_the_cluster_that_its_fits_use(cluster):
    def scores(client):
        grid = {"kernel": [wl.Rbf(2), wl.RandomFeatures(wl.mlp(1), 8)], "ridge": [0.1, 10]}
        model, jobs = wl.KernelRegressor(client=client), -1 if client else 1
        search = GridSearchCV(model, grid, cv=2, n_jobs=jobs, refit=False, error_score="raise")
        # As a list, since joblib would scatter an array, and the scheduler now and then forgets its tasks.
        return search.fit(X[:60].tolist(), X[:60, 0]).cv_results_["mean_test_score"]

    cluster.add_worker(threads=2)  # fewer threads than there are fits
    cluster.client.wait_for_workers(1)
    with joblib.parallel_config(backend="dask", client=cluster.client):
        found = [scores(client) for client in (cluster.address, cluster.client)]
    np.testing.assert_allclose(found, [scores(None)] * 2, atol=1e-4)
