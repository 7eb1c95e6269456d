"""The backward pass on the card, or else in the simulator, against autograd through the reference engine."""

import numpy as np
import pytest
from test_gpu import _fresh_checks  # noqa: F401
from test_gradients import assert_agrees, compiled, noise  # noqa: F401

import widelimit as wl
from widelimit._util import gpu as cards
from widelimit.engines.gpu import card, checking, pairs, slope_code, source

CONV, RELU, POOL = wl.Conv(4, 2, b_std=0.2), wl.Relu(), wl.GlobalAvgPool()
NET, SETS = wl.Serial(CONV, RELU, wl.Flatten()), (noise(2, 1, 2, 1), noise(3, 1, 2, 1))
TOKENS = np.array([[0, 1, 2, 1], [2, 1, 0, 0]])
CASES = {
    "an open branch and a padded pool": (
        [wl.Residual(CONV, RELU, wl.Conv(2, 2)), wl.AvgPool(2, stride=1, padding=(0, 1)), POOL],
        (noise(1, 2, 2, 2), 1 + noise(1, 2, 2, 2)),
        {},
    ),
    "tokens, a ring and a weighted map": (
        [wl.Embedding(3, 4), wl.Positions(0.5), wl.Conv(4, 2, padding="circular"), wl.GaussianPool(2), wl.Erf(), POOL],
        (TOKENS,),
        {"varying": (2,), "kind": "nngp"},
    ),
    "nearly parallel images, in float64": (
        [wl.Conv(4, (1, 2), padding="valid"), RELU, wl.Flatten()],
        (noise(1, 1, 3, 2), noise(1, 1, 3, 2) + 1e-3 * noise(2, 1, 3, 2)),
        {"tolerance": 1e-6},
    ),
}


@pytest.fixture
def launches(gpu, compiled, monkeypatch):  # noqa: F811
    """The names of the kernels that have run."""
    names, launch = [], card.launch
    monkeypatch.setattr(card, "launch", lambda kernel, *rest: names.append(name_of(kernel)) or launch(kernel, *rest))
    return names


def name_of(kernel):
    return (kernel.fn if card.simulated() else kernel).__name__


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_layer(launches, case):
    layers, sets, options = CASES[case]
    assert_agrees(wl.Serial(*layers, wl.Dense(1)), sets, engine="gpu", **options)
    assert set(launches) >= {"segment", "layer"}


def test_a_gradient_larger_than_the_card_is_batched(launches, monkeypatch):
    monkeypatch.setattr(card, "free_bytes", lambda: 600)
    assert_agrees(NET, (noise(9, 1, 2, 1), SETS[0]), varying=(0, 1), engine="gpu", kind="nngp")
    assert launches.count("layer") > 4 * 3  # more than the check and the two parts of the images


@pytest.mark.parametrize("fault", ["values", "slopes"])
def test_a_card_that_disagrees_with_the_cpu_is_an_error(gpu, monkeypatch, fault):
    monkeypatch.setattr("widelimit.engines.differentiable.kernel._VALUES_WORTH_COMPILING", 0)
    monkeypatch.setattr("widelimit.engines.differentiable.kernel._VALUES_WORTH_FLOAT32", 0)
    if fault == "values":
        monkeypatch.setattr(source.Value, "sqrt", lambda self: self)
    else:
        monkeypatch.setattr(slope_code.LayerCode, "_to_pixels", lambda self, slope: None)
    with pytest.raises(wl.AccuracyError, match="The GPU computes"):
        assert_agrees(NET, SETS, varying=(0, 1), engine="gpu", kind="nngp")


@pytest.mark.parametrize("fails", [False, True])
def test_auto_uses_a_card_only_for_large_jobs_and_survives_its_failure(launches, monkeypatch, caplog, fails):
    calls, run_back = [], pairs.GpuPairs.run_back

    def failing_after_its_check(*arguments):
        calls.append(run_back(*arguments))
        if fails and len(calls) > 1:
            raise MemoryError

    monkeypatch.setattr(pairs.GpuPairs, "run_back", failing_after_its_check)
    monkeypatch.setattr(card, "auto_may_use_card", lambda: True)
    monkeypatch.setattr(card, "has_card", lambda: True)
    assert_agrees(NET, SETS, varying=(0, 1), engine="auto", kind="nngp")
    assert not launches
    monkeypatch.setattr(checking, "_ELEMENTS_WORTH_COMPILING", 1)
    assert_agrees(NET, SETS, varying=(0, 1), engine="auto", kind="nngp")
    assert len(calls) == 2
    assert ("The GPU failed" in caplog.text) == fails


@pytest.mark.skipif(cards.has_card(), reason="this machine has a GPU")
def test_without_a_card():
    with pytest.raises(wl.WidelimitError, match="needs an NVIDIA GPU"):
        wl.Kernel(NET, engine="gpu").torch(*SETS)
