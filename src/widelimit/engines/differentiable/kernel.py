"""The inputs of `Kernel.torch`, and the choice between its two ways."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._util.checks import sample_pair, samples
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import Memory
from widelimit._util.pytorch import Tensor, torch
from widelimit._util.ragged import Ragged
from widelimit.engines.differentiable.compiled import compiled_kernel
from widelimit.engines.differentiable.reference import VALUES_PER_BATCH, reference_kernel
from widelimit.engines.differentiable.stand_ins import Tracked, in_floats, in_forward_mode, tracked_in
from widelimit.engines.inputs import check_inputs
from widelimit.engines.propagation import values_per_pair
from widelimit.engines.routing import image_evaluators, require_engine
from widelimit.networks.plan import Plan
from widelimit.networks.torch_maths import TORCH

_VALUES_WORTH_COMPILING = VALUES_PER_BATCH  # a smaller job is over before its code would be compiled
_VALUES_WORTH_FLOAT32 = 1 << 23  # a smaller one is quick anyway, and in float64 it passes a check by finite differences


def differentiable_kernel(
    plan_for: Callable[[tuple[int, ...]], Plan],
    settings: list[Tracked],
    tangent: bool,
    engine: str,
    x1: ArrayLike | Tensor,
    x2: ArrayLike | Tensor | None,
    memory: Memory,
) -> Tensor:
    """The plans are made from the `settings`."""
    require_engine(engine)
    first, second = tensor_pair(x1, x2)
    for name, x in (("x1", first), ("x2", second)):
        check_inputs(name, TORCH.rounded(x), plan_for)
    plan = plan_for(tuple(first.shape[1:]))
    reached = {name for one in tracked_in(plan) for name in one.names}
    if missing := [name for one in settings for name in one.names - reached]:
        raise WidelimitError(
            f"Kernel.torch has no gradient in {missing[0]!r}: your own activations' settings have none, and neither "
            "has one whose value makes its layer a simpler one, as in Dropout(0). Pass it as a plain number."
        )

    reference = partial(reference_kernel, plan, tangent, first, second, memory)
    inputs, result = [first, *[second] * (second is not first), *(one.tensor for one in settings)], None
    values = len(first) * len(second) * values_per_pair(plan)
    with np.errstate(all="ignore"):
        if values > _VALUES_WORTH_COMPILING and not any(map(in_forward_mode, inputs)):
            for fast in image_evaluators(in_floats(plan), tangent, engine):
                result = compiled_kernel(fast, plan, first, second, memory, wide=values <= _VALUES_WORTH_FLOAT32)
                if result is not None:
                    break
    result = reference() if result is None else _FirstOrder.apply(result, reference, *inputs)
    if not result.isfinite().all():
        raise WidelimitError("The kernel is not finite. Check the inputs for NaN, and scale them down.")
    return result + 0 * sum(one.tensor for one in settings) if settings else result  # no slope is then None


class _FirstOrder(torch.autograd.Function):
    """A result that has only a plain backward pass. One that is differentiated or vectorized takes the reference's."""

    @staticmethod
    def forward(context: Any, result: Tensor, reference: Callable[[], Tensor], *inputs: Tensor) -> Tensor:
        context.reference, context.inputs = reference, inputs
        return result.clone()

    @staticmethod
    def backward(context: Any, outer: Tensor) -> Any:
        if not (deeper := torch.is_grad_enabled()) and not _is_transformed(outer):
            return outer, None, *(None for _ in context.inputs)
        varying = [x for x in context.inputs if x.requires_grad]
        with torch.enable_grad():
            result = context.reference()
        slopes = iter(torch.autograd.grad(result, varying, outer, create_graph=deeper, allow_unused=True))
        return None, None, *(next(slopes) if x.requires_grad else None for x in context.inputs)


def _is_transformed(x: Tensor) -> bool:
    """Under `vmap` and its relatives, a tensor has no memory that NumPy could read."""
    try:
        x.untyped_storage()
    except NotImplementedError:
        return True
    return False


def tensor_pair(x1: ArrayLike | Tensor, x2: ArrayLike | Tensor | None) -> tuple[Tensor, Tensor]:
    """The inputs in float64, on one device. Without `x2`, the second is the first."""
    device = next((x.device for x in (x1, x2) if isinstance(x, Tensor)), None)
    first = _tensor("x1", x1, device)
    second = first if x2 is None or x2 is x1 else _tensor("x2", x2, device)
    sample_pair(np.broadcast_to(0, first.shape), np.broadcast_to(0, second.shape))
    return first, second


def _tensor(name: str, x: ArrayLike | Tensor, device: torch.device | None) -> Tensor:
    """A node of its own in the graph, even if one input is made from the other."""
    if not isinstance(x, Tensor):
        if isinstance(checked := samples(name, x), Ragged):
            raise WidelimitError(f"Kernel.torch takes only arrays, but {name} holds graphs or samples of unequal size.")
        return torch.from_numpy(np.array(checked, np.float64)).to(device)
    if _is_transformed(x):
        raise WidelimitError("A kernel's torch does not run under torch.func. Use torch.autograd or its functional.")
    if x.is_complex():
        raise WidelimitError(f"{name} must hold real numbers, not {x.dtype} values. Convert it first.")
    return x.to(device, torch.float64).view_as(x)
