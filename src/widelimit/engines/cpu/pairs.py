"""Running a body's generated code on all cores."""

import threading
from collections.abc import Callable, Iterator

import numpy as np

from widelimit._llvm.machine import Program, aligned_zeros, compiled
from widelimit._llvm.vectors import Format
from widelimit._util.checks import Array, spans
from widelimit._util.forking import unforked
from widelimit._util.threads import run_all, thread_count
from widelimit.engines.compiled.body import Body
from widelimit.engines.compiled.images import Place
from widelimit.engines.compiled.planes import Planes
from widelimit.engines.cpu.image_code import ImageCode
from widelimit.engines.cpu.pair_code import Role
from widelimit.engines.cpu.schedule import schedule_of

_ELEMENTS_PER_TASK = 50_000_000  # about a tenth of a second


class Variant:
    """The body in one format, compiled when it is first needed."""

    def __init__(self, body: Body, planes: Planes, form: Format, role: Role) -> None:
        self.format, self.elements, self.schedule = form, planes.elements, schedule_of(planes)
        self.code, self._settings = ImageCode(body, self.schedule, form, role), body.settings.astype(form.dtype)
        self._program: Program | None = None

    def run(self, job: "Job", samples: Array, pack: Array, rows: Array) -> Array:
        """Σ, Θ and the smallest gap, as (3, rows, lanes)."""
        if (program := self._program) is None:
            with unforked():  # or each thread would compile its own
                self._program = program = compiled(self.code.text)
        out = np.empty((len(rows), 3, self.format.lanes))
        tables = self.schedule.lines, self.schedule.targets, self.schedule.weights
        data = job.workspace(self), samples, pack, self._settings
        program(*data, *tables, rows.astype(np.int32), len(rows), out, job.stop)
        return out.transpose(1, 0, 2)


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


class CpuPairs:
    largest_tile = 1024

    def __init__(self, body: Body, vector_bits: int) -> None:
        self._body, self._schedule, self._vector_bits = body, schedule_of(body.planes), vector_bits
        self._variants: dict[tuple[int, Role], Variant] = {}

    def variant(self, bits: int, role: Role) -> Variant:
        if (bits, role) not in self._variants:
            form = Format(bits, self._vector_bits // bits)
            self._variants[bits, role] = Variant(self._body, self._body.planes, form, role)
        return self._variants[bits, role]

    def working_bytes(self, side: int) -> int:
        return 2 * (self._schedule.targets.nbytes + self._schedule.weights.nbytes)

    def run(self, first: Array, second: Array, chosen: Array, ends: Array, done: Callable[[Place], None]) -> None:
        if not chosen.any():
            return
        (height, width), lanes = chosen.shape, self._vector_bits // (8 * first.itemsize)
        # The side that fills the lanes better is packed. The arithmetic, and so every bit, is the same either way.
        if swapped := width * -(-height // lanes) < 0.8 * height * -(-width // lanes):
            first, second, chosen, ends = second, first, chosen.T, ends.transpose(0, 2, 1)
        variant, job = self.variant(8 * first.itemsize, "first" if swapped else "second"), Job()

        def tasks() -> Iterator[tuple[Array, Array]]:
            # The few pairs that need float64 mostly share their images, which then share a pack.
            order = np.argsort(-chosen.sum(axis=0), kind="stable")
            for columns in (order[span] for span in spans(len(second), lanes)):
                rows = np.flatnonzero(chosen[:, columns].any(axis=1))
                for span in spans(len(rows), max(1, _ELEMENTS_PER_TASK // self._body.planes.elements)):
                    yield rows[span], columns

        def work(task: tuple[Array, Array]) -> Place:
            (rows, columns), pack = task, aligned_zeros((self._body.size, lanes), first.dtype)
            samples = second[columns]
            pack[:, : len(samples)], pack[:, len(samples) :] = samples.T, samples[-1, :, None]
            out = variant.run(job, first, pack, rows)[:, :, : len(samples)]
            place = rows[:, None], columns
            ends[:, *place] = np.where(chosen[place], out, ends[:, *place])
            return place[::-1] if swapped else place

        run_all(work, tasks(), threads=thread_count(), finished=done, cancel=job.cancel)
