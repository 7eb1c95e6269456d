"""From a network's plan to the code that runs many copies of it, one after the other, on packs of samples."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, cast

from widelimit._llvm.machine import host
from widelimit._llvm.vectors import Format, Vec
from widelimit._llvm.writer import Code, Index, Pointer
from widelimit.features.ensemble import Copies, WeightMatrix
from widelimit.features.narrow.convolutions import Convolution, pointwise_windows, quickest
from widelimit.features.narrow.maths import VectorMaths, reciprocal
from widelimit.features.narrow.values import Buffer, Scratch, Shape, Values
from widelimit.networks.activations import Activation, Relu
from widelimit.networks.lowering import lower
from widelimit.networks.maths import FiniteMaths
from widelimit.networks.plan import (
    Affine,
    Average,
    Collapse,
    Join,
    Normalize,
    Plan,
    Pointwise,
    Resample,
    Scale,
    Step,
    Window,
    Windows,
    walk,
)

_NEVER_ALL_DEAD = 8  # channels
_MOST_UNROLLED_TAPS = 1024  # of a Resample along one axis
_COMPILED = Affine | Scale | Pointwise | Normalize | Average | Resample | Collapse


class Placed(NamedTuple):
    """A layer's weights, and then its biases, in a copy's row of numbers."""

    spec: WeightMatrix
    convolution: Convolution
    start: int

    @property
    def biases(self) -> slice:
        first = self.start + self.convolution.weight_count
        return slice(first, first + self.convolution.outputs)


@dataclass(frozen=True)
class Forward:
    """It takes (scratch, slot_size, samples, their count, weights, the count of copies, outputs).

    The outputs have the shape (packs, copies, columns, lanes).
    """

    text: str
    form: Format
    layers: tuple[Placed, ...]
    slots: int
    slot_size: int

    @property
    def weight_count(self) -> int:
        return self.layers[-1].biases.stop


@lru_cache(16)
def compiles(copies: Copies) -> bool:
    plan = lower(copies.body, copies.input_shape)
    steps = list(walk(plan.steps))
    taps = (one.outputs * one.size for step in steps if isinstance(step, Resample) for one in step.maps)
    known = all(isinstance(step, _COMPILED) for step in steps) and max(taps, default=0) <= _MOST_UNROLLED_TAPS
    return known and len(plan.image) == 2 and not plan.vocabulary


@lru_cache(16)
def forward_pass(copies: Copies) -> Forward:
    plan, bits, code = lower(copies.body, copies.input_shape), host().vector_bits, Code()
    scratch = Scratch(code, form := Format(32, bits // 32))
    samples, count = code.pointer_argument("samples", form.scalar), code.integer_argument("count")
    weights, copy_count = code.pointer_argument("weights", form.scalar), code.integer_argument("copies")
    row_length, outputs = code.integer_argument("length"), code.pointer_argument("outputs", form.type)
    writer = _Writer(scratch, plan, copies.weighted, sums=16 if bits == 512 else 8)
    with code.loop(0, count, form.lanes) as first:
        size = math.prod(copies.input_shape)
        # The lanes beyond the last sample repeat it.
        lanes = [samples + (first + lane).at_most(count - 1) * size for lane in range(form.lanes)]
        inputs = writer.inputs(lanes)
        with scratch.holding(inputs), code.loop(0, copy_count) as copy:
            result = writer.through(plan.steps, inputs, weights + copy * row_length)
            start = (outputs.to(form.scalar) + first * copy_count * result.shape[0]).to(form.type)
            target = Buffer(start + copy * result.shape[0], form, result.shape, frozenset())
            scratch.fill(target, result.shape, result.read)
    return Forward(code.text(bits), form, tuple(writer.layers), scratch.slots, scratch.slot_size)


class _Writer:
    def __init__(self, scratch: Scratch, plan: Plan, weighted: tuple[WeightMatrix, ...], sums: int) -> None:
        self._scratch, self._plan, self._weighted, self._sums = scratch, plan, weighted, sums
        self.layers: list[Placed] = []
        self._padded_ahead: Buffer | None = None  # the input of the next layer with weights, if it is written already

    def inputs(self, lanes: list[Pointer]) -> Values:
        """What all copies share. That includes the padding, if they begin with a convolution."""
        (height, width), channels, scratch = self._plan.image, self._plan.channels, self._scratch

        def read(c: Index, y: Index, x: Index) -> Vec:
            return Vec.gather(lanes, scratch.form, (y * width + x) * channels + c)

        values = Values((channels, height, width), read)
        if not isinstance(first := self._plan.steps[0], Affine):
            return self._stored(values)
        self._padded_ahead = self._convolution(first, values.shape).padded(scratch, values)
        return replace(values, slots=self._padded_ahead.slots)

    def through(self, steps: Sequence[Step], values: Values, weights: Pointer) -> Values:
        for at, step in enumerate(steps):
            values = self._after(step, values, weights, steps[at + 1 : at + 3])
        return values

    def _after(self, step: Step, values: Values, weights: Pointer, following: Sequence[Step]) -> Values:
        channels, height, width = values.shape
        match step:
            case Affine():
                return self._weighed(step, values, weights, following)
            case Scale(factor):
                return values.mapped(lambda z: z * math.sqrt(factor))
            case Pointwise(activation):
                assert isinstance(activation, Activation)
                if not activation._mixes_channels:
                    return values.mapped(lambda z: _value(activation, z, None))
                return values.combined(self._root_mean_square(values), lambda z, spread: _value(activation, z, spread))
            case Normalize():
                values = self._stored(values)  # a product fused into the subtraction would leave its rounding
                centred = values.combined(self._channel_mean(values), lambda z, mean: z - mean)
                return self._stored(centred.combined(self._root_mean_square(centred), lambda z, s: z * reciprocal(s)))
            case Average(windows):
                return self._pooled(values, windows)
            case Collapse(all_pairs=True):
                return self._pooled(values, (Window(height, 1, 0, height, 1), Window(width, 1, 0, width, 1)))
            case Collapse():
                flat = (channels * height * width, 1, 1)
                return self._scratch.stored(values)._replace(shape=flat).values(flat)
            case Resample(maps):
                return self._scratch.resampled(self._scratch.resampled(values, maps[0], 1), maps[1], 2)
            case Join():
                return self._joined(step, values, weights)
            case _:
                raise AssertionError(f"{step} has no compiled form at finite width.")

    def _joined(self, step: Join, values: Values, weights: Pointer) -> Values:
        def branch(steps: Sequence[Step]) -> Values:
            has_share = step.how == "concat" and isinstance(steps[-1], Scale)  # at finite width, the channels are that
            return self.through(steps[:-1] if has_share else steps, values, weights)

        with self._scratch.holding(values):
            first = branch(step.first)
        with self._scratch.holding(first):
            second = branch(step.second)
        if step.how == "concat":
            return self._scratch.concatenated(first, second)
        return self._stored(first.combined(second, operator.add if step.how == "sum" else operator.mul))

    def _stored(self, values: Values) -> Values:
        return self._scratch.stored(values).values(values.shape)

    def _convolution(self, step: Affine, shape: Shape) -> Convolution:
        """For the next layer with weights."""
        number, windows = len(self.layers), step.windows or pointwise_windows(*shape[1:])
        direct = Convolution(shape[0], self._weighted[number].layer.width, windows, self._sums)
        return quickest(direct, exact_zeros=self._may_leave_only_zeros(number))

    def _may_leave_only_zeros(self, number: int) -> bool:
        """From this layer with weights on. Scaling to unit length would then blow rounding error up to full size."""
        steps = list(walk(self._plan.steps))
        later = steps[[at for at, step in enumerate(steps) if isinstance(step, Affine)][number] :]
        windows = [window for step in later if isinstance(step, Affine | Average) for window in step.windows or ()]
        drops_positions = any(isinstance(step, Resample) for step in later) or any(
            window.after < 0 or window.stride > window.size or window.dilation > 1 for window in windows
        )
        # Neither a jump at 0 nor a product with 0 leaves the error small beside the rest.
        jumps = any(isinstance(step, Pointwise) and cast(Activation, step.activation)._jumps for step in later)
        multiplies = any(
            isinstance(step, Join) and step.how == "product" for step in walk(self._plan.steps, joins=True)
        )
        may_die = any(spec.layer.width < _NEVER_ALL_DEAD for spec in self._weighted[number:])
        return drops_positions or jumps or multiplies or may_die or Normalize() in walk(self._plan.body)

    def _weighed(self, step: Affine, values: Values, weights: Pointer, following: Sequence[Step]) -> Values:
        scratch, convolution = self._scratch, self._convolution(step, values.shape)
        padded, self._padded_ahead = self._padded_ahead or convolution.padded(scratch, values), None
        start = self.layers[-1].biases.stop if self.layers else 0
        self.layers.append(placed := Placed(self._weighted[len(self.layers)], convolution, start))
        target = None
        match following:
            case [Pointwise(Relu() as relu), Affine() as later] if convolution.fits_exactly and not step.b_var:
                if not (reader := self._convolution(later, convolution.shape)).wraps:  # it saves a pass
                    self._padded_ahead, inside = reader.frame(scratch, padded)
                    target = inside._replace(finish=lambda z: _value(relu, z, None))
        sums, biases = convolution.applied(scratch, padded, weights + start, target), weights + placed.biases.start
        if not step.b_var:
            return sums
        return replace(sums, read=lambda c, y, x: sums.read(c, y, x) + Vec.broadcast(biases, scratch.form, [c]))

    def _pooled(self, values: Values, windows: Windows) -> Values:
        (rows, columns), total = windows, self._scratch.total
        if any(window.before or window.after > 0 for window in windows):
            padded = Convolution(values.shape[0], 1, windows, self._sums).padded(self._scratch, values)
            values = padded.values(padded.shape)

        def read(c: Index, y: Index, x: Index) -> Vec:
            def line(down: Index) -> Vec:
                top, left = y * rows.stride + down, x * columns.stride
                return total(columns.size, lambda across: values.read(c, top, left + across))

            return total(rows.size, line) * (1 / (rows.size * columns.size))

        return self._stored(Values((values.shape[0], rows.outputs, columns.outputs), read, values.slots))

    def _channel_mean(self, values: Values, finish: Callable[[Vec], Vec] = lambda mean: mean) -> Values:
        def read(_: Index, y: Index, x: Index) -> Vec:
            return finish(self._scratch.total(values.shape[0], lambda c: values.read(c, y, x)) / values.shape[0])

        return self._stored(Values((1, *values.shape[1:]), read, values.slots))

    def _root_mean_square(self, values: Values) -> Values:
        """The squares are in float64, where they neither overflow nor vanish."""
        return self._channel_mean(values.mapped(Vec.widened).mapped(lambda z: z * z), Vec.sqrt)


def _value(activation: Activation, z: Vec, spread: Vec | None) -> Vec:
    value: Vec = activation._value(cast(FiniteMaths, VectorMaths(spread)), z)
    return value
