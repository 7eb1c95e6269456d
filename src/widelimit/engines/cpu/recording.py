"""Each image paired with itself in float64, which yields its variances at every step, and its final Σ and Θ."""

import hashlib
from dataclasses import replace

import numpy as np

from widelimit._llvm.machine import aligned_zeros
from widelimit._llvm.vectors import Format
from widelimit._util.checks import Array, spans
from widelimit._util.threads import run_all, thread_count
from widelimit.engines.compiled.body import Body
from widelimit.engines.compiled.planes import Planes
from widelimit.engines.cpu.pair_code import Lanes, Wanted
from widelimit.engines.cpu.pairs import Job, Variant, packed
from widelimit.networks.plan import Collapse

_ELEMENTS_PER_TASK = 25_000_000
_MOST_REMEMBERED = 50_000  # images, of 200 bytes each


class CpuRecorder:
    """After a global pool, Σ and Θ cost as much as a few pairs, and the variances very little. So it remembers the
    former, for the training images that every tile and every prediction brings again.
    """

    def __init__(self, body: Body, vector_bits: int) -> None:
        self._body, self._format, stages = body, Format(64, vector_bits // 64), body.planes.stages
        self.whole = Variant(body, Planes(stages, itself=True), Lanes(self._format, "both"))
        self._near = Planes([*stages[:-1], replace(stages[-1], end=Collapse(all_pairs=False))])  # for the variances
        self._variances_only = self.whole.limited_to(self._near)
        self._ends: dict[bytes, list[float]] = {}
        self._backward: dict[bool, Variant] = {}

    def working_bytes(self) -> int:
        # It covers the pairs too, which may keep float32's bands in float64, and have more of them alive at once.
        return thread_count() * (4 * self.whole.code.workspace_bytes + 48 * self._format.lanes * self._body.size)

    def record(self, x: Array, *, with_ends: bool = True) -> tuple[Array, Array]:
        fields, ends = np.empty((len(x), self._body.size)), np.empty((2, len(x)))
        pixels = fields[:, : self._body.pixels]
        pixels[:] = x.reshape(len(x), -1)
        if not with_ends or self._body.planes.stages[-1].end != Collapse(all_pairs=True):
            self._run(self._variances_only, fields, ends, np.arange(len(x)))
            return fields, ends if with_ends else np.ones_like(ends)

        keys = [hashlib.sha1(image, usedforsecurity=False).digest() for image in pixels]
        remembered = [self._ends.get(key) for key in keys]
        known = np.array([pair is not None for pair in remembered])
        self._run(self.whole, fields, ends, np.flatnonzero(~known))
        if known.any():
            self._run(self._variances_only, fields, ends, np.flatnonzero(known))
            ends[:, known] = np.transpose([pair for pair in remembered if pair])
        if len(self._ends) > _MOST_REMEMBERED:
            self._ends.clear()
        self._ends.update(zip(keys, ends.T.tolist(), strict=True))
        return fields, ends

    def _run(self, variant: Variant, fields: Array, ends: Array, chosen: Array) -> None:
        body, lanes, job, threads = self._body, variant.format.lanes, Job(), thread_count()

        def record(span: slice) -> None:
            rows = chosen[span]
            packs = aligned_zeros((-(-len(rows) // lanes), body.size, lanes), fields.dtype)
            by_sample, places = packs.transpose(0, 2, 1), np.divmod(np.arange(len(rows)), lanes)
            by_sample[*places, : body.pixels] = fields[rows, : body.pixels]
            results = variant.run(job, job.stop, packs, np.arange(len(packs)))
            ends[:, rows], fields[rows] = results[:2].reshape(2, -1)[:, : len(rows)], by_sample[places]

        packs_per_task = max(1, min(_ELEMENTS_PER_TASK // variant.elements, len(chosen) // (4 * threads * lanes)))
        run_all(record, spans(len(chosen), lanes * packs_per_task), threads=threads, cancel=job.cancel)

    def record_back(self, fields: Array, seeds: Array, slopes: Array, of_settings: Array | None) -> None:
        if (settings := of_settings is not None) not in self._backward:
            wanted = Wanted(sample=False, pack=True, settings=settings)
            self._backward[settings] = Variant(self._body, self._body.planes, self.whole.lanes, wanted)
        whole, seeded = self._backward[settings], seeds.any(axis=0)
        for variant, chosen in ((whole, seeded), (whole.limited_to(self._near), ~seeded & slopes.any(axis=1))):
            total = _run_back(variant, fields, seeds, slopes, np.flatnonzero(chosen))
            if of_settings is not None:
                of_settings += total


def _run_back(variant: Variant, fields: Array, seeds: Array, slopes: Array, chosen: Array) -> Array:
    """Returns the slopes in the settings."""
    lanes, job, parts = variant.format.lanes, Job(), list[Array]()

    def work(span: slice) -> Array:
        rows, of_pack = chosen[span], aligned_zeros((fields.shape[1], lanes), fields.dtype)
        of_pack[:, : len(rows)] = slopes[rows].T
        pack = packed(fields[rows], lanes)
        _, of_settings = variant.run_back(job, job.stop, pack, np.zeros(1), seeds[:, None, rows], of_pack)
        slopes[rows] = of_pack.T[: len(rows)]
        return of_settings

    run_all(work, spans(len(chosen), lanes), threads=thread_count(), finished=parts.append, cancel=job.cancel)
    return np.sum(parts, axis=0)
