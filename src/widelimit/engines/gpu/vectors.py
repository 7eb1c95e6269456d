"""Fully connected plans on the card, in float64. A thread takes one entry from its inner product to the last layer."""

from typing import Any

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit._util.progress import Advance
from widelimit.engines.accuracy.guard import everywhere
from widelimit.engines.cpu.functions import float64_arc_cosine
from widelimit.engines.cpu.head import Traced, traced
from widelimit.engines.cpu.vectors import VectorEvaluator, Vectors
from widelimit.engines.gpu import card
from widelimit.engines.gpu.terms import Source, Term, TermMaths
from widelimit.networks.plan import Plan


def dense_text(plan: Plan, field_count: int, tangent: bool) -> str:
    """`first` and `second` have a column for each sample: its values, and then the head's fields.

    A doubtful entry becomes NaN.
    """
    source, width = Source(64), plan.channels
    entries = "for index in range(cuda.grid(1), out.size, cuda.gridsize(1))"
    with source.kernel("entries", "first, second, out"), source.block(entries):
        source.line("row, column, total = at(index // out.shape[1]), at(index % out.shape[1]), wide(0)")
        with source.block(f"for k in range({width})"):
            source.line("total += first[at(k), row] * second[at(k), column]")
        fields = (
            (source.term(f"first[{k}, row]"), source.term(f"second[{k}, column]"))
            for k in range(width, width + field_count)
        )
        maths, start = TermMaths(float64_arc_cosine()), source.term("total") / width
        safe_gap = maths.maximum(*next(fields))
        state = traced(maths, plan.head, Traced(start, 0.0 if tangent else None), fields, everywhere)
        entry = result.at_scale().name if isinstance(result := state[tangent], Term) else result
        if state.gap is not None:
            entry = f"cuda.selp({state.gap.at_scale().name} < {safe_gap.name}, wide(math.nan), wide({entry}))"
        source.line(f"out[row, column] = {entry}")
    return source.text


class GpuVectorEvaluator:
    pair_cost = 0  # the copies cost about as much as the CPU's entries, so "auto" never chooses this

    def __init__(self, cpu: VectorEvaluator, plan: Plan, tangent: bool, settings: card.Launch) -> None:
        self.cpu, self._settings, self.text = cpu, settings, dense_text(plan, cpu.head.field_count, tangent)
        self.prepare, self.largest_tile = cpu.prepare, cpu.largest_tile

    def working_bytes(self, side: int) -> int:
        return 2 * self.cpu.working_bytes(side) + 8 * side * side

    def compute(self, first: Vectors, second: Vectors, wanted: Array, advance: Advance, out: Array) -> list[Array]:
        cuda, kernel = card.cuda(), card.loaded(self.text).entries

        def on_card(samples: Vectors, span: slice) -> Any:
            return cuda.to_device(np.ascontiguousarray(np.vstack([samples.checked.x[span].T, samples.fields[:, span]])))

        values = first.checked.x.shape[1] + self.cpu.head.field_count
        side = max(1, card.free_bytes() // (32 * (values + self.largest_tile)))
        for rows in spans(len(out), side):
            left = on_card(first, rows)
            for columns in spans(out.shape[1], side):
                tile = cuda.device_array(out[rows, columns].shape, np.float64)
                card.launch(kernel, tile.size, self._settings, left, on_card(second, columns), tile)
                out[rows, columns] = tile.copy_to_host()
        made = wanted & np.isfinite(out)
        self.cpu.guard.mend(first.checked, second.checked, wanted & ~made, out)
        advance(int(np.count_nonzero(wanted)))
        return [made]
