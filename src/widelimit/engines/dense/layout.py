"""How the dense engine's matrices lie in memory: float64, row by row, with room for whole vectors."""

from functools import cache

import numpy as np

from widelimit._llvm.machine import Program, aligned_zeros, compiled, host
from widelimit._llvm.vectors import Format
from widelimit._llvm.writer import Code
from widelimit._util.checks import Array
from widelimit._util.forking import unforked

VECTORS_ACROSS = 2  # that generated code takes from a row at once


@cache
def vector_format() -> Format:
    return Format(64, host().vector_bits // 64)


def row_length(columns: int) -> int:
    """An odd number of blocks, so that a column is spread over the whole cache. No result depends on the padding."""
    block = VECTORS_ACROSS * vector_format().lanes
    return (-(-columns // block) | 1) * block


def padded(values: Array) -> Array:
    result = aligned_zeros((*values.shape[:-1], row_length(values.shape[-1])), np.dtype(np.float64))
    result[..., : values.shape[-1]] = values
    return result


def program_of(code: Code) -> Program:
    with unforked():  # or each thread would compile its own
        return compiled(code.text(host().vector_bits))
