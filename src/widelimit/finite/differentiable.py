"""`Kernel.torch`: the reference engine on tensors."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from widelimit.core.checks import sample_pair, samples, spans
from widelimit.core.errors import WidelimitError
from widelimit.core.memory import budget, require
from widelimit.engines.reference import pair_entries, self_entries, values_per_pair
from widelimit.finite.maths import TORCH
from widelimit.networks.activations import refuse_own_activations
from widelimit.networks.layers import Layer
from widelimit.networks.lowering import lower
from widelimit.networks.plan import walk

_VALUES_PER_BATCH = 1 << 20
_SAVED_PER_STEP = 8  # tensors that autograd keeps, for all but the longest formulas


def differentiable_kernel(net: Layer, tangent: bool, x1: Any, x2: Any) -> Tensor:
    refuse_own_activations(net, "Kernel.torch")
    device = next((x.device for x in (x1, x2) if isinstance(x, Tensor)), None)
    first = _tensor("x1", x1, device)
    second = first if x2 is None else _tensor("x2", x2, device)
    sample_pair(np.broadcast_to(0, first.shape), np.broadcast_to(0, second.shape))
    plan = lower(net, first.shape[1:])
    size, job = values_per_pair(plan), f"The gradient of a kernel of samples of shape {tuple(first.shape[1:])}"
    needed = 8 * size * _SAVED_PER_STEP * len(list(walk(plan.steps))) + 24 * len(first) * len(second)
    require(needed, budget(None), job, "Use fewer or smaller samples.")
    side = max(1, math.isqrt(_VALUES_PER_BATCH // size))

    def run(function: Callable[..., Any], *arguments: Any) -> Any:
        # A large job computes each batch again in the backward pass, so that only one batch's tensors ever exist.
        if len(first) * len(second) * size > _VALUES_PER_BATCH:
            return checkpoint(function, TORCH, plan, tangent, *arguments, use_reentrant=False)
        return function(TORCH, plan, tangent, *arguments)

    def prepared(x: Tensor, other: Tensor) -> list[tuple[Tensor, list[Tensor]]]:
        images = x.reshape(len(x), *plan.image, plan.channels)
        step = max(side, _VALUES_PER_BATCH // (size * len(other)))
        return [(images[at], run(self_entries, images[at])[1]) for at in spans(len(x), step)]

    rows = prepared(first, second)
    columns = rows if x2 is None else prepared(second, first)
    result = torch.cat([torch.cat([run(pair_entries, *row, *column) for column in columns], 1) for row in rows])
    if not result.isfinite().all():
        raise WidelimitError("The kernel is not finite. Check the inputs for NaN, and scale them down.")
    return result


def _tensor(name: str, x: Any, device: torch.device | None) -> Tensor:
    if not isinstance(x, Tensor):
        return torch.from_numpy(np.array(samples(name, x), np.float64)).to(device)
    if x.is_complex():
        raise WidelimitError(f"{name} must hold real numbers, not {x.dtype} values. Convert it first.")
    return x.to(device, torch.float64)
