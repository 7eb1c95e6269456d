"""Choosing each weight's form, and how many samples and outputs to hold at once, to stay inside a memory budget."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from widelimit._util.memory import require
from widelimit.empirical.function import ModuleFunction
from widelimit.empirical.jacobians import Differentiator
from widelimit.empirical.survey import Survey

_MOST_OUTPUTS = 64
# Beyond these sizes nothing gets faster, so a generous budget is not all used.
_LARGEST_PASS = 400_000_000
_LARGEST_BLOCK = 1_500_000_000
_LARGEST_SCRATCH = 50_000_000


class Job(NamedTuple):
    counts: tuple[int, int]
    symmetric: bool
    full: bool


@dataclass(frozen=True)
class Schedule:
    differentiator: Differentiator
    outputs: int  # at once
    per_block: int  # samples whose Jacobians are held
    per_pass: int  # samples that are differentiated at once
    in_pairs: bool  # there is room for two passes at once
    per_tile: int  # samples on a side of one contraction


def schedule(
    function: ModuleFunction, survey: Survey, job: Job, vectorized: bool, allowed: int, taken: int
) -> Schedule:
    """`taken` of the `allowed` bytes are for the result."""
    room, least = allowed - taken - survey.fixed_bytes, math.inf
    regular = [name for name in function.names if name in survey.used - survey.irregular]
    for better in (_quicker_factored, _smaller_factored):
        factored = tuple(name for name in regular if better(survey, name, function.state[name].numel(), job))
        differentiator = Differentiator(function, survey, factored, vectorized)
        sizes = {min(survey.outputs, size) for size in (1, 2, 4, 8, 16, 32, _MOST_OUTPUTS)}
        options = [found for size in sorted(sizes) if (found := _filling(differentiator, size, job, room))]
        if options:
            return min(options, key=lambda option: _passes(option, job))
        least = min(least, _least_bytes(differentiator, 1, job))
    remedy = "Allow more memory, or use fewer samples, outputs or parameters."
    require(allowed - room + least, allowed, "The tangent kernel of {:,} × {:,} samples".format(*job.counts), remedy)
    raise AssertionError("a job that fits has a schedule")


def _quicker_factored(survey: Survey, name: str, size: int, job: Job) -> bool:
    (kind, inputs, signals), positions = survey.forms[name], survey.positions[name]
    products = survey.outputs ** (2 if job.full else 1)
    # Writing a Jacobian out costs a product over the positions, and about thirty more for its memory traffic.
    writing = sum(job.counts) * survey.outputs * size * (30 + positions * (kind != "embedding")) / math.prod(job.counts)
    return positions**2 * (inputs + products * signals) < products * size + writing


def _smaller_factored(survey: Survey, name: str, size: int, job: Job) -> bool:
    return survey.positions[name] * sum(survey.forms[name][1:]) < size


def _pair_bytes(differentiator: Differentiator, outputs: int, job: Job) -> int:
    positions = max((differentiator.survey.positions[name] for name in differentiator.factored), default=1)
    return (4 * differentiator.dtype.itemsize * positions**2 + 24) * (outputs**2 if job.full else 1)


def _least_bytes(differentiator: Differentiator, outputs: int, job: Job) -> int:
    work = differentiator.working_bytes(outputs) + _pair_bytes(differentiator, outputs, job)
    return 2 * differentiator.kept_bytes(outputs) + work


def _filling(differentiator: Differentiator, outputs: int, job: Job, room: int) -> Schedule | None:
    spare = room - _least_bytes(differentiator, outputs, job)
    if spare < 0:
        return None
    per_pass = 1 + min(spare // 4, _LARGEST_PASS) // differentiator.working_bytes(outputs)
    in_pairs = spare // 4 >= 2 * per_pass * differentiator.working_bytes(outputs)
    per_tile = math.isqrt(1 + min(spare // 10, _LARGEST_SCRATCH) // _pair_bytes(differentiator, outputs, job))
    # The allocator keeps some of what is freed, so a share stays unplanned.
    held = 2 + min(spare // 2, 2 * _LARGEST_BLOCK) // differentiator.kept_bytes(outputs)
    whole = job.symmetric and outputs == differentiator.survey.outputs and held >= job.counts[0]
    return Schedule(differentiator, outputs, held if whole else held // 2, per_pass, in_pairs, per_tile)


def _passes(option: Schedule, job: Job) -> float:
    """Forward and backward passes of single samples. The second set's are repeated for each block of the first."""
    chunks = math.ceil(option.differentiator.survey.outputs / option.outputs) ** (2 if job.full else 1)
    blocks = math.ceil(job.counts[0] / option.per_block)
    repeats = (blocks - 1) / 2 if job.symmetric else blocks if job.counts[1] > option.per_block else 1
    return chunks * (job.counts[0] + repeats * job.counts[1]) * (2 + option.outputs)
