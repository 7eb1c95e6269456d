"""NumPy code that works value by value, traced into one compiled loop that rounds exactly as NumPy does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from widelimit._llvm.machine import compiled, host
from widelimit._llvm.vectors import Format, Vec
from widelimit._llvm.writer import Code, Pointer
from widelimit._util.checks import Array
from widelimit._util.threads import interruptible

MOST_LANES = 8

# Vec's own operators fuse and reorder roundings, which would undo the arithmetic of doubled numbers.
_BINARY = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_BINARY |= {"less": "fcmp olt", "greater": "fcmp ogt", "equal": "fcmp oeq"}
_INTRINSICS = {"sqrt": "sqrt", "absolute": "fabs", "copysign": "copysign", "minimum": "minimum"}


class Lanes(NDArrayOperatorsMixin):
    """Stands in for an array of float64."""

    def __init__(self, vec: Vec, address: Callable[[Array], Pointer]) -> None:
        self.vec, self._address = vec, address

    def _vec(self, x: Lanes | float) -> Vec:
        return x.vec if isinstance(x, Lanes) else self.vec.constant(x)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Lanes | float, **options: object) -> Lanes:
        (first, *others), name = map(self._vec, inputs), ufunc.__name__
        if name in _INTRINSICS:
            return Lanes(first.intrinsic(_INTRINSICS[name], *others), self._address)
        result = -first if name == "negative" else first.each(_BINARY[name] + " {type} {0}, {1}", *others)
        return Lanes(result, self._address)

    def __array_function__(
        self, function: object, types: object, arguments: Sequence[Lanes | float], options: object
    ) -> Lanes:
        if function is np.where:
            mask, then, otherwise = map(self._vec, arguments)
            return Lanes(otherwise.where(mask, then), self._address)
        if function is np.full_like:
            return Lanes(self._vec(arguments[1]), self._address)
        return Lanes(self._vec(0), self._address) if function is np.zeros_like else NotImplemented

    def multiplied_and_added(self, factor: Lanes | float, term: Lanes) -> Lanes:
        """With one rounding. Only for processors that have the instruction."""
        return Lanes(self.vec.intrinsic("fma", self._vec(factor), term.vec), self._address)

    def taken_from(self, table: Array) -> Lanes:
        """These values must be indices within the table."""
        integers, start = f"<{self.vec.format.lanes} x i32>", self._address(table)
        indices, result = self.vec.each(f"fptosi {{type}} {{0}} to {integers}"), self.vec.constant(0)
        for lane in range(self.vec.format.lanes):
            index = indices.each(f"extractelement {integers} {{0}}, i32 {lane}")
            value = index.each(f"getelementptr double, ptr {start.name}, i32 {{0}}").each("load double, ptr {0}")
            result = result.each(f"insertelement {{type}} {{0}}, double {{1}}, i32 {lane}", value)
        return Lanes(result, self._address)


class Fused:
    """`formula` takes the values of a pair, of its first sample and of its second, and gives the pair's new values."""

    def __init__(self, formula: Callable[..., Sequence[Lanes]], per_pair: int, per_sample: int) -> None:
        code, form = Code(), Format(64, host().vector_bits // 64)
        pairs, firsts, seconds = (code.pointer_argument(name, "double") for name in ("pairs", "first", "second"))
        height, width, stride1, stride2 = map(code.integer_argument, ("height", "width", "stride1", "stride2"))
        self._tables: list[Array] = []
        addresses: dict[int, Pointer] = {}

        def address(table: Array) -> Pointer:
            if id(table) not in addresses:
                addresses[id(table)] = code.pointer_argument(f"table{len(addresses)}", "double")
                self._tables.append(table)
            return addresses[id(table)]

        with code.loop(0, height) as row, code.loop(0, width, form.lanes) as column:
            places = [(pairs + ((height * at + row) * width + column)).to(form.type) for at in range(per_pair)]
            groups = (
                [Vec.load(place, form, [0]) for place in places],
                [Vec.broadcast(firsts, form, [stride1 * at + row]) for at in range(per_sample)],
                [Vec.load((seconds + (stride2 * at + column)).to(form.type), form, [0]) for at in range(per_sample)],
            )
            results = formula(*([Lanes(vec, address) for vec in group] for group in groups))
            for result, place in zip(results, places, strict=False):
                result.vec.store(place, [0])
        self._program = interruptible(partial(compiled, code.text(form.bits * form.lanes)))

    def __call__(self, pairs: Array, first: Array, second: Array) -> None:
        """In place. `pairs` is contiguous, (values, n1, n2), with n2 in whole vectors. The others are (values, n)."""
        strides = first.strides[0] // 8, second.strides[0] // 8
        self._program(pairs, first, second, *pairs.shape[1:], *strides, *self._tables)
