"""A list of calls to generated programs, which generated code makes for one pair after the other.

So a pair's tensors stay in cache, and Python takes no part.
"""

from functools import cache, reduce
from itertools import chain
from operator import add
from typing import NamedTuple, TypeAlias

import numpy as np

from widelimit._llvm.machine import Program, aligned_zeros
from widelimit._llvm.writer import Code, Index, Int
from widelimit._util.checks import Array
from widelimit.engines.dense.layout import program_of


class Address(NamedTuple):
    """An argument is its `start`, plus these multiples of what changes."""

    start: int
    first: int = 0  # the number of the pair's first sample
    second: int = 0
    result: int = 0  # the address of its result
    workspace: int = 0


Argument: TypeAlias = Address | Array | int
RESULT = Address(0, result=1)


class Script:
    def __init__(self, result_shape: tuple[int, ...]) -> None:
        self._result_shape, self._workspace_bytes = result_shape, 0
        self._calls: list[list[Address]] = []
        self._held: list[object] = []  # all that the calls point to

    def reserve(self, values: int) -> Address:
        start = self._workspace_bytes
        self._workspace_bytes += -(-values // 8) * 64
        return Address(start, workspace=1)

    def of_samples(self, first: Array, second: Array) -> tuple[Address, Address]:
        """Each sample's own part of these arrays."""
        self._held += first, second
        return Address(first.ctypes.data, first=first.strides[0]), Address(second.ctypes.data, second=second.strides[0])

    def call(self, program: Program, *arguments: Argument) -> None:
        self._held += program, arguments
        numbers = (one.ctypes.data if isinstance(one, np.ndarray) else one for one in (program.address, *arguments))
        self._calls.append([one if isinstance(one, Address) else Address(one) for one in numbers])

    def table(self) -> Array:
        longest = -(-max(map(len, self._calls)) // 8) * 8
        filled = (call + [Address(0)] * (longest - len(call)) for call in self._calls)
        flat = np.fromiter(chain.from_iterable(chain.from_iterable(filled)), np.int64)
        return flat.reshape(len(self._calls), longest, -1)

    def run(self, table: Array, rows: Array, columns: Array) -> Array:
        results = np.empty((len(rows), *self._result_shape))
        workspace = aligned_zeros((self._workspace_bytes,), np.dtype(np.uint8))
        pairs = rows.astype(np.int32), columns.astype(np.int32), len(rows)
        _caller(table.shape[1])(
            table, len(table), *pairs, results.ctypes.data, results.strides[0], workspace.ctypes.data
        )
        return results


@cache
def _caller(longest: int) -> Program:
    """In C's convention a function ignores further arguments, and takes addresses as it takes integers."""
    code, size = Code(), len(Address._fields)
    table, calls = code.pointer_argument("table", "i64"), code.integer_argument("calls")
    rows, columns = (code.pointer_argument(name, "i32") for name in ("rows", "columns"))
    pairs, results, step, workspace = map(code.integer_argument, ("pairs", "results", "step", "workspace"))
    with code.loop(0, pairs) as pair, code.loop(0, calls) as call:
        changing: list[Index] = [1, rows.integer(pair), columns.integer(pair), results + pair * step, workspace]
        function, *arguments = (
            reduce(add, (Int(code, table.read((call * longest + at) * size + k)) * x for k, x in enumerate(changing)))
            for at in range(longest)
        )
        code.do(
            f"call void {code.value(f'inttoptr i64 {function} to ptr')}({', '.join(f'i64 {x}' for x in arguments)})"
        )
    return program_of(code)
