"""The compiled body, forward and backward, as one step of autograd. The cheap steps around it run in PyTorch."""

from functools import partial
from typing import Any

import numpy as np

from widelimit._util.equal_samples import first_equals
from widelimit._util.memory import Memory, budget, require
from widelimit._util.pytorch import Tensor, torch
from widelimit.engines.accuracy.guard import nowhere
from widelimit.engines.compiled.backward import BodyPass, Ends
from widelimit.engines.compiled.images import ImageEvaluator
from widelimit.engines.compiled.rewriting import after_leading_steps, rewritten
from widelimit.engines.compiled.stages import split_stages
from widelimit.engines.differentiable.stand_ins import Tracked, in_tensors, tracked_in
from widelimit.engines.operations import floats_of
from widelimit.engines.propagation import Side, pair_entries, self_entries
from widelimit.engines.tiling import largest_side
from widelimit.networks.plan import Plan, nonlinear_steps
from widelimit.networks.torch_maths import TORCH

_BYTES_PER_PAIR, _PER_NONLINEAR_STEP = 160, 160  # in the result, the body's ends, and what autograd keeps of the head


class _Body(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, run: BodyPass, ends: Ends, x1: Tensor, x2: Tensor, settings: Tensor) -> Any:
        context.run = run
        context.save_for_backward(x1, x2, settings)  # autograd then notices a change in place
        context.set_materialize_grads(False)
        context.shapes = [part.shape for part in ends]
        return tuple(torch.from_numpy(part).to(x1.device) for part in ends)

    @staticmethod
    def backward(context: Any, *outer: Tensor | None) -> Any:
        inputs, (first, second, settings) = context.saved_tensors, context.needs_input_grad[2:]
        if all(one is None for one in outer):
            return (None,) * 5
        parts = zip(outer, context.shapes, strict=True)
        seeds = Ends(*(np.zeros(shape) if one is None else TORCH.rounded(one) for one, shape in parts))
        with np.errstate(all="ignore"):
            slopes = zip(
                context.run.backward(seeds, first=first, second=second, settings=settings), inputs, strict=True
            )
        return None, None, *(None if one is None else torch.from_numpy(one).to(x).reshape(x.shape) for one, x in slopes)


def compiled_kernel(
    engine: ImageEvaluator, plan: Plan, x1: Tensor, x2: Tensor, memory: Memory, *, wide: bool
) -> Tensor | None:
    """None if the compiled code lacks a setting of the plan, or the digits that an image needs."""
    (leading, rest), alone = rewritten(plan), x1 is x2
    settings = [value for stage in split_stages(rest) for step, _ in stage.steps for value in floats_of(step).values()]
    if len(tracked_in(rest.body)) > sum(isinstance(value, Tracked) for value in settings):
        return None
    side = _tile_side(engine, rest, x1, x2, memory)

    equal = np.equal.outer(*first_equals(TORCH.rounded(x1), TORCH.rounded(x2)))
    first = after_leading_steps(TORCH, plan, leading, x1)
    second = first if alone else after_leading_steps(TORCH, plan, leading, x2)
    pixels = TORCH.rounded(first)
    wanted = np.tril(~equal) if alone else ~equal
    run = BodyPass(engine, pixels, pixels if alone else TORCH.rounded(second), wanted, side, wide)
    if (ends := run.forward(with_own=engine.needs_ends or bool(equal.any()))) is None:
        return None

    values = torch.stack([torch.as_tensor(one, dtype=torch.float64) for one in in_tensors((*settings, 0.0))])
    pairs, own1, own2 = _Body.apply(run, ends, first, second, values)
    if alone:
        pairs, own2 = pairs + pairs.mT, own1
    head, tangent = Plan((1, 1), 1, (), in_tensors(rest.head)), engine.body.tangent
    heads = [self_entries(TORCH, head, tangent, cov[:, None], ntk[:, None]) for cov, ntk in (own1, own2)]
    sides = Side(head, heads[0].variances, (), np.s_[:, None]), Side(head, heads[1].variances, (), None)
    entries, _ = pair_entries(TORCH, tangent, pairs[0], *sides, nowhere, pairs[1])
    # Equal samples take the diagonal's value, and each has half of its slope.
    halves = (heads[0].diagonal[:, None] + heads[1].diagonal) / 2
    return torch.where(torch.from_numpy(equal).to(entries.device), halves, entries)


def _tile_side(engine: ImageEvaluator, plan: Plan, x1: Tensor, x2: Tensor, memory: Memory) -> int:
    per_pair = _BYTES_PER_PAIR + _PER_NONLINEAR_STEP * len(nonlinear_steps(plan.head))
    whole, allowed = per_pair * len(x1) * len(x2) + 32 * (x1.numel() + x2.numel()), budget(memory)
    job = f"The gradient of a {len(x1):,} × {len(x2):,} kernel matrix of samples of shape {tuple(x1.shape[1:])}"
    working_bytes = partial(BodyPass.working_bytes, engine)
    require(whole + working_bytes(1), allowed, job, "Use fewer or smaller samples, or allow more memory.")
    return largest_side(engine, working_bytes, allowed - whole)
