"""The speed of the small networks' features and of their Gram, beside PyTorch and a large matrix product."""

import argparse
import itertools
import tempfile
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from measuring import best_seconds, noise, print_header, print_row
from published.rows import multiplications_per_feature
from torch.nn import functional

import widelimit as wl

SHAPE, SIDE = (32, 32, 3), 4096
LAYOUTS = {"PyTorch": torch.contiguous_format, "PyTorch, channels last": torch.channels_last}


def grouped(kernel: wl.SmallNetworks, copies: int, batch: int, layout: torch.memory_format) -> Callable:
    """The kernel's first copies in grouped convolutions, for so many images at a time."""
    drawn, filters = kernel._copies(SHAPE), []
    for spec in drawn.weighted:
        weights = torch.from_numpy(drawn.weights(spec, range(copies))[0]).reshape(-1, 3, 3, spec.channels)
        filters.append(weights.movedim(-1, 1).contiguous(memory_format=layout))

    def run(images: torch.Tensor) -> torch.Tensor:
        z, remaining = images.movedim(-1, 1).contiguous(memory_format=layout), iter(filters)
        for layer in kernel.net.layers[:-1]:
            if isinstance(layer, wl.Conv):
                z = functional.conv2d(z, weights := next(remaining), padding=1, groups=z.shape[1] // weights.shape[1])
            else:
                z = z.relu_() if isinstance(layer, wl.Relu) else functional.avg_pool2d(z, 2)
        return functional.normalize(z.mean((2, 3)).unflatten(1, (copies, -1)), dim=2).flatten(1)

    return lambda x: torch.cat([run(images) for images in torch.from_numpy(x).split(batch)]).numpy()


def features(depth: int, product: Callable[[], object], rounds: int) -> None:
    """PyTorch gets its quickest batch in each layout. Both sides draw their weights, and give float32 features."""
    kernel, x = wl.SmallNetworks(wl.pyramid(depth), 2048), noise(1024, SHAPE)
    few, each = x[:32], kernel._copies(SHAPE).columns_per_copy
    expected = kernel.transform(few) * np.sqrt(kernel.n_features / each)
    calls = {"ours": lambda: kernel._columns(x, slice(0, kernel.n_features), 10**9)}
    for name, layout in LAYOUTS.items():
        settings = {f"{sizes}": (*sizes, layout) for sizes in itertools.product((1, 16, 64), (4, 32))}
        trial = best_seconds({key: partial(grouped(kernel, *setting), few) for key, setting in settings.items()}, 2)
        setting = settings[min(settings, key=lambda key: trial[key] / settings[key][0])]
        found = grouped(kernel, *setting)(few)
        np.testing.assert_allclose(found, expected[:, : found.shape[1]], atol=1e-4)
        calls[name] = lambda setting=setting: grouped(kernel, *setting)(x[:256])
    values = {name: call().size for name, call in calls.items()}
    seconds = best_seconds({"product": product, **calls}, rounds, rest=0.2)
    ours, *theirs = (seconds[name] / values[name] for name in calls)
    share = multiplications_per_feature(kernel.net) / ours / (SIDE**3 / seconds["product"])
    print_row(
        f"`pyramid({depth})`", f"{1e9 * ours:.0f} ns", *(f"{peer / ours:.1f}×" for peer in theirs), f"{share:.0%}"
    )


def gram(product: Callable[[], object], samples: int, rounds: int) -> None:
    """The networks are so small that the products are nearly all of the work."""
    kernel, x = wl.SmallNetworks(wl.Dense(256), 2 * samples), noise(samples, (2,))

    def stored() -> None:
        with tempfile.TemporaryDirectory() as store:
            wl.gram(kernel, x, store=store).compute()

    calls = {"In memory": lambda: wl.gram(kernel, x).compute(), "In a store": stored}
    seconds = best_seconds({"product": product, **calls}, rounds, rest=0.2)
    for name in calls:
        rate = samples * (samples + 1) / 2 * kernel.n_features / seconds[name]
        print_row(name, f"{seconds[name]:.1f}", f"{rate / (SIDE**3 / seconds['product']):.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    matrix_product = partial(np.matmul, noise(SIDE, (SIDE,)), noise(SIDE, (SIDE,)).T)
    print(f"The matrix product: {SIDE**3 / best_seconds({'': matrix_product}, 2)[''] / 1e9:.0f} billion a second.")
    print_header("Networks", "A feature of an image", *(f"Against {name}" for name in LAYOUTS), "Of the product's rate")
    for pyramid_depth in (5, 7, 10):
        features(pyramid_depth, matrix_product, arguments.rounds)
    print_header("A Gram of 6,000 samples and 12,000 features", "Seconds", "Of the product's rate")
    gram(matrix_product, 6000, arguments.rounds)
