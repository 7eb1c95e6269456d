"""Running the generated code of a convolutional plan on all cores.

Every image is first paired with itself in float64, which yields its variances and the diagonal. Pairs then run in
float32, and those that float32 cannot do accurately run again in float64. The rare images for which that is
not enough go to the reference engine, which finds the pairs that need more digits.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from widelimit._llvm.machine import aligned_zeros
from widelimit._llvm.vectors import Format
from widelimit._util.checks import Array, spans
from widelimit._util.forking import unforked
from widelimit._util.memory import budget, require
from widelimit._util.progress import Advance
from widelimit._util.threads import run_all, thread_count
from widelimit.engines.accuracy.guard import Checked
from widelimit.engines.cpu.conditioning import safe_in_float32
from widelimit.engines.cpu.fields import FieldLayout
from widelimit.engines.cpu.head import Head
from widelimit.engines.cpu.image_code import SMALLEST_FLOAT32_GAP
from widelimit.engines.cpu.pair_code import Role
from widelimit.engines.cpu.recording import Recorder
from widelimit.engines.cpu.stages import Schedule, split_stages
from widelimit.engines.cpu.variant import Job, Variant
from widelimit.engines.reference import ReferenceEvaluator
from widelimit.networks.maths import NUMPY
from widelimit.networks.plan import Plan, is_kinked, walk

_ELEMENTS_PER_TASK = 50_000_000  # about a tenth of a second

# The head's input is a mean over many positions, so its rounding error is far below that of one element.
_SMALLEST_HEAD_GAP = 4e-6


class Images(NamedTuple):
    fields: dict[int, Array]  # (samples, fields), by bits
    safe: Array  # in float32
    fragile: Array  # even in float64
    inverse_norms: Array  # at the end of the body
    head: Array  # its fields
    diagonal: Array


class ImageEvaluator:
    def __init__(self, plan: Plan, vector_bits: int, *, tangent: bool) -> None:
        self._plan, self.tangent = plan, tangent
        self.schedule = schedule = Schedule(split_stages(plan))
        self.layout = FieldLayout(schedule.stages, plan.channels)
        self._vector_bits, self._lanes = vector_bits, vector_bits // 32
        self._variants: dict[tuple[int, Role], Variant] = {}
        self._reference = ReferenceEvaluator(plan, tangent, thread_count(), compiled=True)
        self._recorder = Recorder(schedule.stages, self.layout, vector_bits, tangent=tangent)
        self.field_scales = self._recorder.whole.code.field_scales
        self.head = Head(plan.head, vector_bits, tangent=tangent, carries_ntk=tangent, scale=1.0)
        self._watch_head = tangent and any(map(is_kinked, walk(plan.head)))
        self._rows_per_task = max(1, _ELEMENTS_PER_TASK // schedule.elements)
        self.largest_tile = 1024

    def variant(self, bits: int, role: Role) -> Variant:
        if (bits, role) not in self._variants:
            form = Format(bits, self._vector_bits // bits)
            with unforked():  # or each thread would make its own
                if (bits, role) not in self._variants:
                    self._variants[bits, role] = Variant(self.schedule, self.layout, form, role, tangent=self.tangent)
        return self._variants[bits, role]

    def working_bytes(self, side: int) -> int:
        # A thread has a float32 and a float64 workspace, and the first may keep its bands in float64. Pairs have
        # more bands alive at once than the recorder.
        per_thread = 4 * self._recorder.whole.code.workspace_bytes + 24 * self._lanes * self.layout.size
        per_sample = 40 * (self.layout.size + self.head.padded(side))
        return thread_count() * per_thread + 2 * self.schedule.targets.nbytes + side * per_sample

    def prepare(self, x: Array) -> Images:
        layout, (fields, ends) = self.layout, self._recorder.record(x)
        own, guard = self.head.own(np.maximum(ends[0], 0), ends[1]), self._reference.guard
        pixels, summaries = fields[:, : layout.pixels], fields[:, layout.pixels : layout.peaks.start]
        images, brightest = pixels.reshape(len(x), -1, layout.channels), np.abs(pixels).max(axis=1)
        peaks = [*fields[:, layout.peaks].T, *own.variances]
        found = guard.sensitivity(brightest**2 / layout.channels, peaks, own.end)
        safe = safe_in_float32(found, guard.precision, images, summaries, [brightest**2, *peaks, own.end])
        if (fragile := guard.safe_gaps(found) > 0).any():
            own.diagonal[fragile] = self._in_reference(pixels[fragile]).diagonal
        head, inverse_norms = self.head.fields(own.variances, 0 * own.end), NUMPY.reciprocal(np.sqrt(own.end))
        return Images({64: fields, 32: fields.astype(np.float32)}, safe, fragile, inverse_norms, head, own.diagonal)

    def _in_reference(self, pixels: Array) -> Checked:
        job = "The network magnifies the rounding error of these images, and checking that"
        require(self._reference.working_bytes(len(pixels)), budget(None), job, "Scale them down, or use smaller ones.")
        return self._reference.prepare(pixels)

    def tile(self, first: Images, second: Images, wanted: Array, advance: Advance, out: Array) -> None:
        height, width = wanted.shape
        ends = np.zeros((2, height, width))
        # The side that fills the lanes better is packed. The arithmetic, and so every bit, is the same either way.
        if width * -(-height // self._lanes) < 0.8 * height * -(-width // self._lanes):
            self._body(second, first, "first", wanted.T, ends.transpose(0, 2, 1), advance)
        else:
            self._body(first, second, "second", wanted, ends, advance)
        self.finish(first, second, ends, wanted, out)

    def finish(self, first: Images, second: Images, ends: Array, wanted: Array, out: Array) -> None:
        """Fill `out` from Σ and Θ at the end of the body."""
        self.head.apply(first.head, second.head, ends[0], ends[1], wanted)
        out[:] = ends[0]
        if first.fragile.any() or second.fragile.any():
            left, right = (self._in_reference(one.fields[64][:, : self.layout.pixels]) for one in (first, second))
            self._reference.tile(left, right, wanted & (first.fragile[:, None] | second.fragile), lambda _: None, out)

    def _body(self, single: Images, packed: Images, role: Role, wanted: Array, ends: Array, advance: Advance) -> None:
        """Fill `ends` with the wanted Σ and Θ. Its rows are the `single` images, and its columns the packed ones."""
        job = Job()

        def compute(bits: int, rows: Array, columns: slice, chosen: Array) -> Array:
            """Fill in the chosen entries of some rows against one pack, and return their smallest gaps."""
            gaps, used = np.ones(chosen.shape), chosen.any(axis=1)
            if used.any():
                variant = self.variant(bits, role)
                pack = aligned_zeros((self.layout.size, variant.format.lanes), variant.format.dtype)
                samples = packed.fields[bits][columns]
                pack[:, : len(samples)], pack[:, len(samples) :] = samples.T, samples[-1, :, None]
                out = variant.run(job, single.fields[bits], pack, rows[used])[:, :, : len(samples)]
                ends[:, rows[used], columns] = np.where(chosen[used], out[:2], ends[:, rows[used], columns])
                gaps[used] = out[2]
            return gaps

        def work(task: tuple[Array, slice]) -> int:
            rows, columns = task
            chosen = wanted[rows, columns]
            trusted = chosen & single.safe[rows, None] & packed.safe[columns]
            trusted &= compute(32, rows, columns, trusted) >= SMALLEST_FLOAT32_GAP
            trusted &= self.accurate(ends[:, rows, columns], single.inverse_norms[rows], packed.inverse_norms[columns])
            again = chosen & ~trusted
            for half in spans(again.shape[1], self._lanes // 2):
                compute(64, rows, slice(columns.start + half.start, columns.start + half.stop), again[:, half])
            return int(np.count_nonzero(chosen))

        run_all(work, self._tasks(wanted), threads=thread_count(), finished=advance, cancel=job.cancel)

    def accurate(self, ends: Array, inverse_norms1: Array, inverse_norms2: Array) -> Array:
        """Which Σ and Θ from float32 the head can take."""
        with np.errstate(all="ignore"):
            cosine = ends[0] * inverse_norms1[:, None] * inverse_norms2
        return np.isfinite(ends).all(axis=0) & ~(self._watch_head & (1 - np.abs(cosine) < _SMALLEST_HEAD_GAP))

    def _tasks(self, wanted: Array) -> Iterator[tuple[Array, slice]]:
        for columns in spans(wanted.shape[1], self._lanes):
            rows = np.flatnonzero(wanted[:, columns].any(axis=1))
            for span in spans(len(rows), self._rows_per_task):
                yield rows[span], columns
