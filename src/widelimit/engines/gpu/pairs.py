"""Running a body's generated kernels on the card."""

import itertools
import math
import threading
from collections.abc import Callable, Iterator

import numpy as np

from widelimit._util.arguments import argument
from widelimit._util.checks import Array, spans
from widelimit._util.lazy import lazy_property
from widelimit._util.memory import require
from widelimit.engines.compiled.body import Body
from widelimit.engines.compiled.images import Place
from widelimit.engines.compiled.tracing import State, registers
from widelimit.engines.gpu import card
from widelimit.engines.gpu.segment_code import LANES, LARGEST_INDEX, PACK, SegmentCode
from widelimit.engines.gpu.segments import LONGEST_REACH, Segment, split_segments
from widelimit.engines.gpu.source import Value
from widelimit.networks.plan import Average, is_long

_ELEMENTS_PER_BATCH = 2e10  # about a twentieth of a second, so that Ctrl-C and progress get through
_ROWS_TOGETHER = LANES // PACK  # a warp's pairs are so many images against one pack
CLEAR = """from numba import cuda
@cuda.jit(cache=True)
def clear(values, count):
    for index in range(cuda.grid(1), count, cuda.gridsize(1)):
        values[index] = 0
"""


class Kernels:
    """Of a body, in one precision."""

    def __init__(self, body: Body, bits: int, launch: card.Launch) -> None:
        self.segments, self.dtype = split_segments(body), np.dtype(f"float{bits}")
        self._body, self._launch = body, launch
        # Strips overhang their plane, and so the fields of the first image and of the last.
        overhang = (LONGEST_REACH + 1) * (max(segment.size[1] for segment in self.segments) + 1) + launch.strip
        self.margin = overhang * PACK * max([body.channels, *map(len, body.summaries.values())])
        self.tasks: list[Array] = []
        self.written: list[int] = []  # values for each pair
        state: State[Value] = []
        self.texts: list[str] = []
        for segment in self.segments:
            strip = self._strip(segment, bits)
            code = SegmentCode(bits, body, segment, state, strip)
            state = code.outgoing
            self.texts.append(code.text)
            self.tasks.append(segment.tasks(strip))
            self.written.append(len(registers(state)) * math.prod(lines.size for lines in segment.writes))

    def _strip(self, segment: Segment, bits: int) -> int:
        long = any(is_long(placed.operation) for placed in segment.operations)
        return max(1, min(2 if long else self._launch.strip * 32 // bits, segment.last_size[1]))

    @lazy_property
    def _tables(self) -> list[list[card.CardArray]]:
        def tables(segment: Segment, tasks: Array) -> list[Array]:
            sides = (segment.reads, segment.writes)
            offsets = (lines[axis].offsets if lines else np.zeros(1) for lines in sides for axis in (0, 1))
            return [segment.taps(), *(np.ascontiguousarray(table, np.int64) for table in (tasks, *offsets))]

        return [list(map(card.cuda().to_device, part)) for part in map(tables, self.segments, self.tasks)]

    def _packed(self, fields: Array) -> card.CardArray:
        packs, size = -(-len(fields) // PACK), fields.shape[1]
        flat = np.zeros(packs * size * PACK + 2 * self.margin, self.dtype)
        by_image = flat[self.margin : -self.margin].reshape(packs, size, PACK).transpose(0, 2, 1)
        by_image[np.divmod(np.arange(len(fields)), PACK)] = fields
        return card.cuda().to_device(flat)

    def run(self, first: Array, second: Array, chosen: Array) -> Iterator[tuple[Array, Array]]:
        """Batches of the chosen pairs, as (2, pairs), with their Σ, Θ and gaps, as (3, pairs)."""
        rows, columns = np.nonzero(chosen)
        cuda, clear, size = card.cuda(), card.loaded(CLEAR).clear, first.shape[1]
        order = np.lexsort((columns // PACK, rows // _ROWS_TOGETHER))
        images = np.column_stack([rows[order], columns[order]]).astype(np.int64)
        starts = self.margin + images // PACK * size * PACK + images % PACK
        fields = self._packed(first), self._packed(second), cuda.to_device(self._body.settings.astype(self.dtype))
        # Segments take turns with two tensors.
        sizes = [max([1, *self.written[turn::2]]) for turn in (0, 1)]
        group_bytes, free = LANES * sum(sizes) * self.dtype.itemsize, min(card.free_bytes() // 2, 4 * LARGEST_INDEX)
        remedy = f"Use smaller images, or {argument('engine', 'cpu')}."
        require(group_bytes, free, f"On the GPU, a batch of {LANES} pairs", remedy)
        groups = min(
            min(free, self._launch.batch_bytes) // group_bytes,
            _ELEMENTS_PER_BATCH // self._body.planes.elements // LANES,
        )
        batch = LANES * max(1, min(int(groups), -(-len(rows) // LANES)))
        tensors = [cuda.device_array(batch * values, self.dtype) for values in sizes]
        for span in spans(len(rows), batch):
            count, pairs = span.stop - span.start, cuda.to_device(starts[span])
            ends, padded = cuda.to_device(np.tile([0.0, 0, 1], (count, 1))), -(-count // LANES) * LANES
            for number, (segment, (taps, tasks, *lines)) in enumerate(zip(self.segments, self._tables, strict=True)):
                source, target, values = tensors[1 - number % 2], tensors[number % 2], padded * self.written[number]
                if isinstance(segment.end, Average):
                    card.launch(clear, -(-values // 16), self._launch, target, values)
                data = *lines[:2], source, *lines[2:], target, taps, ends
                arguments = *fields, pairs, count, *segment.offsets, tasks, *data
                card.launch(card.loaded(self.texts[number]).segment, padded * len(tasks), self._launch, *arguments)
            yield images[span].T, ends.copy_to_host().T


class GpuPairs:
    largest_tile = 2048

    def __init__(self, body: Body, launch: card.Launch) -> None:
        self._body, self._launch, self._lock = body, launch, threading.Lock()
        self._kernels: dict[int, Kernels] = {}

    def kernels(self, bits: int) -> Kernels:
        if bits not in self._kernels:
            self._kernels[bits] = Kernels(self._body, bits, self._launch)
        return self._kernels[bits]

    def working_bytes(self, side: int) -> int:
        return 200 * side * side + 16 * (side + PACK) * self._body.size

    def run(self, first: Array, second: Array, chosen: Array, ends: Array, done: Callable[[Place], None]) -> None:
        with self._lock:
            # The card gets as many images at a time as fit in a quarter of its free memory.
            side = max(PACK, card.free_bytes() // (8 * first[0].nbytes) // PACK * PACK)
            for rows, columns in itertools.product(spans(len(first), side), spans(len(second), side)):
                if (part := chosen[rows, columns]).any():
                    kernels = self.kernels(8 * first.itemsize)
                    for (down, across), values in kernels.run(first[rows], second[columns], part):
                        ends[:, *(place := (rows.start + down, columns.start + across))] = values
                        done(place)
