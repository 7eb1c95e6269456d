"""Running a body's generated kernels on the card."""

import itertools
import math
import threading
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from widelimit._util.arguments import argument
from widelimit._util.checks import Array, spans
from widelimit._util.lazy import lazy_property
from widelimit._util.memory import require
from widelimit.engines.compiled.body import Body
from widelimit.engines.compiled.images import Place, Slopes
from widelimit.engines.compiled.tracing import State, registers
from widelimit.engines.gpu import card
from widelimit.engines.gpu.layers import split_layers
from widelimit.engines.gpu.segment_code import LANES, LARGEST_INDEX, PACK, SegmentCode
from widelimit.engines.gpu.segments import LONGEST_REACH, Segment, split_segments
from widelimit.engines.gpu.slope_code import STRIPES, LayerCode
from widelimit.engines.gpu.source import Value
from widelimit.engines.gpu.tensors import tap_table
from widelimit.networks.plan import Average, is_long

_ELEMENTS_PER_BATCH = 2e10  # about a twentieth of a second, so that Ctrl-C and progress get through
_ROWS_TOGETHER = LANES // PACK  # a warp's pairs are so many images against one pack
CLEAR = """from numba import cuda
@cuda.jit(cache=True)
def clear(values, count):
    for index in range(cuda.grid(1), count, cuda.gridsize(1)):
        values[index] = 0
"""


def _fitting(size: int, what: str, launch: card.Launch) -> int:
    """How many things of so many bytes go in a batch."""
    free = min(card.free_bytes() // 2, 4 * LARGEST_INDEX)
    require(size, free, f"On the GPU, {what}", f"Use smaller images, or {argument('engine', 'cpu')}.")
    return max(1, min(free, launch.batch_bytes) // size)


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
            return [tap_table(segment.gathers), *(np.ascontiguousarray(table, np.int64) for table in (tasks, *offsets))]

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
        groups = min(
            _fitting(LANES * sum(sizes) * self.dtype.itemsize, f"a batch of {LANES} pairs", self._launch),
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


class SlopeKernels:
    """Of a body's backward pass, in one precision."""

    def __init__(self, body: Body, bits: int, launch: card.Launch) -> None:
        self._body, self._launch, self._codes = body, launch, list[LayerCode]()
        for layer in split_layers(body):
            self._codes.append(LayerCode(bits, body, layer, self._codes[-1] if self._codes else None))
        self.texts = [code.forward for code in self._codes]
        self.texts += map(LayerCode.backward, reversed(self._codes), [None, *reversed(self._codes)])

    @lazy_property
    def _tables(self) -> list[list[card.CardArray]]:
        """For each of the `texts`."""
        layers = [code.layer for code in self._codes]
        steps = [*(layer.gathers for layer in layers), None, *(layer.returns for layer in layers[:0:-1])]
        order = layers + layers[::-1]
        tables = (
            [*(lines.pairs() for lines in layer.lines), tap_table(step), *(lines.offsets for lines in last.lines)]
            for layer, step, last in zip(order, steps, order[:1] + order, strict=False)
        )
        return [list(map(card.cuda().to_device, part)) for part in tables]

    def run(self, first: Array, second: Array, seeds: Array, slopes: Slopes) -> None:
        cuda, codes, dtype = card.cuda(), self._codes, first.dtype
        data = [cuda.to_device(np.ravel(one)) for one in (first, second, self._body.settings.astype(dtype))]
        counts = (0 if one is None else one.size * n for one, n in zip(slopes, (1, 1, STRIPES), strict=True))
        sums = [cuda.to_device(np.zeros(count + 1)) for count in counts]
        # Each layer keeps its input, and they take turns with two tensors for their outputs.
        sizes = [max(1, code.layer.elements * len(code.inputs)) for code in codes]
        sizes += [max(1, *(code.layer.elements * code.outputs for code in codes))] * 2
        images = np.argwhere(np.logical_or(*seeds))
        batch = min(len(images), _fitting(sum(sizes) * dtype.itemsize + 32, "the gradient of a pair", self._launch))
        *kept, even, odd = (cuda.device_array(batch * size, dtype) for size in sizes)
        for span in spans(len(images), batch):
            parts = images[span] * self._body.size, seeds[:, *images[span].T].T
            pairs, other = [cuda.to_device(np.ascontiguousarray(part)) for part in parts], odd
            for turn, (text, tables) in enumerate(zip(self.texts, self._tables, strict=True)):
                layer, out = codes[at := min(turn, len(self.texts) - 1 - turn)].layer, (even, odd)[turn % 2]
                arguments = *data, *sums, *pairs, *layer.offsets, *tables, other, kept[at], out
                card.launch(card.loaded(text).layer, len(parts[0]) * layer.elements, self._launch, *arguments)
                other = out if turn < len(codes) else kept[at]
        for total, found in zip(slopes, sums, strict=True):
            if total is not None:
                total += found.copy_to_host()[:-1].reshape(*total.shape, -1).sum(axis=-1)


def _parts(chosen: Array, image_bytes: int) -> Iterator[tuple[slice, slice]]:
    """The card gets as many images at a time as fit in a quarter of its free memory."""
    side = max(PACK, card.free_bytes() // (8 * image_bytes) // PACK * PACK)
    parts = itertools.product(spans(len(chosen), side), spans(chosen.shape[1], side))
    return (part for part in parts if chosen[part].any())


class GpuPairs:
    largest_tile = 2048

    def __init__(self, body: Body, launch: card.Launch) -> None:
        self._body, self._lock = body, threading.Lock()
        self.kernels = cache(lambda bits: Kernels(body, bits, launch))
        self.slope_kernels = cache(lambda bits: SlopeKernels(body, bits, launch))

    def working_bytes(self, side: int) -> int:
        return 200 * side * side + 16 * (side + PACK) * self._body.size

    def backward_bytes(self, side: int) -> int:
        """Of the host: the list of pairs, and the slopes on their way from the card."""
        return 80 * side * side + 32 * side * self._body.size + 16 * STRIPES * len(self._body.settings)

    def run(self, first: Array, second: Array, chosen: Array, ends: Array, done: Callable[[Place], None]) -> None:
        with self._lock:
            for rows, columns in _parts(chosen, first[0].nbytes):
                kernels = self.kernels(8 * first.itemsize)
                for (down, across), values in kernels.run(first[rows], second[columns], chosen[rows, columns]):
                    ends[:, *(place := (rows.start + down, columns.start + across))] = values
                    done(place)

    def run_back(self, first: Array, second: Array, seeds: Array, slopes: Slopes) -> None:
        with self._lock:
            for rows, columns in _parts(np.logical_or(*seeds), first[0].nbytes + 8 * self._body.size):
                spanned = zip(slopes, (rows, columns, slice(None)), strict=True)
                part = Slopes(*(None if one is None else one[span] for one, span in spanned))
                self.slope_kernels(8 * first.itemsize).run(first[rows], second[columns], seeds[:, rows, columns], part)
