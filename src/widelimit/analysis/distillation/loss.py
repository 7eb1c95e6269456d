"""What a distillation descends, and its slopes."""

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.errors import AccuracyError
from widelimit._util.pytorch import torch
from widelimit.data.preprocessing import Preprocessor
from widelimit.kernels.base import BaseKernel


def loss_slopes(
    kernel: BaseKernel, step: Preprocessor | None, ridge: float, small: Array, x: Array, y: Array, memory: int
) -> Array:
    """Of the mean of ‖y − k(x, S) (k(S, S) + ridge · I)⁻¹ y_S‖². A row of `small` is a flat sample, and its targets.

    All samples are preprocessed already.
    """
    with torch.enable_grad():
        free = torch.tensor(small, requires_grad=True)
        rows, targets = free[:, : x[0].size], free[:, x[0].size :]
        support = (step._reachable(rows, torch.from_numpy) if step else rows).reshape(-1, *x.shape[1:])
        system = kernel.torch(support, memory=memory) + ridge * torch.eye(len(small), dtype=torch.float64)
        coefficients, failed = torch.linalg.solve_ex(system, targets)
        errors = kernel.torch(x, support, memory=memory) @ coefficients - torch.from_numpy(y)
        slopes = torch.autograd.grad(errors.square().sum() / len(x), free)[0].numpy()
    if failed or not np.isfinite(slopes).all():
        raise AccuracyError("The kernel matrix of the distilled samples is singular. Raise the ridge, or make fewer.")
    return slopes
