"""The state of a distillation, and the file from which it continues."""

import logging
import time
from pathlib import Path
from typing import NamedTuple

from widelimit._util.array_files import read_arrays, write_arrays
from widelimit._util.atomic import check_writable, replacing
from widelimit._util.checks import Array
from widelimit._util.errors import WidelimitError

_log = logging.getLogger(__name__)
_FORMAT, _VERSION = "widelimit-distillation", 1
_SECONDS_BETWEEN_WRITES = 5


class State(NamedTuple):
    """A row of each array belongs to one sample: its values, and then its targets."""

    done: int
    small: Array
    mean: Array  # Adam's running means of the slopes, and of their squares
    square: Array


class Checkpoint:
    """`job` names all that decides the result. With no `path`, it keeps nothing."""

    def __init__(self, path: Path | None, job: dict[str, object]) -> None:
        self._path, self._job, self._written = path, job, time.monotonic()
        if path:
            check_writable(path)

    def read(self) -> State | None:
        if not (self._path and self._path.exists()):
            return None
        content, arrays = read_arrays(self._path, _FORMAT, _VERSION)
        if others := [name for name, value in self._job.items() if content["job"].get(name) != value]:
            raise WidelimitError(
                f"{self._path} is the checkpoint of another distillation, which differs in: {', '.join(others)}. "
                "Repeat that one's settings to continue it, or delete the file to start anew."
            )
        _log.info("Continuing from %s, after %s steps.", self._path, f"{content['done']:,}")
        return State(content["done"], **arrays)

    def write(self, state: State) -> None:
        if self._path:
            arrays = state._asdict()
            with replacing(self._path) as temporary:
                write_arrays(temporary, _FORMAT, _VERSION, {"job": self._job, "done": arrays.pop("done")}, arrays)
        self._written = time.monotonic()

    def write_if_due(self, state: State) -> None:
        if time.monotonic() - self._written > _SECONDS_BETWEEN_WRITES:
            self.write(state)
