"""Each image paired with itself in float64, which yields its variances at every step, and its final Σ and Θ."""

import hashlib
from dataclasses import replace

import numpy as np

from widelimit._llvm.machine import aligned_zeros
from widelimit._llvm.vectors import Format
from widelimit._util.checks import Array, spans
from widelimit._util.lazy import lazy_property
from widelimit._util.threads import run_all, thread_count
from widelimit.engines.cpu.fields import FieldLayout
from widelimit.engines.cpu.stages import Schedule, Stage
from widelimit.engines.cpu.variant import Job, Variant
from widelimit.networks.plan import Collapse

_ELEMENTS_PER_TASK = 25_000_000
_ELEMENTS_WORTH_COMPILING = 1_000_000_000  # about half a second
_MOST_REMEMBERED = 50_000  # images, of 200 bytes each


class Recorder:
    """After a global pool, Σ and Θ cost as much as two pairs, and the variances very little. So it remembers the
    former, for the training images that every tile and every prediction brings again.
    """

    def __init__(self, stages: list[Stage], layout: FieldLayout, vector_bits: int, *, tangent: bool) -> None:
        self._stages, self._layout, self._tangent = stages, layout, tangent
        self.whole = Variant(
            Schedule(stages, itself=True), layout, Format(64, vector_bits // 64), "both", tangent=tangent
        )
        self._ends: dict[bytes, list[float]] = {}
        self._repeated_elements = 0

    @lazy_property
    def _variances_only(self) -> Variant:
        stages = [*self._stages[:-1], replace(self._stages[-1], end=Collapse(all_pairs=False))]
        return Variant(Schedule(stages), self._layout, self.whole.format, "both", tangent=self._tangent)

    def record(self, x: Array) -> tuple[Array, Array]:
        """The fields as (samples, fields), and Σ and Θ as (2, samples)."""
        fields, ends = np.empty((len(x), self._layout.size)), np.empty((2, len(x)))
        pixels = fields[:, : self._layout.pixels]
        pixels[:] = x.reshape(len(x), -1)
        if self._stages[-1].end != Collapse(all_pairs=True):
            self._run(self.whole, fields, ends, np.arange(len(x)))
            return fields, ends

        keys = [hashlib.sha1(image, usedforsecurity=False).digest() for image in pixels]
        remembered = [self._ends.get(key) for key in keys]
        known = np.array([pair is not None for pair in remembered])
        self._repeated_elements += int(known.sum()) * self.whole.schedule.elements
        known &= self._repeated_elements >= _ELEMENTS_WORTH_COMPILING
        self._run(self.whole, fields, ends, np.flatnonzero(~known))
        if known.any():
            self._run(self._variances_only, fields, ends, np.flatnonzero(known))
            ends[:, known] = np.transpose([pair for pair in remembered if pair])
        if len(self._ends) > _MOST_REMEMBERED:
            self._ends.clear()
        self._ends.update(zip(keys, ends.T.tolist(), strict=True))
        return fields, ends

    def _run(self, variant: Variant, fields: Array, ends: Array, chosen: Array) -> None:
        layout, lanes, job, threads = self._layout, variant.format.lanes, Job(), thread_count()

        def record(span: slice) -> None:
            rows = chosen[span]
            packs = aligned_zeros((-(-len(rows) // lanes), layout.size, lanes), fields.dtype)
            by_sample, places = packs.transpose(0, 2, 1), np.divmod(np.arange(len(rows)), lanes)
            by_sample[*places, : layout.pixels] = fields[rows, : layout.pixels]
            results = variant.run(job, job.stop, packs, np.arange(len(packs)))
            ends[:, rows], fields[rows] = results[:2].reshape(2, -1)[:, : len(rows)], by_sample[places]

        packs_per_task = max(
            1, min(_ELEMENTS_PER_TASK // variant.schedule.elements, len(chosen) // (4 * threads * lanes))
        )
        run_all(record, spans(len(chosen), lanes * packs_per_task), threads=threads, cancel=job.cancel)
