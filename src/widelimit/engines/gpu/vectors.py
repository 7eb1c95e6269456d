"""Fully connected plans on the card, in float64. A thread takes one entry from its inner product to the last layer."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit.engines.accuracy.guard import Watched
from widelimit.engines.compiled.head import Head
from widelimit.engines.compiled.vectors import VectorEvaluator, Vectors
from widelimit.engines.gpu import card
from widelimit.engines.gpu.source import Source, Value, Variable
from widelimit.networks.plan import Plan


class EntriesCode:
    """`first` and `second` have a column for each sample: its `width` values, and then the head's fields."""

    variable = Variable

    def __init__(self, head: Head, watched: Watched) -> None:
        self._source = source = Source(64)
        self._fields = "width"
        entries = "for index in range(cuda.grid(1), out.size, cuda.gridsize(1))"
        with source.kernel("entries", "first, second, width, settings, script, out"), source.block(entries):
            source.line("row, column, total = at(index // out.shape[1]), at(index % out.shape[1]), wide(0)")
            with source.block("for k in range(width)"):
                source.line("total += first[at(k), row] * second[at(k), column]")
            entry, self.script = head.traced(self, source.value("total"), None, watched)
            source.line(f"out[row, column] = {entry.name}")
        self.text = source.text

    @contextmanager
    def turns(self) -> Iterator[None]:
        with self._source.block("for turn in range(len(script))"):
            self._fields = "width + script[turn, 1]"
            yield
        self._fields = "width"

    def case(self, number: int) -> AbstractContextManager[None]:
        return self._source.block(f"if script[turn, 0] == {number}")

    def field(self, at: int) -> tuple[Value, Value]:
        field = f"at({self._fields} + {at})"
        return self._source.value(f"first[{field}, row]"), self._source.value(f"second[{field}, column]")

    def setting(self, at: int) -> Value:
        return self._source.value(f"settings[at(script[turn, 2] + {at})]")


class GpuVectorEvaluator(VectorEvaluator):
    def __init__(self, plan: Plan, tangent: bool, head: Head, launch: card.Launch) -> None:
        super().__init__(plan, tangent, head)
        self._launch = launch

    def working_bytes(self, side: int, values: float | None = None) -> int:
        return 2 * super().working_bytes(side) + 8 * side * side

    def _fill(self, first: Vectors, second: Vectors, wanted: Array, watched: Watched, out: Array) -> Array:
        cuda, code = card.cuda(), EntriesCode(self.head, watched)
        kernel, tables = card.loaded(code.text).entries, list(map(cuda.to_device, (self.head.settings, code.script)))

        def on_card(samples: Vectors, span: slice) -> card.CardArray:
            return cuda.to_device(np.ascontiguousarray(np.vstack([samples.checked.x[span].T, samples.fields[:, span]])))

        side = max(1, card.free_bytes() // (32 * (self._width + self.head.field_count + self.largest_tile)))
        for rows in spans(len(out), side):
            left = on_card(first, rows)
            for columns in spans(out.shape[1], side):
                tile = cuda.device_array(out[rows, columns].shape, np.float64)
                card.launch(kernel, tile.size, self._launch, left, on_card(second, columns), self._width, *tables, tile)
                out[rows, columns] = tile.copy_to_host()
        return wanted & ~np.isfinite(out)
