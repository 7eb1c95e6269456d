import signal
import sys
import warnings

import pytest
from clusters import Processes
from hypothesis import settings

from widelimit._util.gpu import has_card

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=15, database=None)
settings.load_profile("seeded")
# Some tests press Ctrl-C, which a shell's background jobs and their children would ignore.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def _private_code_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WIDELIMIT_CACHE", str(tmp_path_factory.mktemp("compiled")))
        yield


@pytest.fixture
def gpu(monkeypatch):
    """The real card, or else the simulator."""
    if not has_card():
        monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "1")
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)  # the simulator polls its threads
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # from the discarded elements beyond a plane's edge
        yield
    sys.setswitchinterval(interval)


@pytest.fixture(scope="session")
def client(tmp_path_factory):
    """Of a scheduler with two workers of one thread. No test may harm them."""
    with Processes(tmp_path_factory.mktemp("cluster"), stealing=False) as cluster:  # for repeatable traffic
        cluster.add_worker(), cluster.add_worker()
        cluster.client.wait_for_workers(2, timeout=120)
        yield cluster.client
