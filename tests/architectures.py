"""Seeded random networks and awkward images."""

import numpy as np

import widelimit as wl

ACTIVATIONS = [
    wl.Identity(),
    wl.Relu(),
    wl.LeakyRelu(0.2),
    wl.Abs(),
    wl.Erf(),
    wl.Gelu(),
    wl.Sin(),
    wl.Cos(),
    wl.Rff(0.7),
    wl.NormalizedRff(1.3),
    wl.Tanh(),
]
WIDTH = 4


def random_network(seed, longest=11):
    """A network that the compiled path covers, and the shape of its input."""
    rng = np.random.default_rng(seed)
    spatial = [int(n) for n in rng.integers(1, longest + 1, size=rng.choice([1, 2, 2, 2]))]
    shape = (*spatial, int(rng.choice([1, 2, 3, 11])))

    def weights():
        return {"w_std": float(rng.uniform(0.7, 1.8)), "b_std": float(rng.choice([0, 0, 0.1, 0.6]))}

    def activation():
        # Tanh has long formulas, which add compile time.
        return wl.Relu() if rng.random() < 0.3 else ACTIVATIONS[rng.integers(len(ACTIVATIONS) - 1)]

    def conv(paddings):
        padding = str(rng.choice(paddings))
        size = tuple(int(rng.integers(1, 1 + (min(n, 3) if padding == "valid" else 5))) for n in spatial)
        if padding == "valid":
            spatial[:] = [n - k + 1 for n, k in zip(spatial, size, strict=True)]
        return wl.Conv(WIDTH, size, padding=padding, **weights())

    def affine():
        return conv(["same", "same", "circular"]) if rng.random() < 0.8 else wl.Dense(WIDTH, **weights())

    def pool():
        size = tuple(int(rng.integers(1, 1 + min(n, 4))) for n in spatial)
        stride = size if rng.random() < 0.6 else tuple(int(rng.integers(1, 4)) for _ in spatial)
        spatial[:] = [(n - k) // s + 1 for n, k, s in zip(spatial, size, stride, strict=True)]
        return wl.AvgPool(size, stride=stride)

    def residual(nested):
        inner = [residual(False)] if nested and rng.random() < 0.3 else []
        return wl.Residual(*[activation()] * int(rng.integers(2)), affine(), *inner, activation(), affine())

    layers = [pool()] if rng.random() < 0.1 else []
    for _ in range(rng.integers(1, 4)):
        layers.append(conv(["same", "same", "valid", "circular"]))
        layers += [residual(True)] if rng.random() < 0.3 else []
        layers += [pool()] if rng.random() < 0.15 else []
        layers += [wl.LayerNorm()] if rng.random() < 0.2 else []
        layers += [activation()] if rng.random() < 0.9 else []
        layers += [pool()] if rng.random() < 0.4 else []
    layers += [wl.GlobalAvgPool() if rng.random() < 0.6 else wl.Flatten(), wl.Dense(WIDTH, **weights())]
    if rng.random() < 0.5:
        layers += [wl.Residual(wl.LayerNorm(), activation(), wl.Dense(WIDTH, **weights())), activation(), wl.Dense(1)]
    return wl.Serial(*layers), shape


def awkward_inputs(shape, seed):
    """Noise, with a duplicate, near duplicates, a multiple, an opposite, and blank and flat images and regions."""
    rng = np.random.default_rng(seed)
    a, b, c = rng.standard_normal((3, *shape))
    half_blank, half_flat, half_shared = a.copy(), b.copy(), c.copy()
    half = shape[0] // 2
    half_blank[half:], half_flat[half:], half_shared[half:] = 0, 0.7, a[half:]
    flat = [np.zeros(shape), np.full(shape, 0.7), np.full(shape, 0.3) + 1e-4 * b]
    return np.stack([a, b, c, a, a + 1e-3 * b, a + 1e-2 * c, 3 * a, -a, half_blank, half_flat, half_shared, *flat])


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / np.abs(expected).max()


def deep_network(seed, *, convolutional=False):
    """Up to 200 layers, ordered, critical or chaotic, in a few runs of equal ones. Also the shape of its input."""
    rng = np.random.default_rng(seed)
    depth = int(rng.choice([1, 2, 3, rng.integers(4, 20), rng.integers(20, 100), rng.integers(100, 200), 200]))
    cuts = np.sort(rng.integers(0, depth + 1, rng.integers(3)))
    shape = (*[3] * convolutional, int(rng.choice([1, 2, 3, 10, 100])))

    def affine():
        weights = {
            "w_std": float(rng.choice([1, np.sqrt(2), rng.uniform(0.7, 2), rng.uniform(2, 4)])),
            "b_std": float(rng.choice([0, 0, 0.1, 1])),
        }
        return wl.Conv(WIDTH, **weights) if convolutional else wl.Dense(WIDTH, **weights)

    layers = [affine()]
    for count in np.diff([0, *cuts, depth]):
        # Tanh has long formulas, so it comes only in short runs.
        activation = wl.Relu() if rng.random() < 0.2 else ACTIVATIONS[rng.integers(len(ACTIVATIONS) - (count > 3))]
        layer = [*[wl.LayerNorm()] * (rng.random() < 0.2), activation, affine()]
        layers += ([wl.Residual(*layer)] if rng.random() < 0.2 else layer) * count
    return wl.Serial(*layers, *[wl.GlobalAvgPool() if rng.random() < 0.5 else wl.Flatten()] * convolutional), shape


def hard_inputs(shape, seed):
    """At a scale from 1e-8 to 1e8: a sample, its opposite, a multiple, a near copy, an unrelated one, and zero."""
    rng = np.random.default_rng([seed, 1])
    a, b = rng.standard_normal((2, *shape)) * 10 ** rng.uniform(-8, 8)
    near = rng.choice([1, 1, -1]) * a + b * 10 ** rng.uniform(-12, -1)
    return np.stack([a, -a, rng.choice([2, 3, 0.7]) * a, near, b, 0 * a])
