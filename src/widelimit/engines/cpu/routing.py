"""Which of the CPU engine's paths a plan takes."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from widelimit._llvm.machine import host
from widelimit._util.checks import Array
from widelimit._util.progress import Advance
from widelimit._util.threads import thread_count
from widelimit.engines.cpu.images import ImageEvaluator
from widelimit.engines.cpu.limits import check_depth, check_size, too_long_to_compile
from widelimit.engines.cpu.stages import convolutions
from widelimit.engines.cpu.vectors import VectorEvaluator
from widelimit.engines.propagation import window_mean
from widelimit.engines.reference import ReferenceEvaluator
from widelimit.engines.tiling import Evaluator, Prepared
from widelimit.networks.maths import NUMPY
from widelimit.networks.plan import Average, Collapse, Plan, is_integrated, walk


def cpu_evaluator(plan: Plan, *, tangent: bool) -> Evaluator:
    if obstacle(plan):
        return ReferenceEvaluator(plan, tangent, thread_count(), compiled=True)
    return compiled_evaluator(plan, host().vector_bits, tangent)


def describe_path(plan: Plan) -> str:
    if cause := obstacle(plan):
        return f"general: slow NumPy in float64, because of {cause}"
    plan, bits = after_input_steps(plan), host().vector_bits
    if not plan.body:
        return f"compiled: one matrix product and one fused pass in float64, {bits}-bit SIMD"
    planes = "displacement planes" if plan.pooled else "one plane per pair"
    return f"compiled: {planes} in float32 (float64 where accuracy needs it), {bits}-bit SIMD"


def obstacle(plan: Plan) -> str | None:
    """Why a plan takes the general path, if it does."""
    if any(map(is_integrated, walk(plan.steps))):
        return "an Elementwise activation"
    if any(window.stride > 1 for windows in convolutions(plan.body) for window in windows):
        return "a convolution with a stride"
    check_depth(plan)
    return "code too long to compile" if too_long_to_compile(plan) else None


@lru_cache(maxsize=32)
def compiled_evaluator(plan: Plan, vector_bits: int, tangent: bool) -> Evaluator:
    rest = after_input_steps(plan)
    inner: Evaluator
    if rest.body:
        check_size(rest)
        inner = ImageEvaluator(rest, vector_bits, tangent=tangent)
    else:
        inner = VectorEvaluator(rest, vector_bits, tangent=tangent)
    return with_input_steps(plan, inner)


def with_input_steps(plan: Plan, inner: Evaluator) -> Evaluator:
    rest = after_input_steps(plan)
    return inner if rest == plan else _WithInputSteps(plan, len(plan.body) - len(rest.body), inner)


def after_input_steps(plan: Plan) -> Plan:
    """The plan without its leading pools and flattening, which are far cheaper on the inputs than on their pairs."""
    match plan.body[:1]:
        case [Average(windows=(rows, columns))]:
            return after_input_steps(replace(plan, image=(rows.outputs, columns.outputs), body=plan.body[1:]))
        case [Collapse(all_pairs=all_pairs)]:
            return Plan((1, 1), plan.channels * (1 if all_pairs else math.prod(plan.image)), (), plan.head)
    return plan


class _WithInputSteps:
    def __init__(self, plan: Plan, count: int, inner: Evaluator) -> None:
        self._shape, self._steps, self._inner = (*plan.image, plan.channels), plan.body[:count], inner
        self.largest_tile = inner.largest_tile

    def working_bytes(self, side: int) -> int:
        pools = self._steps != (Collapse(all_pairs=False),)
        return self._inner.working_bytes(side) + pools * 24 * side * math.prod(self._shape)

    def prepare(self, x: Array) -> Prepared:
        x = np.asarray(x, np.float64).reshape(len(x), *self._shape)
        for step in self._steps:
            if isinstance(step, Average):
                x = window_mean(NUMPY, window_mean(NUMPY, x, step.windows[0], [1]), step.windows[1], [2])
            elif step == Collapse(all_pairs=True):
                x = x.mean(axis=(1, 2))
        return self._inner.prepare(x)

    def tile(self, first: Any, second: Any, wanted: Array, advance: Advance, out: Array) -> None:
        self._inner.tile(first, second, wanted, advance, out)
