"""Convolutional plans on the card. Each image's variances and the fully connected head stay with the CPU engine."""

import threading
from typing import Any

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit._util.lazy import lazy_property
from widelimit._util.memory import require
from widelimit._util.progress import Advance
from widelimit.engines.cpu.images import ImageEvaluator, Images
from widelimit.engines.gpu import card
from widelimit.engines.gpu.segment_code import LANES, LARGEST_INDEX, PACK, Fields, SegmentCode, State, distinct
from widelimit.engines.gpu.segments import LONGEST_REACH, Segment, split_segments
from widelimit.engines.gpu.terms import Source
from widelimit.networks.plan import Average, is_long

_ELEMENTS_PER_BATCH = 2e10  # about a twentieth of a second, so that Ctrl-C and progress get through
_ROWS_TOGETHER = LANES // PACK  # a warp's pairs are so many images against one pack


class Body:
    """The kernels of a plan's body, in one precision."""

    def __init__(self, cpu: ImageEvaluator, bits: int, settings: card.Launch) -> None:
        self.segments, self.dtype = split_segments(cpu.schedule.stages, cpu.layout), np.dtype(f"float{bits}")
        self._settings, self._elements = settings, cpu.schedule.elements
        source, fields = Source(bits), Fields(cpu.layout.channels, cpu.field_scales)
        # Strips overhang their plane, and so the fields of the first image and of the last.
        overhang = (LONGEST_REACH + 1) * (self.segments[0].size[1] + 1) + settings.strip
        self.margin = overhang * PACK * max([fields.channels, *map(len, fields.scales.values())])
        self.tasks: list[Array] = []
        self.written: list[int] = []  # values for each pair
        state: State = []
        for number, segment in enumerate(self.segments):
            strip = self._strip(segment, bits)
            state = SegmentCode(source, f"segment{number}", segment, fields, state, strip, cpu.tangent).outgoing
            self.tasks.append(segment.tasks(strip))
            self.written.append(len(distinct(state)) * int(np.prod([lines.size for lines in segment.writes])))
        with (
            source.kernel("clear", "values, count"),
            source.block("for index in range(cuda.grid(1), count, cuda.gridsize(1))"),
        ):
            source.line("values[index] = 0")
        self.text = source.text

    def _strip(self, segment: Segment, bits: int) -> int:
        long = any(is_long(operation.step) for operation in segment.operations)
        return max(1, min(2 if long else self._settings.strip * 32 // bits, segment.last_size[1]))

    @lazy_property
    def _tables(self) -> list[list[Any]]:
        def tables(segment: Segment, tasks: Array) -> list[Array]:
            sides = (segment.reads, segment.writes)
            return [tasks, *(lines[axis].offsets if lines else np.zeros(1) for lines in sides for axis in (0, 1))]

        to_device = card.cuda().to_device
        every = map(tables, self.segments, self.tasks)
        return [[to_device(np.ascontiguousarray(table, np.int64)) for table in part] for part in every]

    def _packed(self, fields: Array) -> Any:
        packs, size = -(-len(fields) // PACK), fields.shape[1]
        flat = np.zeros(packs * size * PACK + 2 * self.margin, self.dtype)
        by_image = flat[self.margin : -self.margin].reshape(packs, size, PACK).transpose(0, 2, 1)
        by_image[np.divmod(np.arange(len(fields)), PACK)] = fields
        return card.cuda().to_device(flat)

    def run(self, first: Array, second: Array, chosen: Array, advance: Advance) -> Array:
        """Σ, Θ and the mark of a kink for the chosen pairs of two sets of fields, as (3, rows, columns)."""
        result, (rows, columns) = np.zeros((3, *chosen.shape)), np.nonzero(chosen)
        cuda, module, size = card.cuda(), card.loaded(self.text), first.shape[1]
        order = np.lexsort((columns // PACK, rows // _ROWS_TOGETHER))
        images = np.column_stack([rows[order], columns[order]]).astype(np.int64)
        starts, fields = (
            self.margin + images // PACK * size * PACK + images % PACK,
            list(map(self._packed, (first, second))),
        )
        # Segments take turns with two tensors.
        sizes = [max([1, *self.written[turn::2]]) for turn in (0, 1)]
        group_bytes, free = LANES * sum(sizes) * self.dtype.itemsize, min(card.free_bytes() // 2, 4 * LARGEST_INDEX)
        require(group_bytes, free, f"On the GPU, a batch of {LANES} pairs", 'Use smaller images, or engine="cpu".')
        groups = min(
            min(free, self._settings.batch_bytes) // group_bytes, _ELEMENTS_PER_BATCH // self._elements // LANES
        )
        batch = LANES * max(1, min(int(groups), -(-len(rows) // LANES)))
        tensors = [cuda.device_array(batch * values, self.dtype) for values in sizes]
        for span in spans(len(rows), batch):
            count, pairs = span.stop - span.start, cuda.to_device(starts[span])
            ends, padded = cuda.to_device(np.zeros((count, 3))), -(-count // LANES) * LANES
            for number, (segment, (tasks, *lines)) in enumerate(zip(self.segments, self._tables, strict=True)):
                source, target, values = tensors[1 - number % 2], tensors[number % 2], padded * self.written[number]
                if isinstance(segment.end, Average):
                    card.launch(module.clear, -(-values // 16), self._settings, target, values)
                arguments = *fields, pairs, count, tasks, *lines[:2], source, *lines[2:], target, ends
                card.launch(getattr(module, f"segment{number}"), padded * len(tasks), self._settings, *arguments)
            result[:, *images[span].T] = ends.copy_to_host().T
            advance(count)
        return result


class GpuImageEvaluator:
    def __init__(self, cpu: ImageEvaluator, settings: card.Launch) -> None:
        self.cpu, self._settings, self._bodies = cpu, settings, dict[int, Body]()
        self.prepare, self.largest_tile = cpu.prepare, 2048
        self.pair_cost = cpu.schedule.elements
        self._lock = threading.Lock()

    def body(self, bits: int) -> Body:
        if bits not in self._bodies:
            self._bodies[bits] = Body(self.cpu, bits, self._settings)
        return self._bodies[bits]

    def working_bytes(self, side: int) -> int:
        return self.cpu.working_bytes(side) + 200 * side * side + 16 * (side + PACK) * self.cpu.layout.size

    def compute(self, first: Images, second: Images, wanted: Array, advance: Advance, out: Array) -> list[Array]:
        """Fill `out`. Returns which entries each of the generated programs made."""
        with self._lock:
            tried = wanted & first.safe[:, None] & second.safe
            ends = self._run(32, first, second, tried, advance)
            trusted = tried & (ends[2] == 0) & self.cpu.accurate(ends[:2], first.inverse_norms, second.inverse_norms)
            again = wanted & ~trusted
            ends[:, again] = self._run(64, first, second, again, lambda pairs: advance(0))[:, again]
            advance(int(np.count_nonzero(wanted & ~tried)))
        self.cpu.finish(first, second, ends, wanted, out)
        return [trusted, again]

    def _run(self, bits: int, first: Images, second: Images, chosen: Array, advance: Advance) -> Array:
        # The card gets as many images at a time as fit in a quarter of its free memory.
        side = max(PACK, card.free_bytes() // (8 * first.fields[bits][0].nbytes) // PACK * PACK)
        ends = np.zeros((3, *chosen.shape))
        for rows in spans(chosen.shape[0], side):
            for columns in spans(chosen.shape[1], side):
                fields = first.fields[bits][rows], second.fields[bits][columns]
                if chosen[rows, columns].any():
                    ends[:, rows, columns] = self.body(bits).run(*fields, chosen[rows, columns], advance)
        return ends
