"""Time and memory measurements that the benchmarks share."""

import ctypes
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

_RANDOM = np.random.default_rng(0)


def noise(count: int, shape: tuple[int, ...]) -> np.ndarray:
    return _RANDOM.standard_normal((count, *shape), np.float32)


def on_new_samples(
    function: Callable[..., object], rows: int, columns: int, shape: tuple[int, ...], calls: int
) -> Callable[[], object]:
    """The engine remembers part of its work on an image, so every timed call gets others."""
    inputs = [(noise(rows, shape), noise(columns, shape)) for _ in range(calls)]
    return lambda: function(*inputs.pop())


def best_seconds(calls: dict[str, Callable[[], object]], rounds: int, rest: float = 0) -> dict[str, float]:
    """The best time of each call. They take turns, so that a busy spell of the machine hits all of them.

    After a library's call its threads spin for a while. A `rest`, in seconds, keeps that out of the next call's time.
    """
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(rest)
            start = time.perf_counter()
            call()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def _peak() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def time_and_memory(call: Callable[[], Any]) -> tuple[Any, float, int]:
    """A call's result, its seconds, and the most that the process's resident memory grew during it. Linux only."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = _peak(), time.perf_counter()
    result = call()
    return result, time.perf_counter() - start, _peak() - before


def peak_megabytes(call: Callable[[], np.ndarray]) -> tuple[float, float]:
    """The process's most resident memory during a call, and the part that the call added. Both without its result."""
    ctypes.CDLL(None).malloc_trim(0)  # what the allocator has kept would hide the growth
    result, _, growth = time_and_memory(call)
    return (_peak() - result.nbytes) / 1e6, max(growth - result.nbytes, 0) / 1e6


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    """Memory that an earlier measurement freed would otherwise hide this one's growth."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print_row(*["---"] * len(names))
