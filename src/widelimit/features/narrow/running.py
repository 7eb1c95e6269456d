"""Running the compiled forward pass on all cores."""

import itertools
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from widelimit._llvm.machine import aligned_zeros, compiled
from widelimit._util.checks import Array, spans
from widelimit._util.memory import require
from widelimit._util.threads import interruptible, run_all, thread_count
from widelimit.features.ensemble import Copies
from widelimit.features.narrow.forward import Forward, forward_pass

# It gets some samples' outputs of some copies, as (samples, copies, columns) in float32, while they are in cache.
Keep: TypeAlias = Callable[[slice, range, Array], None]

_WEIGHTS_PER_TASK = 1 << 20  # they are read again for every pack, so they should stay in the last cache
_WEIGHT_COPIES, _OUTPUT_COPIES = 4, 3  # that exist while they are made
_LONGEST_TASK = 10**10  # multiplications; Ctrl-C waits for no more
_FEWEST_ROWS = 64  # for which a task draws its weights


def run_compiled(copies: Copies, numbers: range, x: Array, memory: int, keep: Keep) -> None:
    forward, each = forward_pass(copies), copies.columns_per_copy
    program, lanes = interruptible(lambda: compiled(forward.text)), forward.form.lanes
    threads, together, height = _task_sizes(forward, each, len(numbers), len(x), memory)
    with np.errstate(over="ignore"):
        samples = np.ascontiguousarray(x, np.float32)

    def run(task: tuple[slice, slice]) -> None:
        group, rows = task
        weights, count = _weights(forward, copies, numbers[group]), rows.stop - rows.start
        scratch = aligned_zeros((forward.slots, forward.slot_size, lanes), forward.form.dtype)
        outputs = np.empty((-(-count // lanes), len(weights), each, lanes), np.float32)
        program(scratch, forward.slot_size, samples[rows], count, weights, *weights.shape, outputs)
        keep(rows, numbers[group], np.moveaxis(outputs, 3, 1).reshape(-1, len(weights), each)[:count])

    run_all(run, itertools.product(spans(len(numbers), together), spans(len(x), height)), threads=threads)


def _task_sizes(forward: Forward, each: int, count: int, rows: int, memory: int) -> tuple[int, int, int]:
    """The threads, and the copies and the samples of a task."""
    lanes, scratch = forward.form.lanes, forward.slots * forward.slot_size * forward.form.bytes
    weight_bytes, output_bytes = 4 * _WEIGHT_COPIES * forward.weight_count, 4 * _OUTPUT_COPIES * each
    least = scratch + 2 * max(weight_bytes, lanes * output_bytes)
    require(least, memory, "One copy of the network", "That is its share of the memory. Allow more, or a smaller one.")
    threads = min(thread_count(), memory // least)
    room = (memory // threads - scratch) // 2
    together = min(max(1, _WEIGHTS_PER_TASK // forward.weight_count), room // max(weight_bytes, lanes * output_bytes))
    groups = math.ceil(count / together / threads) * threads  # as many for each thread
    together = -(-count // groups)
    cost = together * sum(layer.convolution.cost for layer in forward.layers)
    shared = -(-rows * min(count, threads) // threads)  # with few copies, the threads share the samples instead
    height = min(shared, max(_FEWEST_ROWS, _LONGEST_TASK // cost), room // (together * output_bytes) // lanes * lanes)
    return threads, together, -(-height // lanes) * lanes


def _weights(forward: Forward, copies: Copies, numbers: range) -> Array:
    weights = np.empty((len(numbers), forward.weight_count), np.float32)
    for layer in forward.layers:
        filters, weights[:, layer.biases] = copies.weights(layer.spec, numbers)
        shaped = filters.reshape(*filters.shape[:2], -1, layer.convolution.inputs)
        weights[:, layer.start : layer.biases.start] = layer.convolution.arranged(shaped)
    return weights
