"""Seeded random networks of the layers that have planes, with branches that move their positions alike."""

import numpy as np

import widelimit as wl

WIDTH, VOCABULARY = 4, 3


def branching_network(seed, longest=9):
    """A network that the compiled engines take, and the shape of its input. A shape of one axis is for tokens."""
    rng = np.random.default_rng([seed, 19])
    tokens = rng.random() < 0.15
    axes = 1 if tokens else int(rng.choice([1, 2, 2]))
    spatial = tuple(int(n) for n in rng.integers(1, longest + 1, size=axes))
    shape = spatial if tokens else (*spatial, int(rng.choice([1, 3])))

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def per_axis(low, high):
        return tuple(int(n) for n in rng.integers(low, high + 1, size=axes))

    def conv(kind=wl.Conv, **settings):
        usual = {"size": per_axis(1, 3), "padding": pick("same", "same", "same", "circular")}
        usual |= {"dilation": pick(1, 1, per_axis(1, 3)), "w_std": pick(0.8, 1, 1.4), "b_std": pick(0, 0, 0.3)}
        return kind(WIDTH, **usual | settings)

    def weights():
        return pick(conv(), conv(), conv(), conv(), wl.Dense(WIDTH), conv(wl.ConvLocal))

    def bent():
        activation = pick(wl.Relu(), wl.Relu(), wl.Erf(), wl.Gelu())
        return wl.Serial(*[wl.LayerNorm()] * pick(0, 0, 1), activation, *[wl.Dropout(0.2)] * pick(0, 0, 1))

    def move():
        """A function that gives layers which all change the positions in one way."""
        stride, padding = per_axis(1, 3), pick("same", "valid", "circular", per_axis(0, 3))
        size = per_axis(1, 3)
        pool = pick(
            pick(wl.AvgPool, wl.SumPool)(size, stride=stride, padding=padding),
            conv(pick(wl.Conv, wl.Conv, wl.ConvTranspose), size=size, stride=stride, padding=padding),
            wl.GaussianPool(stride),
            wl.Resize(per_axis(1, longest), method=pick("linear", "nearest")),
            wl.Select(pick(slice(1, None), slice(None, None, -2))),
        )
        return pick(lambda: pool, lambda: conv(stride=stride))

    def branch(moves, depth):
        """Gaussian values in, and out."""
        if depth and rng.random() < 0.6:
            start, stop = pick((0, len(moves)), sorted(rng.integers(len(moves) + 1, size=2)))
            parts = [branch(moves[start:stop], depth - 1) for _ in range(pick(2, 2, 3))]
            join = pick(wl.Sum, wl.Sum, wl.Concat, wl.Product)
            parts[0] = pick(parts[0], wl.Serial(*(one() for one in moves[start:stop])))
            inner = join(*parts), *[weights()] * (join is not wl.Sum or depth == 1)
            return wl.Serial(*(one() for one in moves[:start]), *inner, *(one() for one in moves[stop:]))
        layers = [pick(wl.Serial(bent(), weights()), wl.Identity(), wl.Positions(0.7)) for _ in moves]
        moved = (layer for before, one in zip(layers, moves, strict=True) for layer in (before, one()))
        return wl.Serial(*moved, *[bent()] * pick(0, 1), weights())

    while True:
        first = wl.Embedding(VOCABULARY, WIDTH) if tokens else wl.Serial(pick(wl.Identity(), move()()), weights())
        body = branch([move() for _ in range(pick(0, 1, 1, 2))], pick(0, 1, 1, 2))
        end = pick(wl.GlobalAvgPool(), wl.GlobalAvgPool(), wl.Flatten(), wl.Select(*[-1] * axes))
        ending = pick(*[wl.Serial(bent(), end)] * 3, wl.Concat(*(wl.Serial(conv(), bent(), end) for _ in range(2))))
        net = wl.Serial(first, body, ending, wl.Dense(1))
        try:
            if wl.Kernel(net)._plan(shape).positions <= 2 * longest**2:
                return net, shape
        except wl.ArchitectureError:  # a window that does not fit, or branches that are not independent
            continue
