"""The empirical NTK beside the Jacobian contraction of PyTorch's tutorial."""

import numpy as np
import torch
from measuring import best_seconds, print_header, print_row
from torch import nn

import widelimit as wl

CHUNK = 100
COLUMNS = ("Network", "Samples", "widelimit", "`vmap(jacrev)`", "Speed-up", "Difference")


def by_jacobians(module: nn.Module, x: torch.Tensor) -> np.ndarray:
    """vmap(jacrev) and a contraction, for the trace. It gets one triangle of chunks, as we compute one triangle."""
    weights = {name: value.detach() for name, value in module.named_parameters()}
    one = torch.func.jacrev(lambda weights, sample: torch.func.functional_call(module, weights, sample[None])[0])

    def jacobians(start: int) -> list[torch.Tensor]:
        return [part.flatten(1) for part in torch.func.vmap(one, (None, 0))(weights, x[start : start + CHUNK]).values()]

    result = torch.zeros(len(x), len(x))
    for top in range(0, len(x), CHUNK):
        rows = jacobians(top)
        for left in range(0, top + 1, CHUNK):
            pairs = zip(rows, rows if left == top else jacobians(left), strict=True)
            result[top : top + CHUNK, left : left + CHUNK] = sum(a @ b.T for a, b in pairs)
            del pairs
        del rows
    return (result.tril() + result.tril(-1).T).numpy()


def race(name: str, module: nn.Module, x: torch.Tensor, rounds: int) -> None:
    results = {}
    calls = {
        "ours": lambda: results.update(ours=wl.empirical_ntk(module, x, reduce="trace")),
        "recipe": lambda: results.update(recipe=by_jacobians(module, x)),
    }
    ours, recipe = best_seconds(calls, rounds).values()
    difference = np.abs(results["ours"] - results["recipe"]).max() / results["ours"].max()
    print_row(name, f"{len(x):,}", f"{ours:.2f} s", f"{recipe:.2f} s", f"{recipe / ours:.1f}×", f"{difference:.0e}")


def run() -> None:
    torch.manual_seed(0)
    stack = [layer for inputs in (3, 32, 32) for layer in (nn.Conv2d(inputs, 32, 3), nn.ReLU())]
    flat = nn.Sequential(*stack, nn.Flatten(), nn.Linear(21632, 10))
    pooled = nn.Sequential(*stack, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    halved = [layer for pair in ((3, 32), (32, 64)) for layer in (nn.Conv2d(*pair, 3), nn.ReLU(), nn.MaxPool2d(2))]
    classic = nn.Sequential(*halved, nn.Flatten(), nn.Linear(2304, 128), nn.ReLU(), nn.Linear(128, 10))
    print_header(*COLUMNS)
    race("Two convolutions with max pools, two dense layers", classic, torch.randn(100, 3, 32, 32), rounds=5)
    race("Three convolutions, flattened", flat, torch.randn(100, 3, 32, 32), rounds=5)
    race("Three convolutions, pooled", pooled, torch.randn(100, 3, 32, 32), rounds=5)
