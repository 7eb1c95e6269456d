"""Record Neural Tangents' float64 kernels for every layer and activation, as a fixture for the tests."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from peer import ask_peer, peer_job

import widelimit as wl

FIXTURE = Path(__file__).resolve().parent.parent / "tests/fixtures/neural_tangents.json"
DENSE, CONV = wl.Dense(4, w_std=1.3, b_std=0.2), wl.Conv(4, w_std=1.2, b_std=0.1)
POOLED, FLAT = (wl.GlobalAvgPool(), wl.Dense(1)), (wl.Flatten(), wl.Dense(1, b_std=0.3))
VECTOR, SEQUENCE, IMAGE = (5,), (9, 2), (6, 7, 2)


def cases() -> Iterator[tuple[str, wl.Serial, tuple[int, ...]]]:
    activations = [wl.Identity(), wl.Relu(), wl.LeakyRelu(0.2), wl.Abs(), wl.Erf(), wl.Gelu(), wl.Sin(), wl.Cos()]
    for activation in [*activations, wl.Tanh(), wl.Rff(0.7), wl.NormalizedRff(1.3)]:
        name = type(activation).__name__
        yield f"{name} dense", wl.mlp(2, activation=activation, w_std=1.1), VECTOR
        yield f"{name} pooled", wl.Serial(CONV, activation, wl.AvgPool(2), CONV, activation, *POOLED), IMAGE
    for padding in ("same", "valid", "circular"):
        for size, stride in ((3, 1), ((2, 4), 1), (3, 2), ((4, 2), (3, 2))):
            conv = wl.Conv(4, size, stride=stride, padding=padding, b_std=0.1)
            for ending, end in (("pooled", POOLED), ("flat", FLAT)):
                yield f"{padding} {size} by {stride} {ending}", wl.Serial(conv, wl.Relu(), CONV, wl.Erf(), *end), IMAGE
        conv = wl.Conv(4, 4, padding=padding)
        yield f"{padding} 1-D", wl.Serial(conv, wl.Relu(), wl.AvgPool(2), CONV, wl.Relu(), *POOLED), SEQUENCE
    for pool in (wl.AvgPool(3), wl.AvgPool(3, stride=2), wl.AvgPool((2, 3), stride=1), wl.AvgPool(2, stride=3)):
        yield repr(pool), wl.Serial(CONV, pool, wl.Relu(), CONV, wl.Relu(), *FLAT), IMAGE
    yield "pool first", wl.Serial(wl.AvgPool(2), CONV, wl.Relu(), *POOLED), IMAGE
    yield "flatten first", wl.Serial(wl.Flatten(), wl.mlp(2)), IMAGE
    yield "dense on channels", wl.Serial(DENSE, wl.Relu(), CONV, wl.Gelu(), DENSE, *POOLED), IMAGE
    yield "LayerNorm dense", wl.Serial(DENSE, wl.LayerNorm(), wl.Erf(), DENSE, wl.LayerNorm()), VECTOR
    yield "LayerNorm pooled", wl.Serial(CONV, wl.LayerNorm(), wl.Erf(), CONV, wl.LayerNorm(), *POOLED), IMAGE
    yield "Residual dense", wl.Serial(DENSE, wl.Residual(wl.Relu(), DENSE), wl.Relu(), wl.Dense(1)), VECTOR
    nested = wl.Residual(wl.Erf(), CONV, wl.Residual(wl.Relu(), CONV), wl.Relu(), CONV)
    yield "Residual nested", wl.Serial(CONV, nested, wl.AvgPool(2), wl.Relu(), *POOLED), IMAGE
    for depth in (5, 7, 10):
        yield f"myrtle{depth}", wl.myrtle(depth), (8, 8, 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help="the Python of an environment with Neural Tangents")
    rng = np.random.default_rng(0)
    inputs = {shape: rng.standard_normal((5, *shape)).round(2) for shape in dict.fromkeys(c[2] for c in cases())}
    kinds = ("nngp", "ntk")
    jobs = [peer_job(wl.Kernel(net, kind=k), *np.split(inputs[shape], [2])) for _, net, shape in cases() for k in kinds]
    answers = iter(ask_peer(parser.parse_args().peer, jobs))
    records = [
        {"name": name, "network": json.loads(wl.to_json(net)), "inputs": list(inputs).index(shape)}
        | {kind: next(answers)["values"] for kind in kinds}
        for name, net, shape in cases()
    ]
    lines = ",\n".join(map(json.dumps, records))
    arrays = json.dumps([x.tolist() for x in inputs.values()])
    FIXTURE.write_text(f'{{"peer": "neural-tangents 0.6.5",\n"inputs": {arrays},\n"cases": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    main()
