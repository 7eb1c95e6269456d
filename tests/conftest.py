import gc
import os
import signal
import warnings

import pytest
from clusters import Processes
from hypothesis import settings
from threadpoolctl import threadpool_limits

from widelimit._util.gpu import has_card
from widelimit._util.threads import thread_count

# Each file goes whole to one process. These start first, so that no process ends up waiting for one of them.
LONGEST = ("engines", "gpu", "finite_networks", "explorer", "auto", "accuracy", "cluster_faults", "cpu_engine", "cli")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=15, database=None)
settings.load_profile("seeded")
# Some tests press Ctrl-C, which a shell's background jobs and their children would ignore.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    places = {f"test_{name}": place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported here stays to the end, so the garbage collector need never look through it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True, scope="session")
def _share_of_the_cores():
    """The libraries' threads wait for each other, and would take twice as long on cores that another process uses.

    widelimit's own threads, and the processes that tests start, still use every core.
    """
    with threadpool_limits(max(1, thread_count() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))):
        yield


@pytest.fixture(autouse=True, scope="session")
def _private_code_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        run = tmp_path_factory.getbasetemp()  # under xdist, each process has a folder in that of the run
        patch.setenv("WIDELIMIT_CACHE", str((run.parent if "PYTEST_XDIST_WORKER" in os.environ else run) / "compiled"))
        yield


@pytest.fixture
def gpu(monkeypatch):
    """The real card, or else the simulator."""
    if not has_card():
        monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "1")
        # The simulator polls its threads, which slows them. Our kernels have no barriers, so it may wait instead.
        monkeypatch.setattr("numba.cuda.simulator.kernel.BlockThread.is_alive", lambda thread: thread.join())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # from the discarded elements beyond a plane's edge
        yield


@pytest.fixture(scope="session")
def client(tmp_path_factory):
    """Of a scheduler with two workers of one thread. No test may harm them."""
    with Processes(tmp_path_factory.mktemp("cluster"), stealing=False) as cluster:  # for repeatable traffic
        cluster.add_worker(), cluster.add_worker()
        cluster.client.wait_for_workers(2, timeout=120)
        yield cluster.client
