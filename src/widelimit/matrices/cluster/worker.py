"""What surrounds every task on a worker: the version check, one thread, progress and cancellation."""

import math
import os
import pickle
import sys
import time
from functools import cache
from typing import Any

from distributed import Reschedule, get_worker
from threadpoolctl import threadpool_limits

from widelimit.core.errors import WidelimitError
from widelimit.core.threads import single_threaded
from widelimit.matrices.cluster.version import code_version, mismatch

_SECONDS_PER_REPORT = 0.5


def perform(version: str, call: bytes, inputs: list[Any]) -> Any:
    """`call` stays pickled until the versions are known to agree. The scheduler never opens it."""
    worker = get_worker()
    if version != code_version():
        raise WidelimitError(mismatch(worker.address, code_version(), version))
    if not worker.address.startswith("inproc"):  # such a worker is the user's own process
        _limit_libraries()
    work, topic, label = pickle.loads(call)
    reporter = _Reporter(worker, topic, label)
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


class _Reporter:
    def __init__(self, worker: Any, topic: str | None, label: int | None) -> None:
        self._worker, self._topic, self._label = worker, topic, label
        self._task = worker.state.tasks.get(worker.get_current_task())
        self._done, self._sent_at = 0, -math.inf

    def advance(self, units: int) -> None:
        if self._task and self._task.state == "cancelled":  # Dask cannot stop a running task, so it stops itself
            raise Reschedule
        self._done += units
        if time.monotonic() - self._sent_at > _SECONDS_PER_REPORT:
            self.send()

    def send(self) -> None:
        if self._topic and self._label is not None and self._done:
            self._worker.log_event(self._topic, (self._label, self._done))
            self._sent_at = time.monotonic()
