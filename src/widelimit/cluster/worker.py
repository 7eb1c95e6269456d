"""What surrounds every task on a worker: the version check, one thread, progress and cancellation."""

import ctypes
import math
import os
import pickle
import platform
import sys
import time
from functools import cache

from distributed import Reschedule, get_worker
from threadpoolctl import threadpool_limits

from widelimit._util.errors import WidelimitError
from widelimit._util.threads import single_threaded
from widelimit.cluster.version import code_version, mismatch

TOPIC = "widelimit"  # of progress; one for all, since a scheduler never forgets a topic
_SECONDS_PER_REPORT = 0.5
_M_TRIM_THRESHOLD = -1  # from glibc's malloc.h


def perform(version: str, call: bytes, inputs: list[object]) -> object:
    """`call` stays pickled until the versions are known to agree. The scheduler never opens it."""
    worker = get_worker()
    if version != code_version():
        raise WidelimitError(mismatch(worker.address, code_version(), version))
    if not worker.address.startswith("inproc"):  # such a worker is the user's own process
        _limit_libraries()
    work, channel, label = pickle.loads(call)
    task, done, sent_at = worker.state.tasks.get(worker.get_current_task()), 0, -math.inf

    def advance(units: int, *, last: bool = False) -> None:
        nonlocal done, sent_at
        if task and task.state == "cancelled" and not last:  # Dask cannot stop a running task, so it stops itself
            raise Reschedule
        done += units
        if channel and label is not None and done and (last or time.monotonic() - sent_at > _SECONDS_PER_REPORT):
            worker.log_event(TOPIC, (channel, label, done))
            sent_at = time.monotonic()

    with single_threaded():
        result = work(advance, *inputs)
    advance(0, last=True)
    return result


@cache
def _limit_libraries() -> None:
    """Dask runs a task on each of a worker's threads. Its nanny sets these limits too, but a worker may have none."""
    if platform.libc_ver()[0] == "glibc":  # it would keep what spilled tiles free, and the worker would pause for good
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 16)
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"))
    threadpool_limits(1)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
