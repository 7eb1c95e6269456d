"""The script of one pair of samples.

A tensor is a matrix with a row for each position of the first sample, and a column for each of the second. If only
p = q matters, it is a single row.
"""

import math
from typing import NamedTuple, assert_never

import numpy as np

from widelimit.engines.dense.layout import row_length
from widelimit.engines.dense.products import column_products, column_sums, matrix_product
from widelimit.engines.dense.script import RESULT, Address, Argument, Script
from widelimit.engines.dense.stages import Run, Samples
from widelimit.engines.dense.taps import Table, diagonal_mean, table, tap_sums, unchanged
from widelimit.engines.mixing import Fixed
from widelimit.engines.operations import Mixing
from widelimit.engines.propagation import holds_all_pairs
from widelimit.networks.plan import Affine, Attend, Average, Collapse, Gather, Resample, axis_maps


class _Tensor(NamedTuple):
    place: Address
    rows: int
    columns: int
    bits: int

    @property
    def length(self) -> int:
        return row_length(self.columns, self.bits)


def pair_script(first: Samples, second: Samples, tangent: bool, bits: int = 64) -> Script:
    """`bits` holds up to the global pool."""
    return _Writer(first, second, tangent, bits).script


class _Writer:
    def __init__(self, first: Samples, second: Samples, tangent: bool, bits: int) -> None:
        plan, other = first.checked.plan, second.checked.plan
        self.script = script = Script((plan.kept, other.kept) if plan.kept else ())
        self._pooled, self._bits = holds_all_pairs(plan, other), bits
        self._gaps = script.of_samples(first.gaps, second.gaps)
        self._largest = (plan.positions if self._pooled else 1) * row_length(other.positions, bits)
        self._places: list[Address] = []
        self._state: list[_Tensor | str | None] = []  # as in `Places`, and read by `_products`
        self._state = ["1" if plan.vocabulary else self._products(first, second), "0" if tangent else None]
        for number, ((step, image), (other_step, other_image)) in enumerate(
            zip(first.stages, second.stages, strict=True)
        ):
            left, right = script.of_samples(first.data[self._bits][number], second.data[self._bits][number])
            images = image if self._pooled else (1,), other_image
            if isinstance(step, Run):
                assert isinstance(other_step, Run)
                self._run(step, other_step, left, right, *map(math.prod, images))
            elif step is None:
                self._state[-4:] = self._state[-2:] + self._state[-4:-2]
            else:
                mixed: dict[_Tensor, _Tensor] = {}  # Σ and Θ may be one tensor
                for at in (-2, -1):
                    if isinstance(tensor := self._state[at], _Tensor):
                        mixed[tensor] = mixed.get(tensor) or self._mixed(step, other_step, images, tensor, left, right)
                        self._state[at] = mixed[tensor]
                self._bits = 64 if isinstance(step, Collapse) else self._bits
        result, cov = self._state[tangent], self._state[0]
        assert isinstance(cov, _Tensor)
        down, across = unchanged((cov.rows,), 1), unchanged((cov.columns,), 1)
        if not isinstance(result, _Tensor):  # the NTK of no weights
            result, down = cov, down._replace(weights=0 * down.weights)
        script.call(*tap_sums(result.place, result.length, down, across, RESULT, cov.columns))

    def _new(self, rows: int, columns: int, *busy: _Tensor) -> _Tensor:
        """In a place that neither the state nor `busy` has."""
        taken = {one.place for one in (*self._state, *busy) if isinstance(one, _Tensor)}
        if len(taken) == len(self._places):
            self._places.append(self.script.reserve(self._largest))
        return _Tensor(next(place for place in self._places if place not in taken), rows, columns, self._bits)

    def _multiply(self, a: Argument, steps: tuple[int, int], b: Argument, terms: int, out: _Tensor) -> _Tensor:
        self.script.call(
            matrix_product(out.rows, out.bits), a, *steps, b, out.place, out.rows, terms, out.columns, out.length
        )
        return out

    def _products(self, first: Samples, second: Samples) -> _Tensor:
        left, right = self.script.of_samples(first.pixels[self._bits], second.pixels[self._bits])
        channels = first.checked.plan.channels
        rows, columns = (math.prod(one.checked.plan.image) for one in (first, second))
        if self._pooled:
            return self._multiply(left, (1, row_length(rows, self._bits)), right, channels, self._new(rows, columns))
        out = self._new(1, columns)
        self.script.call(column_products(), left, right, out.place, channels, columns, out.length)
        return out

    def _run(self, run: Run, other: Run, left: Address, right: Address, rows: int, columns: int) -> None:
        tensors = list(dict.fromkeys(one for one in self._state if isinstance(one, _Tensor)))
        before = tuple(tensors.index(one) if isinstance(one, _Tensor) else one for one in self._state)
        code = run.compiled(before, self._pooled, self._bits)
        for _ in range(code.outputs):
            tensors.append(self._new(rows, columns, *tensors))
        # Only a sum over all positions differs between the samples, and scales each by its own size.
        own, others = run.settings, other.settings
        settings = own if run is other else np.where(own == others, own, np.sqrt(own * others))
        sizes = rows, columns, *(row_length(one, self._bits) for one in (rows if self._pooled else columns, columns))
        if code.outputs:
            self.script.call(
                code.program,
                left,
                right,
                settings.astype(f"float{self._bits}"),
                *self._gaps,
                *sizes,
                *(one.place for one in tensors),
            )
        self._state = [tensors[one] if isinstance(one, int) else one for one in code.after]

    def _mixed(
        self,
        step: Mixing | Affine,
        other: object,
        images: tuple[tuple[int, ...], ...],
        tensor: _Tensor,
        left: Address,
        right: Address,
    ) -> _Tensor:
        rows, columns = tensor.rows, tensor.columns
        match step:
            case Affine() | Average() | Resample():
                assert isinstance(other, Fixed)
                return self._along_axes(step, other, tensor, *images)
            case Attend() | Gather():
                half = self._multiply(tensor.place, (tensor.length, 1), right, columns, self._new(rows, columns))
                steps = 1, row_length(rows, self._bits)
                return self._multiply(left, steps, half.place, rows, self._new(rows, columns, half))
            case Collapse() if self._pooled and not step.all_pairs:
                return self._tapped(tensor, *diagonal_mean(rows))
            case Collapse():
                sums, across = self._new(1, columns)._replace(bits=64), diagonal_mean(columns)[0]
                self.script.call(column_sums(tensor.bits), tensor.place, sums.place, rows, columns, tensor.length)
                down = unchanged((1,), len(across.sources))
                return self._tapped(sums, down._replace(weights=down.weights / rows), across)
            case _:
                assert_never(step)

    def _tapped(self, tensor: _Tensor, down: Table, across: Table) -> _Tensor:
        out = self._new(math.prod(down.shape), math.prod(across.shape), tensor)._replace(bits=64)
        self.script.call(*tap_sums(tensor.place, tensor.length, down, across, out.place, out.length))
        return out

    def _along_axes(
        self, step: Fixed, other: Fixed, tensor: _Tensor, rows: tuple[int, ...], columns: tuple[int, ...]
    ) -> _Tensor:
        for axis, (first, second) in enumerate(zip(axis_maps(step), axis_maps(other), strict=True)):
            together = self._pooled and isinstance(step, Affine)  # shared weights move p and q together
            if self._pooled and not (first.is_identity and (second.is_identity or not together)):
                down = table(rows, axis, first)
                across = (
                    table(columns, axis, second, summed=True) if together else unchanged(columns, len(down.sources))
                )
                tensor, rows, columns = self._tapped(tensor, down, across), down.shape, across.shape
            if not (together or second.is_identity):
                across = table(columns, axis, second)
                tensor, columns = self._tapped(tensor, unchanged(rows, len(across.sources)), across), across.shape
        return tensor
