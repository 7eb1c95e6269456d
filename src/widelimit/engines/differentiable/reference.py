"""The reference engine on tensors, which takes any plan and has derivatives of every order."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit._util.equal_samples import sample_numbering
from widelimit._util.errors import AccuracyError
from widelimit._util.memory import Memory, budget, require
from widelimit._util.pytorch import Tensor, checkpoint, torch
from widelimit.engines.accuracy.guard import Checked, Guard
from widelimit.engines.differentiable.stand_ins import in_floats, in_tensors
from widelimit.engines.propagation import Own, Side, own_entries, pair_entries, products, values_per_pair
from widelimit.networks.maths import Term
from widelimit.networks.plan import Drop, Plan, walk
from widelimit.networks.torch_maths import TORCH

VALUES_PER_BATCH = 1 << 20
_SAVED_PER_STEP = 8  # tensors that autograd keeps, for all but the longest formulas
_LARGEST_CORRECTION = 1e-4  # of an entry, beyond which its gradient is not worth having

Result = TypeVar("Result")


class _Block(NamedTuple):
    x: Tensor
    own: Own
    checked: Checked


def reference_kernel(tracked: Plan, tangent: bool, first: Tensor, second: Tensor, memory: Memory) -> Tensor:
    plan, guard = in_tensors(tracked), Guard(in_floats(tracked), tangent, compiled=False)
    drops = any(isinstance(step, Drop) for step in walk(plan.steps))
    size, job = values_per_pair(plan), f"The gradient of a kernel of samples of shape {tuple(first.shape[1:])}"
    needed = 8 * size * _SAVED_PER_STEP * len(list(walk(plan.steps))) + 24 * len(first) * len(second)
    require(needed, budget(memory), job, "Use fewer or smaller samples.")
    side = max(1, math.isqrt(VALUES_PER_BATCH // size))

    def run(function: Callable[..., Result], *arguments: object) -> Result:
        # A large job computes each batch again in the backward pass, so that only one batch's tensors ever exist.
        if len(first) * len(second) * size > VALUES_PER_BATCH:
            return checkpoint(function, *arguments, use_reentrant=False)
        return function(*arguments)

    def block(x: Tensor) -> _Block:
        own = run(lambda x: own_entries(TORCH, plan, tangent, x), x)
        diagonal, end, *variances = (TORCH.rounded(part).copy() for part in (own.diagonal, own.end, *own.variances))
        mixers = [TORCH.rounded(mixer).copy() for mixer in own.mixers]
        checked = guard.checked(TORCH.rounded(x), Own(diagonal, variances, end, mixers))
        if checked.fragile.any():
            own = own._replace(variances=list(map(_corrected, own.variances, checked.variances)))
        return _Block(x, own, checked)

    def prepared(x: Tensor, other: Tensor) -> list[_Block]:
        images = x.reshape(len(x), *plan.image, plan.channels)
        return [block(images[at]) for at in spans(len(x), max(side, VALUES_PER_BATCH // (size * len(other))))]

    def tile(row: _Block, column: _Block) -> Tensor:
        left, right = row.checked, column.checked

        def compute(x1: Tensor, own1: Own, x2: Tensor, own2: Own) -> tuple[Term, Term]:
            sides = (
                Side(plan, own1.variances, own1.mixers, np.s_[:, None]),
                Side(plan, own2.variances, own2.mixers, None),
            )
            cov = products(TORCH, plan, x1[:, None], x2[None])
            return pair_entries(TORCH, tangent, cov, *sides, guard.watched(left, right))

        entries, gaps = run(compute, row.x, row.own, column.x, column.own)
        if not np.any(doubtful := gaps < np.maximum(left.safe_gaps[:, None], right.safe_gaps)) and not drops:
            return entries
        found, number = TORCH.rounded(entries), sample_numbering()
        equal = number(left.x)[:, None] == number(right.x)
        accurate = np.where(equal, left.diagonal[:, None], found)
        guard.mend(left, right, doubtful & ~equal, accurate)
        allowed = _LARGEST_CORRECTION * np.maximum.outer(left.diagonal, right.diagonal)
        if np.any(lost := equal & (drops | ~(np.abs(accurate - found) <= allowed))):
            # The diagonal is stable where a pair is not, and it alone has dropout. Each input has half of its slope.
            halves = (row.own.diagonal[:, None] + column.own.diagonal) / 2
            entries = torch.where(torch.from_numpy(lost).to(entries.device), halves, entries)
        if not np.all(np.abs(accurate - TORCH.rounded(entries)) <= allowed):
            raise AccuracyError(
                "The network magnifies rounding error so much that float64 cannot give the gradient of nearly parallel "
                "inputs. Scale the inputs down, or lower w_std or the depth."
            )
        return _corrected(entries, accurate)

    with np.errstate(all="ignore"):
        rows = prepared(first, second)
        columns = rows if second is first else prepared(second, first)
        return torch.cat([torch.cat([tile(row, column) for column in columns], 1) for row in rows])


def _corrected(tensor: Tensor, values: Array) -> Tensor:
    """These values, with the tensor's gradient."""
    return torch.from_numpy(values).to(tensor.device) + (tensor - tensor.detach())
