"""Seeded random networks of all layers, and samples for them."""

import numpy as np

import widelimit as wl

SMOOTH_OR_KINKED = [wl.Relu(), wl.Relu(), wl.Erf(), wl.Gelu(), wl.Sin(), wl.LeakyRelu(0.2)]
VOCABULARY = 5


def any_network(seed, inputs="arrays", *, width=4, unequal=False):
    """A network, and the shape of its input. `inputs` is also "tokens" or "graphs". With `unequal` any size will do."""
    rng = np.random.default_rng([seed, 17])
    axes = int(rng.choice([1, 2, 2, 3])) if inputs == "arrays" else 1
    spatial = tuple(int(n) for n in rng.integers(3, (9, 7, 5)[axes - 1], size=axes))
    shape = spatial if inputs == "tokens" else (*spatial, int(rng.choice([1, 3])))

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def per_axis(low, high):
        return tuple(int(n) for n in rng.integers(low, high + 1, size=axes))

    def stds():
        return {"w_std": round(float(rng.uniform(0.7, 1.6)), 2), "b_std": pick(0, 0.1, 0.6)}

    def conv(kind=wl.Conv, **settings):
        usual = {"padding": pick("same", "same", "circular"), "dilation": pick(1, 1, per_axis(1, 2))}
        return kind(width, per_axis(1, 3), **usual | settings, **stds())

    def weights():
        """They keep the positions."""
        attention = wl.Attention(width, heads=2, qk_std=pick(0.5, 2), causal=pick(False, True), **stds())
        return pick(wl.Dense(width, **stds()), conv(), conv(), conv(wl.ConvLocal), attention)

    def branch(*last):
        return wl.Serial(pick(*SMOOTH_OR_KINKED), *[wl.Dropout(0.2)] * pick(0, 0, 1), *last or [weights()])

    def moving():
        padding, stride = pick("same", "valid", "circular", per_axis(0, 2)), per_axis(1, 2)
        return pick(
            conv(stride=stride, padding=padding),
            conv(wl.ConvTranspose, stride=stride, padding=padding),
            pick(wl.AvgPool, wl.SumPool)(per_axis(1, 3), stride=stride, padding=padding),
            wl.GaussianPool(stride),
            wl.Resize(per_axis(2, 6), method=pick("linear", "nearest")),
            wl.Select(pick(slice(1, None), slice(None, None, -2))),
            wl.Residual(branch(conv(stride=stride)), branch(), shortcut=conv(stride=stride)),
        )

    def block():
        """Gaussian values in, and out."""
        if inputs == "graphs" and rng.random() < 0.5:
            return wl.Aggregate(normalize=pick(None, "mean", "symmetric"), self_loops=pick(True, False))
        return pick(
            branch(),
            wl.Residual(wl.LayerNorm(), branch()),
            wl.Sum(branch(), wl.Identity(), weights()),
            wl.Serial(wl.Product(pick(*SMOOTH_OR_KINKED), weights()), weights()),
            wl.Serial(wl.Concat(branch(), wl.Identity(), wl.Dense(2 * width)), weights()),
            wl.Positions(0.7),
            *[moving() for _ in range(3 * (inputs != "graphs"))],
        )

    def ending():
        pools = wl.GlobalAvgPool(), wl.GlobalSumPool(), wl.Select(*[pick(0, -1)] * axes)
        both = wl.Concat(wl.Serial(weights(), pick(*SMOOTH_OR_KINKED), pools[0]), pools[2])
        return pick(*pools, both, *[wl.Flatten()] * 2 * (not unequal))

    while True:
        first = wl.Embedding(VOCABULARY, width) if inputs == "tokens" else weights()
        body = [block() for _ in range(rng.integers(1, 5))]
        head = pick([], [wl.Product(wl.Erf(), wl.Dense(width)), wl.Dropout(0.1), wl.Dense(width), branch(wl.Dense(1))])
        net = wl.Serial(first, *body, pick(*SMOOTH_OR_KINKED), ending(), wl.Dense(width, **stds()), *head)
        try:
            if net.parameter_count(shape) and wl.Kernel(net)._plan(shape).positions <= 100:
                return net, shape
        except wl.ArchitectureError:  # a window that does not fit
            continue


def any_samples(count, shape, inputs="arrays", *, seed=0, unequal=False):
    """With `unequal`, each axis of a sample may be one longer."""
    rng, found = np.random.default_rng([seed, 18]), []
    for _ in range(count):
        axes = max(len(shape) - 1, 1)
        own = (*np.add(shape[:axes], rng.integers(1 + unequal, size=axes)), *shape[axes:])
        values = rng.integers(VOCABULARY, size=own) if inputs == "tokens" else rng.standard_normal(own)
        edges = np.argwhere(np.triu(rng.random((own[0], own[0])) < 0.4, 1))
        found.append(wl.Graph(values, edges) if inputs == "graphs" else values)
    return found if unequal or inputs == "graphs" else np.stack(found)
