"""A random projection of a module's gradients, which works on a weight's two factors as it does on their product.

Each entry of a gradient is added to one column, with a random sign (Charikar et al.'s count sketch). Its column is a
sum, and its sign a product, of one number each for its output, its row and its place in that row. So the projection of
signal ⊗ input is the circular convolution of those of the signal and of the input (Pagh's tensor sketch).

All that decides a column or a sign here is part of the format of model files and stores.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from widelimit._util.checks import Array, spans
from widelimit.empirical.arithmetic import write_products
from widelimit.empirical.jacobians import Differentiator, Jacobians

_LARGEST_FORMED = 1 << 20  # values in one sample's gradient of a weight
_VALUES_IN_CACHE = 1 << 19
_MULTIPLICATIONS_PER_VALUE = 20  # that take as long as writing it and adding it up
_MULTIPLICATIONS_PER_COLUMN = 200  # that take as long as its share of a position's two transforms


class _Axis(NamedTuple):
    places: Tensor
    signs: Tensor

    def by(self, other: "_Axis", columns: int) -> "_Axis":
        """The two as one."""
        return _Axis((self.places[:, None] + other.places).flatten() % columns, self.signs.outer(other.signs).flatten())

    def scattered(self, values: Tensor, columns: int) -> Tensor:
        """Over their last axis."""
        zeros = values.new_zeros(*values.shape[:-1], columns)
        return zeros.scatter_add_(-1, self.places.expand(values.shape), values * self.signs)


class _Shuffle(NamedTuple):
    """An axis in the order of its ranks. Without it, the same entries would meet whatever the seed."""

    order: Tensor
    signs: Tensor  # 0 beyond the axis's own length

    def __call__(self, values: Tensor) -> Tensor:
        """Over their last axis."""
        rows = values.reshape(-1, values.shape[-1]).to(self.signs.dtype)
        return rows.index_select(1, self.order).mul_(self.signs).view(*values.shape[:-1], -1)


@dataclass(frozen=True)
class _Layout:
    """Where the entries of one weight's gradient go. By the ranks r and i of its row and its place in that, an entry
    has the number r · pitch + i. The pitch shares no factor with the columns, or whole rows would fall on each other.
    """

    columns: int
    outputs: _Axis
    rows: _Axis
    across: _Axis
    ranked_rows: _Shuffle
    ranked_across: _Shuffle  # as long as the pitch
    numbered: _Axis  # the numbers below `columns`, after which their places repeat

    @classmethod
    def drawn(cls, shape: torch.Size, outputs: int, columns: int, seed: list[int], like: Tensor) -> Self:
        height, width = shape[0] if shape else 1, math.prod(shape[1:])
        # NumPy keeps the raw stream of a bit generator the same in all its releases.
        numbers = np.random.PCG64(seed).random_raw(1 + 2 * outputs + height + width) >> np.uint64(1)
        first, starts, *drawn = np.split(numbers.astype(np.int64), np.cumsum([1, outputs, outputs, height]))
        pitch, step = (_next_coprime(start, columns) for start in (width, int(first[0]) % columns))

        def axis(places: Array, numbers: Array) -> _Axis:
            signs = torch.from_numpy(numbers % 2 * 2 - 1).to(like)
            return _Axis(torch.from_numpy(places % columns).to(like.device), signs)

        def ranked(numbers: Array, stride: int, length: int) -> tuple[_Axis, _Shuffle]:
            order = np.argsort(numbers, kind="stable")
            own = axis(order.argsort() * stride % columns * step, numbers)
            padded = torch.from_numpy(np.resize(order, length)).to(like.device)
            signs = own.signs[padded]
            signs[len(order) :] = 0
            return own, _Shuffle(padded, signs)

        (rows, ranked_rows), (across, ranked_across) = ranked(drawn[1], pitch, height), ranked(drawn[2], 1, pitch)
        lap = np.arange(min(columns, height * pitch))
        numbered = axis(lap * step, np.ones_like(lap))
        return cls(columns, axis(starts, drawn[0]), rows, across, ranked_rows, ranked_across, numbered)

    @property
    def pitch(self) -> int:
        return len(self.ranked_across.order)

    @property
    def size(self) -> int:
        return len(self.rows.signs) * self.pitch

    def of_outputs(self, chosen: slice) -> _Axis:
        return _Axis(*(part[chosen] for part in self.outputs))

    def folded(self, signed: Tensor) -> Tensor:
        """Over the last axis, which has all entries by their numbers, with the signs of their rows and places."""
        if not (laps := (self.size - 1) // self.columns):
            return signed
        whole, rest = signed.split([laps * self.columns, self.size - laps * self.columns], -1)
        result = whole.unflatten(-1, (laps, self.columns)).sum(-2)
        result[..., : rest.shape[-1]] += rest
        return result

    def scattered(self, folded: Tensor, outputs: slice) -> Tensor:
        """From (samples, outputs, numbers) to (samples, columns)."""
        return self.of_outputs(outputs).by(self.numbered, self.columns).scattered(folded.flatten(1), self.columns)


def _next_coprime(start: int, columns: int) -> int:
    return next(number for number in itertools.count(start) if math.gcd(number, columns) == 1)


class Projection:
    """Its columns depend on the seed and the weights' shapes alone, and not on the way that a gradient takes."""

    def __init__(self, differentiator: Differentiator, columns: int, seed: int) -> None:
        function, self._survey, self._columns = differentiator.function, differentiator.survey, columns
        self._like = function.like.new_empty(0, dtype=differentiator.dtype)
        self._shapes = {name: function.state[name].shape for name in function.names}
        self._layouts = {
            name: _Layout.drawn(shape, self._survey.outputs, columns, [seed, number], self._like)
            for number, (name, shape) in enumerate(self._shapes.items())
        }

    def working_bytes(self, outputs: int) -> int:
        """For each sample."""
        needs = (
            3 * outputs * self._layouts[name].size
            if self._is_worth_forming(name, positions, outputs)
            else 6 * positions * self._columns
            for name, positions in self._survey.positions.items()
        )
        return self._like.itemsize * (max(needs, default=0) + (6 + 4 * outputs) * self._columns)

    def __call__(self, found: Jacobians, count: int, outputs: slice) -> Tensor:
        """The columns of `count` samples, summed over these outputs."""
        total = self._like.new_zeros(count, self._columns)
        spectra = self._like.new_zeros(count, self._columns // 2 + 1, dtype=self._like.dtype.to_complex())
        for name, gradients in found.plain.items():
            total += self._layouts[name].scattered(self._folded_plain(name, gradients), outputs)
        for name, signals in found.signals.items():
            inputs, (positions, width) = found.inputs[name], signals.shape[1:3]
            if self._is_worth_forming(name, positions, width):
                total += self._layouts[name].scattered(self._folded_product(name, inputs, signals), outputs)
                continue
            for at in _in_cache(count, positions * self._columns) if positions else ():
                spectra[at] += self._spectra(name, inputs[at], signals[at], outputs)
        return total + torch.fft.irfft(spectra, self._columns)

    def _is_worth_forming(self, name: str, positions: int, outputs: int) -> bool:
        values, transforms = outputs * self._layouts[name].size, positions * self._columns
        quicker = values * (positions + _MULTIPLICATIONS_PER_VALUE) < transforms * _MULTIPLICATIONS_PER_COLUMN
        return quicker and values <= _LARGEST_FORMED and self._survey.forms[name][0] != "embedding"

    def _folded_plain(self, name: str, gradients: Tensor) -> Tensor:
        layout, shape, leading = self._layouts[name], self._shapes[name], gradients.shape[:2]
        if len(shape) > 2:  # a convolution's inputs have their channels last
            gradients = gradients.reshape(*leading, *shape).movedim(3, -1)
        signed = layout.ranked_across(gradients.reshape(*leading, len(layout.rows.signs), -1))
        order, signs = layout.ranked_rows
        return layout.folded(signed.index_select(2, order).mul_(signs[:, None]).flatten(2))

    def _folded_product(self, name: str, inputs: Tensor, signals: Tensor) -> Tensor:
        layout, (count, positions, width) = self._layouts[name], signals.shape[:3]
        result = self._like.new_empty(count, width, len(layout.numbered.signs))
        for at in _in_cache(count, width * layout.size + positions * layout.pitch):
            if self._survey.forms[name][0] == "product":  # its rows belong to the inputs
                signed = layout.ranked_rows(inputs[at]).mT[:, None] @ layout.ranked_across(signals[at]).transpose(1, 2)
            else:
                rows = layout.ranked_rows(signals[at]).flatten(2).mT.contiguous()
                signed = rows.new_empty(*rows.shape[:2], layout.pitch)
                write_products(rows, layout.ranked_across(inputs[at]), signed)
            result[at] = layout.folded(signed.view(len(signed), width, -1))
        return result

    def _spectra(self, name: str, inputs: Tensor, signals: Tensor, outputs: slice) -> Tensor:
        layout, kind, columns = self._layouts[name], self._survey.forms[name][0], self._columns
        of_inputs, of_signals = layout.across, layout.rows
        if kind in ("product", "embedding"):
            of_inputs, of_signals = of_signals, of_inputs
        if kind == "embedding":  # a token stands for a one-hot row, and −1 for none
            of_inputs, inputs = _Axis(*(part[inputs] for part in of_inputs)), inputs >= 0
        of_signals = layout.of_outputs(outputs).by(of_signals, columns)
        first, second = (
            torch.fft.rfft(axis.scattered(values.to(self._like.dtype), columns))
            for axis, values in ((of_inputs, inputs), (of_signals, signals.flatten(2)))
        )
        return first.mul_(second).sum(1)


def _in_cache(count: int, values_each: int) -> Iterator[slice]:
    return spans(count, max(1, _VALUES_IN_CACHE // values_each))
