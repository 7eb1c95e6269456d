"""Submitting tasks and waiting for them, through lost workers and Ctrl-C."""

import itertools
import logging
import pickle
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from distributed import Client, Future, KilledWorker, rejoin, secede

from widelimit._util.errors import ResourceError, WidelimitError
from widelimit._util.lazy import lazy_property
from widelimit._util.memory import budget
from widelimit._util.progress import Advance, forwarding
from widelimit.cluster.version import code_version, mismatch
from widelimit.cluster.worker import TOPIC, perform

_log = logging.getLogger(__name__)
_ATTEMPTS = 10
_STALLED_SECONDS = 60
_KEPT_SHARE, _WORKING_SHARE = 0.5, 0.2  # of a worker's memory; Dask spills at 0.6 and pauses at 0.8
_subscribed: weakref.WeakSet[Client] = weakref.WeakSet()
_done: dict[str, dict[int, int]] = {}  # the units that tasks have reported, by channel and label


class Worker(NamedTuple):
    threads: int
    memory: int
    holding: int  # the bytes of results that it had at its last heartbeat


class _Lost(Exception):
    """Something that the client sent was lost with a worker. Dask recomputes only the results of tasks."""


class Task(NamedTuple):
    """A call of `work(advance, *inputs)`."""

    work: Callable[..., object]
    inputs: list[Future]
    label: int | None = None  # under which its progress counts, once
    near: str | None = None  # the worker that should run it


def usable(future: Future | None) -> bool:
    """Whether it has a result, or will have one."""
    return future is not None and future.status not in ("cancelled", "error")


@contextmanager
def _thread_lent() -> Iterator[None]:
    """A caller that is itself a task, as under joblib's Dask backend, may hold the thread that its tasks wait for."""
    with ExitStack() as stack:
        with suppress(ValueError, AttributeError, KeyError):  # no task, not in a worker's pool, or lent already
            secede()
            stack.callback(rejoin)
        yield


@contextmanager
def _listening(
    client: Client, advance: Advance | None, units: int
) -> Iterator[tuple[str | None, Callable[[], object]]]:
    """Yield a channel for tasks, and a function that passes on their reports in the caller's thread."""
    if advance is None or not units:
        yield None, lambda: None
        return
    if client not in _subscribed:
        client.subscribe_topic(TOPIC, _hear)
        _subscribed.add(client)
    channel, report = uuid.uuid4().hex, forwarding(advance, units)
    _done[channel] = {}
    try:
        yield channel, lambda: report(min(sum(_done[channel].copy().values()), units), units)
    finally:
        del _done[channel]
    report(units, units)  # whatever the workers reported


def _hear(event: tuple[float, tuple[str, int, int]]) -> None:
    channel, label, units = event[1]
    if (done := _done.get(channel)) is not None:
        done[label] = max(units, done.get(label, 0))  # a task may run twice


class Cluster:
    def __init__(self, client: Client, memory: int | None) -> None:
        """`memory` is the user's limit for each process."""
        self._client, self._memory, self._turns = client, memory, itertools.count()
        self._submitted: weakref.WeakSet[Future] = weakref.WeakSet()
        self._channel: str | None = None  # for the progress of the current run
        self.claims: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()  # bytes kept, by owner
        self._check_running()

    @lazy_property
    def workers(self) -> dict[str, Worker]:
        """As they were at the last `refresh`."""
        while not (found := self._worker_info()):
            _log.warning(
                "Waiting for a worker to join %s.", getattr(self._client.scheduler, "address", "the scheduler")
            )
            with suppress(_Lost):  # a task, since a cluster that scales on demand waits for one
                self._wait([self._client.submit(int, pure=False)], lambda result: None, lambda: None)
        return {
            address: Worker(info["nthreads"], self._usable(info["memory_limit"]), info["metrics"]["managed_bytes"])
            for address, info in found.items()
        }

    def refresh(self) -> None:
        vars(self).pop("workers", None)

    def _worker_info(self) -> dict[str, Any]:
        self._check_running()
        return self._client.scheduler_info(n_workers=-1).get("workers", {})

    def _usable(self, limit: int | None) -> int:
        return min(filter(None, (limit, self._memory)), default=0) or budget(None)

    @property
    def slots(self) -> list[str]:
        """Each thread's worker."""
        return [address for address, worker in self.workers.items() for _ in range(worker.threads)]

    @property
    def threads(self) -> int:
        return len(self.slots)

    @property
    def task_bytes(self) -> int:
        """What one task may allocate."""
        return min(int(_WORKING_SHARE * worker.memory) // worker.threads for worker in self.workers.values())

    def room(self) -> int:
        """The bytes that the workers can still keep."""
        self.refresh()
        workers, own = self.workers.values(), sum(self.claims.values())
        # A limit that the user gave is for this job. Otherwise the workers' other results count too.
        taken = own if self._memory else max(own, sum(worker.holding for worker in workers))
        return int(_KEPT_SHARE * sum(worker.memory for worker in workers)) - taken

    def check_versions(self) -> None:
        def installed() -> str:  # nested, so that it is sent whole to a worker that has no widelimit
            try:
                return import_module("widelimit.matrices.cluster.version").code_version()  # as every release names it
            except ImportError:
                return "no widelimit, or one from before clusters"

        self.workers  # noqa: B018
        for address, version in self._client.run(installed, on_error="ignore").items():
            if version != code_version():
                raise WidelimitError(mismatch(address, version, code_version()))

    def send(self, value: object) -> Future:
        """To one worker. The others fetch it from there when they need it."""
        addresses = list(self.workers)
        try:
            return self._client.scatter([value], workers=[addresses[next(self._turns) % len(addresses)]], hash=False)[0]
        except (OSError, KeyError):  # that worker has gone
            raise _Lost from None

    def submit(self, name: str, tasks: Sequence[Task], *, spread: bool = True) -> list[Future]:
        group = f"{name}-{uuid.uuid4().hex}"
        # Dask queues a large group of tasks for whichever worker is free. A small one would all run beside its input.
        slots = self.slots
        if spread and len(tasks) <= 2 * len(slots):
            places = (slots[at * len(slots) // len(tasks)] for at in range(len(tasks)))
            tasks = [task._replace(near=task.near or place) for task, place in zip(tasks, places, strict=True)]
        futures: dict[int, Future] = {}
        for near in {task.near for task in tasks}:
            chosen = {at: task for at, task in enumerate(tasks) if task.near == near}
            made = self._client.map(
                partial(perform, code_version()),
                [pickle.dumps((task.work, self._channel, task.label)) for task in chosen.values()],
                [task.inputs for task in chosen.values()],
                key=[(group, at) for at in chosen],
                workers=near and [near],
                allow_other_workers=bool(near),
            )
            futures.update(zip(chosen, made, strict=True))
            self._submitted.update(made)
        return [futures[at] for at in range(len(tasks))]

    def holders(self, futures: Sequence[Future]) -> list[str | None]:
        places = self._client.who_has(list(futures)) if futures else {}
        return [min(places.get(future.key, ()), default=None) for future in futures]

    def run(
        self,
        submit: Callable[[], list[Future]],
        use: Callable[[Any], object] | None,
        advance: Advance | None,
        units: int,
    ) -> None:
        """Wait for the tasks that `submit` makes. After a loss it is called again, so `use` may see a result twice."""
        with _listening(self._client, advance, units) as (self._channel, report):
            for attempt in range(_ATTEMPTS):
                self._check_running()
                try:
                    return self._wait(submit(), use, report)
                except (_Lost, CancelledError):
                    time.sleep(0.1 * (attempt + 1))  # the news of what else was lost is on its way
                    self.refresh()
                except BaseException as error:
                    self._cancel()
                    self._explain(error)
                    raise
        raise ResourceError(f"The cluster lost this job's data {_ATTEMPTS} times. The workers' logs may say why.")

    @_thread_lent()
    def _wait(self, futures: list[Future], use: Callable[[Any], object] | None, report: Callable[[], object]) -> None:
        start = time.monotonic()
        moved_at = looked_at = start
        while futures:
            time.sleep(min(0.1, 0.001 + (time.monotonic() - start) / 30))
            self._check_running()
            report()
            waiting = []
            for future in futures:
                if (status := future.status) == "cancelled":
                    raise _Lost
                if status == "error":
                    future.result()
                if status != "finished":
                    waiting.append(future)
                elif use:
                    use(future.result())
            if len(waiting) < len(futures):
                moved_at = looked_at = time.monotonic()
            elif time.monotonic() - looked_at > _STALLED_SECONDS / 10:
                paused, looked_at = self._stalled_by(), time.monotonic()
                moved_at = moved_at if paused else looked_at
                if looked_at - moved_at > _STALLED_SECONDS:
                    raise ResourceError(
                        f"The worker {paused} has paused for lack of memory, and the job waits for it. Restart it, "
                        "with more memory or fewer threads."
                    )
            futures = waiting

    def _stalled_by(self) -> str | None:
        """A paused worker, if nothing runs anywhere. Dask leaves such a worker its tasks, though it may never go on."""
        workers = self._worker_info()
        if any(info["metrics"]["task_counts"].get("executing") for info in workers.values()):
            return None
        return next((address for address, info in workers.items() if info["status"] == "paused"), None)

    def _cancel(self) -> None:
        if self._client.status == "running":
            self._client.cancel([future for future in self._submitted if future.status in ("pending", "lost")])

    def _explain(self, error: BaseException) -> None:
        if isinstance(error, KilledWorker):
            raise ResourceError(
                "Workers died again and again on one task of this job, most likely for lack of memory. Give each "
                "worker more, or fewer threads."
            ) from None
        if isinstance(error, Exception) and not isinstance(error, WidelimitError) and self._worker_info():
            self.check_versions()  # a worker that joined late may be unable to read its task at all

    def _check_running(self) -> None:
        if self._client.status != "running":
            raise ResourceError(
                "The Dask client is closed, or has lost its scheduler. Connect again, or compute without a cluster. "
                "A store keeps the work that was finished."
            )
