"""`kernel.torch` of the classic kernels, and of a kernel's factor."""

from collections.abc import Mapping
from typing import Any

from widelimit._util.errors import AccuracyError
from widelimit._util.memory import Memory, budget, require
from widelimit._util.pytorch import Tensor, torch
from widelimit.engines.differentiable.kernel import tensor_pair
from widelimit.engines.differentiable.stand_ins import plain_settings
from widelimit.kernels.base import BaseKernel
from widelimit.networks.torch_maths import TORCH

_BYTES_PER_PAIR = 64  # with what autograd keeps


def setting(kernel: BaseKernel, name: str, settings: Mapping[str, Any]) -> Tensor:
    return torch.as_tensor(settings.get(name, kernel.settings[name]), dtype=torch.float64).reshape(())


def checked(kernel: BaseKernel, settings: Mapping[str, Any] | None) -> Mapping[str, Any]:
    kernel._with_settings(plain_settings(settings := {} if settings is None else settings))
    return settings


def _rows_and_values(kernel: BaseKernel, x1: Any, x2: Any, memory: Memory) -> tuple[Tensor, Tensor, Tensor]:
    """The values are those of the ordinary call, which checks the samples and keeps every digit."""
    first, second = tensor_pair(x1, x2)
    job = f"The gradient of a {len(first):,} × {len(second):,} kernel matrix"
    require(_BYTES_PER_PAIR * len(first) * len(second), budget(memory), job, "Use fewer samples, or allow more memory.")
    arrays = kernel._sample_pair(TORCH.rounded(first), None if second is first else TORCH.rounded(second))
    values = torch.from_numpy(kernel._compute_matrix(*arrays, None, budget(memory))).to(first.device)
    return first.flatten(1), second.flatten(1), values


def linear(kernel: BaseKernel, x1: Any, x2: Any, settings: Mapping[str, Any] | None, memory: Memory) -> Tensor:
    checked(kernel, settings)
    first, second, values = _rows_and_values(kernel, x1, x2, memory)
    products = first @ second.T
    return values + (products - products.detach())


def gaussian(kernel: BaseKernel, x1: Any, x2: Any, settings: Mapping[str, Any] | None, memory: Memory) -> Tensor:
    sigma = setting(kernel, "sigma", checked(kernel, settings))
    first, second, values = _rows_and_values(kernel._with_settings({"sigma": sigma.item()}), x1, x2, memory)
    centre, fixed = first.detach().mean(dim=0), sigma.detach()
    a, b = (first - centre) / fixed, (second - centre) / fixed
    rough = a @ b.T - (a.square().sum(dim=1)[:, None] + b.square().sum(dim=1)) / 2
    # The product cancels where samples lie many sigmas apart, so it lends only its slopes to the accurate exponents.
    moved, accurate = rough - rough.detach(), torch.where(values > 0, values, 1).log()
    return finite(values * torch.exp((accurate + moved) * (fixed / sigma) ** 2 - accurate))


def finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise AccuracyError("The kernel overflows float64. Scale the inputs down.")
    return values
