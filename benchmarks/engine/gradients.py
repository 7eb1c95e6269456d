"""The value and gradient of a kernel matrix, against the value alone."""

from functools import partial

import numpy as np
import torch
from measuring import best_seconds, on_new_samples, print_header, print_row

import widelimit as wl

CIFAR, ROUNDS = (32, 32, 3), 4
# Each with the rows and columns of its matrix.
NETWORKS = {
    "Myrtle5": (wl.myrtle(5), 16, 32),
    "Myrtle10": (wl.myrtle(10), 16, 32),
    "`wide_resnet(16)`": (wl.wide_resnet(16), 16, 64),
    "Three convolutions, no pool": (wl.Serial(*[wl.Conv(64, w_std=1.4), wl.Relu()] * 3, wl.Flatten()), 256, 512),
}


def with_gradient(kernel: wl.Kernel, both: bool, settings: bool, x1: np.ndarray, x2: np.ndarray) -> None:
    tensors = {name: torch.tensor(value, requires_grad=settings) for name, value in kernel.settings.items() if settings}
    first, second = torch.tensor(x1, requires_grad=True), torch.tensor(x2, requires_grad=both)
    kernel.torch(first, second, settings=tensors).square().sum().backward()


def run() -> None:
    print_header("Network", "Kind", "Value, ms per pair", "With the gradient in `x1`", "In both", "And in the settings")
    for name, (net, rows, columns) in NETWORKS.items():
        for kind in ("nngp", "ntk"):
            kernel = wl.Kernel(net, kind=kind)
            functions = kernel, *(partial(with_gradient, kernel, at > 0, at > 1) for at in range(3))
            calls = {str(at): on_new_samples(one, rows, columns, CIFAR, ROUNDS) for at, one in enumerate(functions)}
            value, *others = best_seconds(calls, ROUNDS).values()
            print_row(
                name, kind.upper(), f"{1e3 * value / rows / columns:.3g}", *(f"{one / value:.1f}×" for one in others)
            )
