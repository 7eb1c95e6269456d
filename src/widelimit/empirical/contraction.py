"""From two blocks of Jacobians to their tangent kernel."""

import torch
from torch import Tensor

from widelimit.empirical.jacobians import Jacobians

_LONGEST_SUM = 1 << 16  # longer ones are added up in float64


def contracted(first: Jacobians, second: Jacobians, total: Tensor) -> None:
    """Add to `total`, which is (n1, n2) for the trace over outputs, or else (n1, n2, o1, o2)."""
    full = total.ndim == 4
    for name, left in first.plain.items():
        sides = (part.flatten(0, 1) if full else part.flatten(1) for part in (left, second.plain[name]))
        for a, b in zip(*(side.split(_LONGEST_SUM, 1) for side in sides), strict=True):
            product = (a @ b.T).cpu()
            total += product.view(len(left), left.shape[1], total.shape[1], -1).transpose(1, 2) if full else product
    for name, signals in first.signals.items():
        a, b = first.inputs[name], second.inputs[name]
        if a.is_floating_point():
            overlaps = torch.einsum("mti,nui->mtnu", a, b)
        else:
            overlaps = (a[..., None] == b[..., 0]) & (a[..., None] >= 0)
        if full:
            products = torch.einsum("mtak,nubk->mtanub", signals, second.signals[name])
            total += products.mul_(overlaps[:, :, None, :, :, None]).sum((1, 4)).transpose(1, 2).cpu()
        else:
            products = torch.einsum("mtk,nuk->mtnu", signals.flatten(2), second.signals[name].flatten(2))
            total += products.mul_(overlaps).sum((1, 3)).cpu()
