"""`Kernel.torch`: the reference engine on tensors."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from widelimit._util.checks import Array, sample_pair, samples, spans
from widelimit._util.equal_samples import sample_numbering
from widelimit._util.errors import AccuracyError, WidelimitError
from widelimit._util.memory import budget, require
from widelimit._util.pytorch import Tensor, checkpoint, torch
from widelimit._util.ragged import Ragged
from widelimit.engines.accuracy.guard import Checked, Guard
from widelimit.engines.inputs import check_inputs
from widelimit.engines.propagation import Own, Side, own_entries, pair_entries, products, values_per_pair
from widelimit.networks.maths import Term
from widelimit.networks.plan import Drop, Plan, walk
from widelimit.networks.torch_maths import TORCH

_VALUES_PER_BATCH = 1 << 20
_SAVED_PER_STEP = 8  # tensors that autograd keeps, for all but the longest formulas
_LARGEST_CORRECTION = 1e-4  # of an entry, beyond which its gradient is not worth having

Result = TypeVar("Result")


class _Block(NamedTuple):
    x: Tensor
    own: Own
    checked: Checked


def differentiable_kernel(
    plan_for: Callable[[tuple[int, ...]], Plan], tangent: bool, x1: ArrayLike | Tensor, x2: ArrayLike | Tensor | None
) -> Tensor:
    device = next((x.device for x in (x1, x2) if isinstance(x, Tensor)), None)
    first = _tensor("x1", x1, device)
    second = first if x2 is None else _tensor("x2", x2, device)
    sample_pair(np.broadcast_to(0, first.shape), np.broadcast_to(0, second.shape))
    for name, x in (("x1", first), ("x2", second)):
        check_inputs(name, TORCH.rounded(x), plan_for)
    plan = plan_for(tuple(first.shape[1:]))
    drops = any(isinstance(step, Drop) for step in walk(plan.steps))
    size, job = values_per_pair(plan), f"The gradient of a kernel of samples of shape {tuple(first.shape[1:])}"
    needed = 8 * size * _SAVED_PER_STEP * len(list(walk(plan.steps))) + 24 * len(first) * len(second)
    require(needed, budget(None), job, "Use fewer or smaller samples.")
    side, guard = max(1, math.isqrt(_VALUES_PER_BATCH // size)), Guard(plan, tangent, compiled=False)

    def run(function: Callable[..., Result], *arguments: object) -> Result:
        # A large job computes each batch again in the backward pass, so that only one batch's tensors ever exist.
        if len(first) * len(second) * size > _VALUES_PER_BATCH:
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
        return [block(images[at]) for at in spans(len(x), max(side, _VALUES_PER_BATCH // (size * len(other))))]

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
        columns = rows if x2 is None else prepared(second, first)
        result = torch.cat([torch.cat([tile(row, column) for column in columns], 1) for row in rows])
    if not result.isfinite().all():
        raise WidelimitError("The kernel is not finite. Check the inputs for NaN, and scale them down.")
    return result


def _corrected(tensor: Tensor, values: Array) -> Tensor:
    """These values, with the tensor's gradient."""
    return torch.from_numpy(values).to(tensor.device) + (tensor - tensor.detach())


def _tensor(name: str, x: ArrayLike | Tensor, device: torch.device | None) -> Tensor:
    if not isinstance(x, Tensor):
        if isinstance(checked := samples(name, x), Ragged):
            raise WidelimitError(f"Kernel.torch takes only arrays, but {name} holds graphs or samples of unequal size.")
        return torch.from_numpy(np.array(checked, np.float64)).to(device)
    if x.is_complex():
        raise WidelimitError(f"{name} must hold real numbers, not {x.dtype} values. Convert it first.")
    return x.to(device, torch.float64)
