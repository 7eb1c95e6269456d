"""What a distillation descends, and its slopes."""

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.errors import AccuracyError
from widelimit._util.pytorch import torch
from widelimit.analysis.distillation.inputs import Table
from widelimit.kernels.base import BaseKernel


def loss_slopes(kernel: BaseKernel, ridge: float, table: Table, small: Array, batch: Array, memory: int) -> Array:
    """Of the batch's mean of ‖y − k(x, S) (k(S, S) + ridge · I)⁻¹ y_S‖², in the `small` rows."""
    with torch.enable_grad():
        free = torch.tensor(small, requires_grad=True)
        (support, targets), (x, y) = table.parts(free), table.parts(batch)
        if table.step:
            support = table.step._reachable(support.flatten(1), torch.from_numpy).reshape(support.shape)
        system = kernel.torch(support, memory=memory) + ridge * torch.eye(len(small), dtype=torch.float64)
        coefficients, failed = torch.linalg.solve_ex(system, targets)
        errors = kernel.torch(x, support, memory=memory) @ coefficients - torch.tensor(y)
        slopes = torch.autograd.grad(errors.square().sum() / len(x), free)[0].numpy()
    if failed or not np.isfinite(slopes).all():
        raise AccuracyError("The kernel matrix of the distilled samples is singular. Raise the ridge, or make fewer.")
    return slopes
