"""The engines against values recorded from Neural Tangents, by benchmarks/record_peer_values.py."""

import json
import os

import numpy as np
import pytest
from architectures import relative_error
from peer_cases import chains
from record_peer_values import FIXTURE, arguments

import widelimit as wl

RECORD = json.loads(FIXTURE.read_text())
CASES = {case["name"]: case for case in RECORD["cases"]}
STAND_INS = ("Tanh", "Sigmoid", "Silu", "Softplus")  # sums of Erfs here, and quadrature in the peer
# Each network on images takes most of a second to compile. `make test-peer` compiles them all.
QUICK = {name for name, case in CASES.items() if "images" not in case["inputs"] or name.startswith("random")}
QUICK |= {case.name for case in chains()} | {"shortcut", "ConvTranspose same 3 by 2", "ConvLocal same", "Resize(5)"}
COMPILED = [(name, "ntk") for name in sorted(QUICK)]
if os.environ.get("ALL_PEER_VALUES"):
    COMPILED = [(name, kind) for name in CASES for kind in ("nngp", "ntk")]


def peer_error(case, kind, engine="reference", net=None):
    net = net or wl.from_json(json.dumps(case["network"]))
    kernel = wl.Kernel(net, kind=kind, engine=engine, parametrization=case.get("parametrization", "ntk"))
    values = (kernel.spatial if case.get("spatial") else kernel)(*arguments(case, RECORD["inputs"][case["inputs"]]))
    return relative_error(values, np.array(case[kind]))


@pytest.mark.parametrize("kind", ["nngp", "ntk"])
@pytest.mark.parametrize("name", CASES)
def test_reference_engine(name, kind):
    assert peer_error(CASES[name], kind) < (1e-5 if name.startswith(STAND_INS) else 1e-8)


@pytest.mark.parametrize(("name", "kind"), COMPILED)
def test_cpu_engine(name, kind):
    assert peer_error(CASES[name], kind, "cpu") < 1e-5


@pytest.mark.parametrize("engine", ["reference", "cpu"])
@pytest.mark.parametrize("kind", ["nngp", "ntk"])
def test_elementwise(kind, engine):
    tanh = wl.Elementwise(np.tanh, lambda z: 1 - np.tanh(z) ** 2)
    assert peer_error(CASES["Tanh dense"], kind, engine, wl.mlp(2, activation=tanh, w_std=1.1)) < 1e-5
    relu, conv = wl.Elementwise(lambda z: np.maximum(z, 0), lambda z: z > 0), wl.Conv(4, w_std=1.2, b_std=0.1)
    net = wl.Serial(conv, relu, wl.AvgPool(2), conv, relu, wl.GlobalAvgPool(), wl.Dense(1))
    assert peer_error(CASES["Relu pooled"], kind, engine, net) < 1e-6
