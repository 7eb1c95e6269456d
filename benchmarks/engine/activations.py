"""Smooth activations against Erf. Without CIFAR-10, the images are noise."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from measuring import best_seconds, noise, print_header, print_row
from sklearn.datasets import load_breast_cancer

import widelimit as wl

ACTIVATIONS = {
    "`Erf`": wl.Erf(),
    "`Tanh`": wl.Tanh(),
    "`Silu`": wl.Silu(),
    "`Elementwise`": wl.Elementwise(np.tanh, lambda z: 1 - np.tanh(z) ** 2),
}
ROUNDS, ROWS, IMAGES = 3, 4000, 32  # the first round compiles
Network = Callable[..., wl.Serial]


def myrtle5(activation: wl.Activation, w_std: float) -> wl.Serial:
    layers = wl.myrtle(5, activation=activation).layers
    return wl.Serial(*(replace(one, w_std=w_std) if isinstance(one, wl.Conv) else one for one in layers))


def cases(cifar: Path | None) -> Iterator[tuple[str, Network, np.ndarray]]:
    """Each with the two sets of every round. The engine remembers part of its work on an image, so those differ."""
    table = wl.Standardize().fit(table := load_breast_cancer().data).transform(table)
    jittered = np.resize(table, (2 * ROWS, table.shape[1])) + 0.1 * noise(2 * ROWS, table.shape[1:])
    for name, x in (("784 columns of noise", noise(2 * ROWS, (784,))), ("30 standardized columns", jittered)):
        yield f"`mlp(3)`, {name}", partial(wl.mlp, 3), np.broadcast_to(x, (ROUNDS, *x.shape))
    count, shape = 2 * IMAGES * ROUNDS, (ROUNDS, 2 * IMAGES, 32, 32, 3)
    if cifar:
        pixels = wl.read(cifar, split="test")[0][:5000] / 255
        yield "Myrtle5, CIFAR-10 from 0 to 1", myrtle5, pixels[:count].reshape(shape)
        yield "Myrtle5, whitened CIFAR-10", myrtle5, wl.ZCA().fit(pixels).transform(pixels[:count]).reshape(shape)
    else:
        yield "Myrtle5, noise", myrtle5, noise(count, shape[2:]).reshape(shape)


def on_each_round(kernel: wl.Kernel, rounds: np.ndarray) -> Callable[[], object]:
    left = iter(rounds)
    return lambda: kernel(*np.split(next(left), 2))


def run(cifar: Path | None) -> None:
    print_header("Times as long as `Erf`, NNGP and NTK", "`w_std`", *list(ACTIVATIONS)[1:])
    for name, network, rounds in cases(cifar):
        for w_std in (1.0, 2.0):
            ratios = []
            for kind in ("nngp", "ntk"):
                nets = {label: network(activation=one, w_std=w_std) for label, one in ACTIVATIONS.items()}
                calls = {label: on_each_round(wl.Kernel(net, kind=kind), rounds) for label, net in nets.items()}
                erf, *others = best_seconds(calls, ROUNDS).values()
                ratios.append([f"{seconds / erf:.1f}" for seconds in others])
            print_row(name, f"{w_std:g}", *map(" and ".join, zip(*ratios, strict=True)))
