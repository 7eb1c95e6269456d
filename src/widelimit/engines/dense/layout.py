"""How the dense engine's matrices lie in memory: row by row, with room for whole vectors."""

from functools import cache

from widelimit._llvm.machine import Program, aligned_zeros, compiled, host
from widelimit._llvm.vectors import Format
from widelimit._llvm.writer import Code
from widelimit._util.checks import Array
from widelimit._util.forking import unforked

VECTORS_ACROSS = 2  # that generated code takes from a row at once


@cache
def vector_format(bits: int = 64) -> Format:
    return Format(bits, host().vector_bits // bits)


def row_length(columns: int, bits: int = 64) -> int:
    """An odd number of blocks, so that a column is spread over the whole cache. No result depends on the padding."""
    block = VECTORS_ACROSS * vector_format(bits).lanes
    return (-(-columns // block) | 1) * block


def padded(values: Array, bits: int = 64) -> Array:
    result = aligned_zeros((*values.shape[:-1], row_length(values.shape[-1], bits)), vector_format(bits).dtype)
    result[..., : values.shape[-1]] = values
    return result


def program_of(code: Code) -> Program:
    with unforked():  # or each thread would compile its own
        return compiled(code.text(host().vector_bits))
