"""Layers with weights, in generated code. Sizes are rounded up to whole blocks of registers, so no loop has a rest."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from widelimit._llvm.vectors import Variable, Vec
from widelimit._llvm.writer import Index, Pointer
from widelimit._util.checks import Array
from widelimit.features.narrow.values import Buffer, Scratch, Shape, Values
from widelimit.networks.plan import Window, Windows

_MOST_UNROLLED_TAPS = 9


def _rounded_up(number: int, step: int) -> int:
    return -(-number // step) * step


def pointwise_windows(height: int, width: int) -> Windows:
    return Window(1, 1, 0, height, height), Window(1, 1, 0, width, width)


@dataclass(frozen=True)
class Convolution:
    """The direct sum. A dense layer is one with windows of size 1."""

    inputs: int
    outputs: int
    windows: Windows
    sums: int  # that the registers have room for

    @property
    def _block(self) -> tuple[int, int]:
        """The output channels and the neighbouring positions that are summed together."""
        positions = min(self.windows[1].outputs, 8 if self.outputs == 1 else 4)
        most = self.sums // positions
        return -(-self.outputs // -(-self.outputs // most)), positions

    @property
    def _computed(self) -> Shape:
        (rows, columns), (channels, positions) = self.windows, self._block
        return _rounded_up(self.outputs, channels), rows.outputs, _rounded_up(columns.outputs, positions)

    @property
    def shape(self) -> Shape:
        return self.outputs, self.windows[0].outputs, self.windows[1].outputs

    @property
    def fits_exactly(self) -> bool:
        return self._computed == self.shape

    @property
    def wraps(self) -> bool:
        return any(window.circular for window in self.windows)

    @property
    def weight_count(self) -> int:
        return self._computed[0] * self.inputs * self.windows[0].size * self.windows[1].size

    @property
    def cost(self) -> int:
        """In multiplications."""
        return self.weight_count * math.prod(self._computed[1:])

    def arranged(self, filters: Array) -> Array:
        """From (copies, outputs, taps, inputs) to a row for each copy, in the order in which the code reads them."""
        whole = np.zeros((len(filters), self._computed[0], *filters.shape[2:]), np.float32)
        whole[:, : self.outputs] = filters
        blocks = whole.reshape(len(filters), -1, self._block[0], *filters.shape[2:])
        return blocks.transpose(0, 1, 4, 3, 2).reshape(len(filters), -1)

    def padded(self, scratch: Scratch, values: Values) -> Buffer:
        (rows, columns), (whole, inside) = self.windows, self.frame(scratch, values)
        if self.wraps:
            scratch.fill(whole, whole.shape, lambda c, y, x: values.read(c, _wrapped(y, rows), _wrapped(x, columns)))
        else:
            scratch.fill(inside, values.shape, values.read)
        return whole

    def frame(self, scratch: Scratch, needed: Values | Buffer) -> tuple[Buffer, Buffer]:
        """A buffer for its input with zeros all round, and the same from where the input begins."""
        rows, columns = self.windows
        height, width = (
            max((count - 1) * window.stride + window.span, window.before + window.inputs)
            for count, window in zip(self._computed[1:], self.windows, strict=True)
        )
        whole, top, left = scratch.buffer((self.inputs, height, width), needed), rows.before, columns.before
        bottom, right = top + rows.inputs, left + columns.inputs
        for y, x, *size in [
            (0, 0, top, width),
            (top, 0, rows.inputs, left),
            (top, right, rows.inputs, width - right),
            (bottom, 0, height - bottom, width),
        ]:
            if all(size):
                scratch.fill(whole.moved(0, y, x), (self.inputs, size[0], size[1]), lambda *_: scratch.zero)
        return whole, whole.moved(0, top, left)

    def applied(self, scratch: Scratch, padded: Buffer, weights: Pointer, target: Buffer | None = None) -> Values:
        """One that `fits_exactly` can write into the next layer's frame."""
        target = target or scratch.buffer(self._computed, padded)
        with scratch.code.shared():
            self._write(scratch, padded, weights, target)
        return target.values(self.shape)

    def _write(self, scratch: Scratch, padded: Buffer, weights: Pointer, target: Buffer) -> None:
        (rows, columns), (channels, positions) = self.windows, self._block
        for y in scratch.over(rows.outputs):
            for x in scratch.over(self._computed[2], positions):
                for c in scratch.over(self._computed[0], channels):
                    corner = padded.moved(0, y * rows.stride, x * columns.stride)
                    sums = self._sums(scratch, corner, weights + c * (self.weight_count // self._computed[0]))
                    block = target.moved(c, y, x)
                    for position, total in enumerate(sums):
                        for channel, value in enumerate(total.get().split()):
                            block.write(value, channel, 0, position)

    def _sums(self, scratch: Scratch, corner: Buffer, weights: Pointer) -> list[Variable]:
        """One block. Each input is loaded once, for all the taps of a row and all the channels."""
        (rows, columns), (channels, positions) = self.windows, self._block
        sums = [Variable(Vec.join([scratch.zero] * channels)) for _ in range(positions)]
        run = columns.size if columns.size <= _MOST_UNROLLED_TAPS else 1
        gap = columns.dilation
        meetings = sorted((at * columns.stride + tap * gap, at, tap) for at in range(positions) for tap in range(run))
        for c in scratch.over(self.inputs):
            for y in scratch.over(rows.size):
                for x in scratch.over(columns.size, run):
                    line = corner.moved(c, y * rows.dilation, x * gap)
                    own = weights + ((c * rows.size + y) * columns.size + x) * channels
                    taps = [Vec.broadcast(own + tap * channels, scratch.form, range(channels)) for tap in range(run)]
                    for place, at, tap in meetings:
                        sums[at].set(sums[at].get() + taps[tap] * line.read(0, 0, place))
        return sums


def _wrapped(index: Index, window: Window) -> Index:
    shifted = index + -window.before % window.inputs
    return shifted % window.inputs if isinstance(shifted, int) else shifted.remainder(window.inputs)


# Winograd's F(4×4, 3×3), as in Lavin and Gray (2016): polynomials are multiplied at 0, ±a, ±b and infinity.
_A, _B = 0.625, 1.5
_BROUGHT = 1, _A, _A, _B**2, _B**2, 1  # a factor for each point, which saves multiplications later
_TILE, _POINTS = 4, 6
_TILES = 4  # 2 × 2 of them are multiplied together
_TRANSFORM_COST = 180  # of one tile of one channel, in the time of a multiplication


class Winograd(Convolution):
    """A 3×3 convolution with stride 1 in a quarter of the multiplications. An exact 0 comes out as rounding error."""

    @property
    def _products(self) -> Convolution:
        """At one of the points."""
        return Convolution(self.inputs, self.outputs, pointwise_windows(1, _TILES), self.sums)

    @property
    def _computed(self) -> Shape:
        height, width = (_rounded_up(window.outputs, 2 * _TILE) for window in self.windows)
        return self.outputs, height, width

    @property
    def weight_count(self) -> int:
        return _POINTS**2 * self._products.weight_count

    @property
    def cost(self) -> int:
        tiles = math.prod(self._computed[1:]) // _TILE**2
        return tiles * (self.weight_count + _TRANSFORM_COST * (self.inputs + self.outputs))

    def arranged(self, filters: Array) -> Array:
        products = self._products
        blocks = replace(products, windows=(Window(9, 1, 0, 9, 1), products.windows[1])).arranged(filters)
        taps = blocks.reshape(len(filters), -1, 9, products._block[0]).swapaxes(1, 2).reshape(len(filters), 9, -1)
        return np.einsum("pt,ctw->cpw", _filter_transform(), taps).reshape(len(filters), -1)

    def _write(self, scratch: Scratch, padded: Buffer, weights: Pointer, target: Buffer) -> None:
        products = self._products
        spectra = scratch.buffer((self.inputs, _POINTS**2, _TILES), padded, target)
        results = scratch.buffer((products._computed[0], _POINTS**2, _TILES), padded, target, spectra)

        def tiles(image: Buffer, points: Buffer, channels: int) -> Iterator[tuple[Buffer, Buffer]]:
            for c in scratch.over(channels):
                for down in scratch.over(2):
                    for across in scratch.over(2):
                        yield image.moved(c, _TILE * down, _TILE * across), points.moved(c, 0, 2 * down + across)

        for y in scratch.over(self._computed[1], 2 * _TILE):
            for x in scratch.over(self._computed[2], 2 * _TILE):
                for tile, spectrum in tiles(padded.moved(0, y, x), spectra, self.inputs):
                    _to_points(tile, spectrum)
                for point in scratch.over(_POINTS**2):
                    own = weights + point * products.weight_count
                    products._write(scratch, spectra.moved(0, point, 0), own, results.moved(0, point, 0))
                for tile, spectrum in tiles(target.moved(0, y, x), results, self.outputs):
                    _from_points(spectrum, tile)


def _to_points(tile: Buffer, spectrum: Buffer) -> None:
    rows = [_evaluated([tile.read(0, y, x) for x in range(_POINTS)]) for y in range(_POINTS)]
    for x, column in enumerate(zip(*rows, strict=True)):
        for y, value in enumerate(_evaluated(column)):
            spectrum.write(value, 0, y * _POINTS + x, 0)


def _from_points(spectrum: Buffer, tile: Buffer) -> None:
    rows = [_combined([spectrum.read(0, y * _POINTS + x, 0) for x in range(_POINTS)]) for y in range(_POINTS)]
    for x, column in enumerate(zip(*rows, strict=True)):
        for y, value in enumerate(_combined(column)):
            tile.write(value, 0, y, x)


def _evaluated(d: Sequence[Vec]) -> list[Vec]:
    """For each point, the inputs weighted by the coefficients of the polynomial that is 0 at the other finite ones."""
    first, last = (d[at + 4] - d[at + 2] * (_A**2 + _B**2) + d[at] * (_A * _B) ** 2 for at in (0, 1))
    pairs = []
    for point, other in ((_A, _B), (_B, _A)):
        even, odd = d[4] - d[2] * other**2, d[3] - d[1] * other**2
        pairs += [even + odd * point, even - odd * point]
    return [first, *pairs, last]


def _combined(m: Sequence[Vec]) -> list[Vec]:
    """Output k sums the products, each times its point to the power k. The weights bring `_BROUGHT` with them."""
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + even_a * (1 / _A) + even_b * _B**-2,
        odd_a + odd_b * (1 / _B),
        even_a * _A + even_b,
        m[5] + odd_a * _A**2 + odd_b * _B,
    ]


@cache
def _filter_transform() -> Array:
    """From 9 taps to 36 points: the filter's polynomial at each, over Lagrange's denominator."""
    points = (0, _A, -_A, _B, -_B)
    rows = [np.power(p, range(3)) / math.prod(p - other for other in points if other != p) for p in points]
    along_one_axis = np.array([*rows, (0, 0, 1)]) * np.array(_BROUGHT)[:, None]
    return np.kron(along_one_axis, along_one_axis).astype(np.float32)


def quickest(direct: Convolution, *, exact_zeros: bool) -> Convolution:
    if exact_zeros or any((window.size, window.stride, window.dilation) != (3, 1, 1) for window in direct.windows):
        return direct
    return min(direct, Winograd(**vars(direct)), key=lambda one: one.cost)
