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
from widelimit.engines.cpu.pair_code import Lanes, Role, Wanted
from widelimit.engines.cpu.schedule import schedule_of
from widelimit.engines.cpu.slope_code import SlopeCode

_ELEMENTS_PER_TASK = 25_000_000  # a few hundredths of a second, so that no thread waits long for the last
_USES_WORTH_INTERLEAVING = 50  # of a field, in one pair
_MOST_ROWS_BACKWARD = 64  # of a task, whose pack adds up their slopes in float32


class Variant:
    """The body in one format, compiled when it is first needed. With `wanted` slopes, it is the backward pass."""

    def __init__(self, body: Body, planes: Planes, lanes: Lanes, wanted: Wanted | None = None) -> None:
        self.lanes, self.format, self.elements = lanes, lanes.format, planes.elements
        self.schedule = schedule = schedule_of(planes, whole=wanted is not None)
        self.code = SlopeCode(body, schedule, lanes, wanted) if wanted else ImageCode(body, schedule, lanes)
        self._lines, self._settings = schedule.lines, body.settings.astype(self.format.dtype)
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
        if (abreast := self.lanes.abreast) > 1:
            grouped = samples[np.resize(rows, (len(out), abreast))]
            samples, rows = np.ascontiguousarray(grouped.mT), np.arange(len(out))
        tables = self._lines, self.schedule.targets, self.schedule.weights
        data = job.workspace(self), samples, pack, self._settings
        program(*data, *tables, rows.astype(np.int32), len(rows), out, job.stop, *slopes)

    def _room(self, rows: Array) -> Array:
        """For the three vectors of each turn, as (turns, 3, pack, abreast)."""
        return np.zeros((-(-len(rows) // self.lanes.abreast), 3, self.lanes.of_pack.lanes, self.lanes.abreast))

    def run(self, job: "Job", samples: Array, pack: Array, rows: Array) -> Array:
        """Σ, Θ and the smallest gap, as (3, rows, pack)."""
        self._call(job, samples, pack, rows, out := self._room(rows))
        return out.transpose(1, 0, 3, 2).reshape(3, -1, out.shape[2])[:, : len(rows)]

    def run_back(
        self, job: "Job", samples: Array, pack: Array, rows: Array, seeds: Array, of_pack: Array
    ) -> tuple[Array, Array]:
        """From the slopes in Σ and Θ, as (2, rows, up to pack). Returns those of the rows and of the settings."""
        out, of_settings = self._room(rows), np.zeros((len(self._settings), self.format.lanes))
        turn, place = np.divmod(np.arange(len(rows)), self.lanes.abreast)
        out[turn, :2, : seeds.shape[2], place] = seeds.transpose(1, 0, 2)
        of_rows = np.empty((len(out), len(pack), self.lanes.abreast), pack.dtype)
        self._call(job, samples, pack, rows, out, of_rows, of_pack, of_settings)
        return of_rows[turn, :, place], of_settings.sum(axis=1)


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


def _tasks(chosen: Array, lanes: Lanes, most_turns: int) -> Iterator[tuple[Array, Array]]:
    # The few pairs that need float64 mostly share their images, which then share a pack.
    counts = chosen.sum(axis=0)
    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    for columns in (order[span] for span in spans(len(order), lanes.of_pack.lanes)):
        rows = np.flatnonzero(chosen[:, columns].any(axis=1))
        for span in spans(len(rows), lanes.abreast * max(1, most_turns)):
            yield rows[span], columns


class CpuPairs:
    largest_tile = 1024

    def __init__(self, body: Body, vector_bits: int) -> None:
        self._body, self._schedule, self._vector_bits = body, schedule_of(body.planes), vector_bits
        self._variants: dict[tuple[Lanes, Wanted | None], Variant] = {}

    def variant(self, bits: int, role: Role, wanted: Wanted | None = None, abreast: int = 1) -> Variant:
        if (key := (Lanes(Format(bits, self._vector_bits // bits), role, abreast), wanted)) not in self._variants:
            self._variants[key] = Variant(self._body, self._body.planes, *key)
        return self._variants[key]

    def _arrangement(self, chosen: Array, bits: int, abreast: int) -> tuple[Role, int]:
        """The one that fills the lanes best. The arithmetic, and so every bit of a value, is the same in all."""
        height, width = (int(chosen.any(axis=axis).sum()) for axis in (1, 0))
        lanes = self._vector_bits // bits
        costs: dict[tuple[Role, int], float] = {
            ("second", 1): height * -(-width // lanes),
            ("first", 1): 1.25 * width * -(-height // lanes),  # one more program to compile
        }
        # The widest vectors wait for the pack's fields to come from the cache, and a narrower pack has fewer.
        if self._vector_bits == 512 and self._body.planes.elements > _USES_WORTH_INTERLEAVING * self._body.size:
            costs["second", abreast] = 0.85 * -(-height // abreast) * -(-width * abreast // lanes)
        return min(costs, key=costs.__getitem__)

    def working_bytes(self, side: int) -> int:
        return 2 * (self._schedule.targets.nbytes + self._schedule.weights.nbytes)

    def backward_bytes(self, side: int) -> int:
        """For each thread, a workspace and the results that wait to be added up."""
        variant = self.variant(32, "second", Wanted(sample=True, pack=True, settings=False))
        waiting = 72 * self._body.size * (min(side, _MOST_ROWS_BACKWARD) + 8)
        return thread_count() * (variant.code.workspace_bytes + waiting)

    def run(self, first: Array, second: Array, chosen: Array, ends: Array, done: Callable[[Place], None]) -> None:
        if not chosen.any():
            return
        role, abreast = self._arrangement(chosen, 8 * first.itemsize, 2)
        if swapped := role == "first":
            first, second, chosen, ends = second, first, chosen.T, ends.mT
        variant, job = self.variant(8 * first.itemsize, role, None, abreast), Job()

        def work(task: tuple[Array, Array]) -> Place:
            rows, columns = task
            out = variant.run(job, first, packed(second[columns], variant.lanes.of_pack.lanes), rows)
            place = rows[:, None], columns
            ends[:, *place] = np.where(chosen[place], out[:, :, : len(columns)], ends[:, *place])
            return place[::-1] if swapped else place

        tasks = _tasks(chosen, variant.lanes, _ELEMENTS_PER_TASK // variant.elements)
        run_all(work, tasks, threads=thread_count(), finished=done, cancel=job.cancel)

    def run_back(self, first: Array, second: Array, seeds: Array, slopes: Slopes) -> None:
        if not (chosen := np.logical_or(*seeds)).any():
            return
        (role, abreast), (of_first, of_second, of_settings) = self._arrangement(chosen, 8 * first.itemsize, 4), slopes
        if role == "first":
            first, second, of_first, of_second, chosen, seeds = second, first, of_second, of_first, chosen.T, seeds.mT
        wanted = Wanted(*(one is not None for one in (of_first, of_second, of_settings)))
        variant, job = self.variant(8 * first.itemsize, role, wanted, abreast), Job()

        def work(task: tuple[Array, Array]) -> list[tuple[Array | slice, Array]]:
            (rows, columns), width = task, variant.lanes.of_pack.lanes
            of_pack = aligned_zeros((self._body.size, width, abreast), first.dtype)
            pack, part = packed(second[columns], width), seeds[:, rows[:, None], columns]
            of_rows, of_all = variant.run_back(job, first, pack, rows, part, of_pack)
            of_columns = np.einsum("fca->cf", of_pack[:, : len(columns)])
            return [(rows, of_rows), (columns, of_columns), (slice(None), of_all)]

        def add(parts: list[tuple[Array | slice, Array]]) -> None:
            for total, (place, part) in zip((of_first, of_second, of_settings), parts, strict=True):
                if total is not None:
                    total[place] += part

        most_turns = min(_ELEMENTS_PER_TASK // (4 * variant.elements), _MOST_ROWS_BACKWARD // abreast)
        run_all(
            work, _tasks(chosen, variant.lanes, most_turns), threads=thread_count(), finished=add, cancel=job.cancel
        )
