"""Running work on all cores in a way that Ctrl-C can stop."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_alone: ContextVar[bool] = ContextVar("alone", default=False)


def thread_count() -> int:
    """The usable cores, or fewer if OMP_NUM_THREADS says so, as joblib and Dask workers do."""
    if _alone.get():
        return 1
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(_cores(), int(limit)) if limit.isdecimal() and int(limit) > 0 else _cores()


@contextmanager
def single_threaded() -> Iterator[None]:
    """For work that is itself one of many side by side."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


@cache
def _cores() -> int:
    import joblib  # unlike os.cpu_count, it knows affinity masks and container quotas

    return joblib.cpu_count()


def run_all(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    threads: int,
    finished: Callable[[Result], object] = lambda result: None,
    cancel: Callable[[], object] = lambda: None,
) -> None:
    """Call `work` on each item. `finished` runs in the caller's thread; `cancel` tells running work to give up."""
    if _alone.get() and threading.current_thread() is not threading.main_thread():  # no Ctrl-C comes to a worker
        for item in items:
            finished(work(item))
        return
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 8 * threads:
                finished(_result(pending.popleft()))
        while pending:
            finished(_result(pending.popleft()))
    except BaseException:
        cancel()
        pool.shutdown(wait=False, cancel_futures=True)  # a worker may be in the compiler, which nothing can stop
        raise
    pool.shutdown()


def run_brief(work: Callable[[Item], object], items: Iterable[Item], *, alone: bool = False) -> None:
    """For items of some milliseconds at most. A single one is not worth starting a thread."""
    if len(items := list(items)) > 1 and not alone and thread_count() > 1:
        run_all(work, items, threads=thread_count())
    else:
        for item in items:
            work(item)


def interruptible(work: Callable[[], Result], *, quick: bool = False) -> Result:
    """Make one long LAPACK or LLVM call in a side thread, since Python handles Ctrl-C only between calls."""
    if quick:
        return work()
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return _result(future)


def _result(future: Future[Result]) -> Result:
    # A wait with no timeout ignores Ctrl-C on Windows, and wherever another thread received the signal.
    while not future.done():
        wait([future], timeout=0.2)
    return future.result()
