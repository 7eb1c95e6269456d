"""A real Dask scheduler and workers, as processes on loopback."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

_INHERITED = os.environ.get("PYTHONPATH", "").split(os.pathsep)


class Processes(ExitStack):
    def __init__(self, folder, *, stealing=True):
        from distributed import Client

        super().__init__()
        self._folder, self._file = folder, str(folder / "scheduler.json")
        self._settings = os.environ | {"DASK_DISTRIBUTED__SCHEDULER__WORK_STEALING": str(stealing)}
        self.scheduler = self._start("scheduler", "--port", "0", "--dashboard-address", "127.0.0.1:0")
        self.client = self.enter_context(Client(scheduler_file=self._file, timeout=60, set_as_default=False))
        self.address = self.client.scheduler.address

    def add_worker(self, *, memory="4GB", threads=1, source=None):
        """`source` is a folder whose packages it imports first."""
        flags = ("--no-nanny", "--nthreads", str(threads), "--memory-limit", memory, "--local-directory", self._folder)
        return self._start("worker", *flags, source=source)

    def _start(self, role, *flags, source=None):
        common = ("--host", "127.0.0.1", "--no-dashboard", "--scheduler-file", self._file)
        path = os.pathsep.join(str(part) for part in (source, Path(__file__).parent, *_INHERITED) if part)
        log = self.enter_context((self._folder / f"{role}.log").open("a"))
        process = subprocess.Popen(
            [sys.executable, "-m", "dask", role, *common, *flags], env=self._settings | {"PYTHONPATH": path}, stderr=log
        )
        self.callback(process.wait)
        self.callback(process.kill)
        return process


class LoggingKernel:
    """The Gaussian kernel. Each call takes `seconds`, and then logs its process and its number of entries."""

    fingerprint = "logging"

    def __init__(self, log, seconds=0.0):
        self.log, self.seconds = log, seconds
        log.touch()

    def __call__(self, x1, x2):
        time.sleep(self.seconds)
        with self.log.open("a") as file:
            file.write(f"{os.getpid()} {len(x1) * len(x2)}\n")
        return gaussian(x1, x2)

    @property
    def calls(self):
        return [tuple(map(int, line.split())) for line in self.log.read_text().splitlines()]

    @property
    def processes(self):
        return {process for process, _ in self.calls}

    @property
    def entries(self):
        return sum(entries for _, entries in self.calls)


def gaussian(a, b):
    return np.exp(-np.square(a[:, None] - b).sum(axis=2) / 8)


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
