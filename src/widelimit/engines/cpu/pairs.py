"""Running a body's generated code on all cores, forward and backward."""

import copy
import threading
from collections.abc import Callable, Iterator

import numpy as np

from widelimit._llvm.machine import Program, aligned_zeros, compiled
from widelimit._llvm.vectors import Format
from widelimit._util.checks import Array, spans
from widelimit._util.forking import unforked
from widelimit._util.threads import run_all, thread_count
from widelimit.engines.compiled.body import Body
from widelimit.engines.compiled.images import Place, Slopes
from widelimit.engines.compiled.planes import Planes
from widelimit.engines.cpu.image_code import ImageCode
from widelimit.engines.cpu.pair_code import Role, Wanted
from widelimit.engines.cpu.schedule import schedule_of
from widelimit.engines.cpu.slope_code import SlopeCode

_ELEMENTS_PER_TASK = 50_000_000  # about a tenth of a second
_MOST_ROWS_BACKWARD = 64  # of a task, whose pack adds up their slopes in float32


class Variant:
    """The body in one format, compiled when it is first needed. With `wanted` slopes, it is the backward pass."""

    def __init__(self, body: Body, planes: Planes, form: Format, role: Role, wanted: Wanted | None = None) -> None:
        self.format, self.elements, self._settings = form, planes.elements, body.settings.astype(form.dtype)
        self.schedule = schedule = schedule_of(planes, whole=wanted is not None)
        self.code = SlopeCode(body, schedule, form, role, wanted) if wanted else ImageCode(body, schedule, form, role)
        self._lines = schedule.lines
        self._program: Program | None = None

    def limited_to(self, planes: Planes) -> "Variant":
        """The same code, on only some of its planes."""
        limited = copy.copy(self)
        limited.elements, limited._lines = planes.elements, self.schedule.lines_of(planes)
        return limited

    def _call(self, job: "Job", samples: Array, pack: Array, rows: Array, out: Array, *slopes: Array) -> None:
        if (program := self._program) is None:
            with unforked():  # or each thread would compile its own
                self._program = program = compiled(self.code.text)
        tables = self._lines, self.schedule.targets, self.schedule.weights
        data = job.workspace(self), samples, pack, self._settings
        program(*data, *tables, rows.astype(np.int32), len(rows), out, job.stop, *slopes)

    def run(self, job: "Job", samples: Array, pack: Array, rows: Array) -> Array:
        """Σ, Θ and the smallest gap, as (3, rows, lanes)."""
        self._call(job, samples, pack, rows, out := np.empty((len(rows), 3, self.format.lanes)))
        return out.transpose(1, 0, 2)

    def run_back(
        self, job: "Job", samples: Array, pack: Array, rows: Array, seeds: Array, of_pack: Array
    ) -> tuple[Array, Array]:
        """From the slopes in Σ and Θ, as (2, rows, up to lanes). Returns those of the rows and of the settings."""
        out, of_settings = (
            np.zeros((len(rows), 3, self.format.lanes)),
            np.zeros((len(self._settings), self.format.lanes)),
        )
        out[:, :2, : seeds.shape[2]] = seeds.transpose(1, 0, 2)
        of_rows = np.empty((len(rows), pack.shape[-2]), pack.dtype)
        self._call(job, samples, pack, rows, out, of_rows, of_pack, of_settings)
        return of_rows, of_settings.sum(axis=1)


class Job:
    """What the threads of one call share: a flag that stops them, and a workspace each."""

    def __init__(self) -> None:
        self.stop = np.zeros(1, np.uint8)
        self._workspaces: dict[int, Array] = {}

    def cancel(self) -> None:
        self.stop[0] = 1

    def workspace(self, variant: Variant) -> Array:
        if (thread := threading.get_ident()) not in self._workspaces:
            self._workspaces[thread] = aligned_zeros((variant.code.workspace_bytes,), np.dtype(np.uint8))
        return self._workspaces[thread]


def packed(samples: Array, lanes: int) -> Array:
    """Spare lanes repeat the last sample."""
    pack = aligned_zeros((samples.shape[1], lanes), samples.dtype)
    pack[:, : len(samples)], pack[:, len(samples) :] = samples.T, samples[-1, :, None]
    return pack


def _packs_the_first(chosen: Array, lanes: int) -> bool:
    """Whether that side fills the lanes better. The arithmetic, and so every bit, is the same either way."""
    height, width = (np.count_nonzero(chosen.any(axis=axis)) for axis in (1, 0))
    return bool(width * -(-height // lanes) < 0.8 * height * -(-width // lanes))


def _tasks(chosen: Array, lanes: int, most_rows: int) -> Iterator[tuple[Array, Array]]:
    # The few pairs that need float64 mostly share their images, which then share a pack.
    counts = chosen.sum(axis=0)
    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    for columns in (order[span] for span in spans(len(order), lanes)):
        rows = np.flatnonzero(chosen[:, columns].any(axis=1))
        for span in spans(len(rows), max(1, most_rows)):
            yield rows[span], columns


class CpuPairs:
    largest_tile = 1024

    def __init__(self, body: Body, vector_bits: int) -> None:
        self._body, self._schedule, self._vector_bits = body, schedule_of(body.planes), vector_bits
        self._variants: dict[tuple[int, Role, Wanted | None], Variant] = {}

    def variant(self, bits: int, role: Role, wanted: Wanted | None = None) -> Variant:
        if (key := (bits, role, wanted)) not in self._variants:
            form = Format(bits, self._vector_bits // bits)
            self._variants[key] = Variant(self._body, self._body.planes, form, role, wanted)
        return self._variants[key]

    def working_bytes(self, side: int) -> int:
        return 2 * (self._schedule.targets.nbytes + self._schedule.weights.nbytes)

    def backward_bytes(self, side: int) -> int:
        """For each thread, a workspace and the results that wait to be added up."""
        variant = self.variant(32, "second", Wanted(sample=True, pack=True, settings=False))
        return thread_count() * (
            variant.code.workspace_bytes + 72 * self._body.size * (min(side, _MOST_ROWS_BACKWARD) + 8)
        )

    def run(self, first: Array, second: Array, chosen: Array, ends: Array, done: Callable[[Place], None]) -> None:
        if not chosen.any():
            return
        lanes = self._vector_bits // (8 * first.itemsize)
        if swapped := _packs_the_first(chosen, lanes):
            first, second, chosen, ends = second, first, chosen.T, ends.transpose(0, 2, 1)
        variant, job = self.variant(8 * first.itemsize, "first" if swapped else "second"), Job()

        def work(task: tuple[Array, Array]) -> Place:
            rows, columns = task
            out = variant.run(job, first, packed(second[columns], lanes), rows)[:, :, : len(columns)]
            place = rows[:, None], columns
            ends[:, *place] = np.where(chosen[place], out, ends[:, *place])
            return place[::-1] if swapped else place

        tasks = _tasks(chosen, lanes, _ELEMENTS_PER_TASK // variant.elements)
        run_all(work, tasks, threads=thread_count(), finished=done, cancel=job.cancel)

    def run_back(self, first: Array, second: Array, seeds: Array, slopes: Slopes) -> None:
        if not (chosen := np.logical_or(*seeds)).any():
            return
        lanes, (of_first, of_second, of_settings) = self._vector_bits // (8 * first.itemsize), slopes
        if swapped := _packs_the_first(chosen, lanes):
            first, second, of_first, of_second = second, first, of_second, of_first
            chosen, seeds = chosen.T, seeds.transpose(0, 2, 1)
        wanted = Wanted(*(one is not None for one in (of_first, of_second, of_settings)))
        variant, job = self.variant(8 * first.itemsize, "first" if swapped else "second", wanted), Job()

        def work(task: tuple[Array, Array]) -> list[tuple[Array | slice, Array]]:
            (rows, columns), of_pack = task, aligned_zeros((self._body.size, lanes), first.dtype)
            pack, part = packed(second[columns], lanes), seeds[:, rows[:, None], columns]
            of_rows, of_all = variant.run_back(job, first, pack, rows, part, of_pack)
            return [(rows, of_rows), (columns, of_pack.T[: len(columns)]), (slice(None), of_all)]

        def add(parts: list[tuple[Array | slice, Array]]) -> None:
            for total, (place, part) in zip((of_first, of_second, of_settings), parts, strict=True):
                if total is not None:
                    total[place] += part

        tasks = _tasks(chosen, lanes, min(_ELEMENTS_PER_TASK // (4 * variant.elements), _MOST_ROWS_BACKWARD))
        run_all(work, tasks, threads=thread_count(), finished=add, cancel=job.cancel)
