"""One compiled form of a plan's body, and what the threads that run it share."""

import threading

import numpy as np

from widelimit._llvm.machine import Program, aligned_zeros
from widelimit._llvm.vectors import Format
from widelimit._util.checks import Array
from widelimit._util.forking import unforked
from widelimit.engines.cpu.fields import FieldLayout
from widelimit.engines.cpu.image_code import ImageCode
from widelimit.engines.cpu.pair_code import Role
from widelimit.engines.cpu.stages import Schedule


class Variant:
    """The body in one format, compiled when it is first needed."""

    def __init__(self, schedule: Schedule, layout: FieldLayout, form: Format, role: Role, *, tangent: bool) -> None:
        self.format, self.schedule = form, schedule
        self.code = ImageCode(schedule, layout, form, role, tangent=tangent)
        self._program: Program | None = None

    def run(self, job: "Job", samples: Array, pack: Array, rows: Array) -> Array:
        """Σ, Θ and the smallest gap, as (3, rows, lanes)."""
        if (program := self._program) is None:
            with unforked():  # or each thread would compile its own
                self._program = program = self._program or Program(self.code.text)
        out, tables = np.empty((len(rows), 3, self.format.lanes)), (self.schedule.lines, self.schedule.targets)
        program(job.workspace(self), samples, pack, *tables, rows.astype(np.int32), len(rows), out, job.stop)
        return out.transpose(1, 0, 2)


class Job:
    """What the threads of one call share: a flag that stops them, and a workspace each."""

    def __init__(self) -> None:
        self.stop = np.zeros(1, np.uint8)
        self._workspaces: dict[tuple[int, Variant], Array] = {}

    def cancel(self) -> None:
        self.stop[0] = 1

    def workspace(self, variant: Variant) -> Array:
        key = threading.get_ident(), variant
        if key not in self._workspaces:
            self._workspaces[key] = aligned_zeros((variant.code.workspace_bytes,), np.dtype(np.uint8))
        return self._workspaces[key]
