"""What surrounds every task on a worker: the version check, one thread, progress and cancellation."""

import os
import pickle
import sys
from functools import cache
from typing import Any

from distributed import get_worker
from threadpoolctl import threadpool_limits

from widelimit._util.errors import WidelimitError
from widelimit._util.threads import single_threaded
from widelimit.cluster.reports import Reporter
from widelimit.cluster.version import code_version, mismatch


def perform(version: str, call: bytes, inputs: list[Any]) -> Any:
    """`call` stays pickled until the versions are known to agree. The scheduler never opens it."""
    worker = get_worker()
    if version != code_version():
        raise WidelimitError(mismatch(worker.address, code_version(), version))
    if not worker.address.startswith("inproc"):  # such a worker is the user's own process
        _limit_libraries()
    work, channel, label = pickle.loads(call)
    reporter = Reporter(worker, channel, label)
    with single_threaded():
        result = work(reporter.advance, *inputs)
    reporter.send()
    return result


@cache
def _limit_libraries() -> None:
    """Dask runs a task on each of a worker's threads. Its nanny sets this limit too, but a worker may have none."""
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"))
    threadpool_limits(1)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
