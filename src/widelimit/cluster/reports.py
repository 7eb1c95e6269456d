"""Progress, from a task on a worker to the call that waits for it."""

import math
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from distributed import Client, Reschedule

from widelimit._util.progress import Advance

_TOPIC = "widelimit"  # one for all, since a scheduler never forgets a topic
_SECONDS_PER_REPORT = 0.5
_subscribed: weakref.WeakSet[Client] = weakref.WeakSet()
_done: dict[str, dict[int, int]] = {}  # by channel and label


class Reporter:
    """The task's end."""

    def __init__(self, worker: Any, channel: str | None, label: int | None) -> None:
        self._worker, self._channel, self._label = worker, channel, label
        self._task = worker.state.tasks.get(worker.get_current_task())
        self._done, self._sent_at = 0, -math.inf

    def advance(self, units: int) -> None:
        if self._task and self._task.state == "cancelled":  # Dask cannot stop a running task, so it stops itself
            raise Reschedule
        self._done += units
        if time.monotonic() - self._sent_at > _SECONDS_PER_REPORT:
            self.send()

    def send(self) -> None:
        if self._channel and self._label is not None and self._done:
            self._worker.log_event(_TOPIC, (self._channel, self._label, self._done))
            self._sent_at = time.monotonic()


@contextmanager
def listening(client: Client, advance: Advance | None) -> Iterator[tuple[str | None, Callable[[], None]]]:
    """Yield a channel for tasks, and a function that passes on their reports in the caller's thread."""
    if advance is None:
        yield None, lambda: None
        return
    if client not in _subscribed:
        client.subscribe_topic(_TOPIC, _hear)
        _subscribed.add(client)
    channel, counted = uuid.uuid4().hex, 0

    def report() -> None:
        nonlocal counted
        total = sum(_done[channel].copy().values())
        advance(total - counted)
        counted = total

    _done[channel] = {}
    try:
        yield channel, report
    finally:
        del _done[channel]


def _hear(event: tuple[float, tuple[str, int, int]]) -> None:
    channel, label, units = event[1]
    if (done := _done.get(channel)) is not None:
        done[label] = max(units, done.get(label, 0))  # a task may run twice
