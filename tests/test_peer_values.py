"""Both engines against values recorded from Neural Tangents, by benchmarks/record_peer_values.py."""

import json
from pathlib import Path

import numpy as np
import pytest
from architectures import relative_error

import widelimit as wl

RECORD = json.loads((Path(__file__).parent / "fixtures/neural_tangents.json").read_text())
CASES = {case["name"]: case for case in RECORD["cases"]}


def peer_error(case, kind, engine="reference", net=None):
    x = np.array(RECORD["inputs"][case["inputs"]])
    kernel = wl.Kernel(net or wl.from_json(json.dumps(case["network"])), kind=kind, engine=engine)
    return relative_error(kernel(x[:2], x[2:]), np.array(case[kind]))


@pytest.mark.parametrize("kind", ["nngp", "ntk"])
@pytest.mark.parametrize("name", CASES)
def test_reference_engine(name, kind):
    assert peer_error(CASES[name], kind) < (1e-5 if "Tanh" in name else 1e-8)


@pytest.mark.parametrize("name", CASES)
def test_cpu_engine(name):
    assert peer_error(CASES[name], "ntk", "cpu") < 1e-5


@pytest.mark.parametrize("engine", ["reference", "cpu"])
@pytest.mark.parametrize("kind", ["nngp", "ntk"])
def test_elementwise(kind, engine):
    tanh = wl.Elementwise(np.tanh, lambda z: 1 - np.tanh(z) ** 2)
    assert peer_error(CASES["Tanh dense"], kind, engine, wl.mlp(2, activation=tanh, w_std=1.1)) < 1e-5
    relu, conv = wl.Elementwise(lambda z: np.maximum(z, 0), lambda z: z > 0), wl.Conv(4, w_std=1.2, b_std=0.1)
    net = wl.Serial(conv, relu, wl.AvgPool(2), conv, relu, wl.GlobalAvgPool(), wl.Dense(1))
    assert peer_error(CASES["Relu pooled"], kind, engine, net) < 1e-6
