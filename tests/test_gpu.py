"""What the GPU engine does beyond the contract in test_engines.py. With no card, it runs in the simulator."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from architectures import ACTIVATIONS, relative_error

import widelimit as wl
from widelimit._util import gpu as cards
from widelimit.engines import routing
from widelimit.engines.gpu import card, checking, source
from widelimit.engines.tiling import kernel_matrix
from widelimit.features import devices
from widelimit.matrices import on_card
from widelimit.networks.lowering import lower

ROOT = Path(__file__).parent.parent
RNG = np.random.default_rng(0)
NET = wl.Serial(wl.Conv(4, 2), wl.Relu(), wl.AvgPool((1, 2)), wl.Conv(4, 2), wl.Relu(), wl.GlobalAvgPool())
X = RNG.standard_normal((19, 1, 4, 1))


@pytest.fixture(autouse=True)
def _fresh_checks():
    yield
    routing.compiled_evaluator.cache_clear()


def reference(net, *inputs, kind="ntk"):
    return wl.Kernel(net, kind=kind, engine="reference")(*inputs)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_fully_connected_networks_in_float64(gpu, activation):
    net, x = wl.Serial(wl.Flatten(), wl.mlp(2, activation=activation)), np.concatenate([X[:4], 0 * X[:1], -X[:1]])
    for kind in ("nngp", "ntk"):
        assert relative_error(wl.Kernel(net, kind=kind, engine="gpu")(x), reference(net, x, kind=kind)) < 1e-9


@pytest.mark.parametrize("strip", [1, 3, 12])
def test_strips_of_any_width_across_segments(gpu, strip):
    conv = wl.Conv(4, (1, 3), b_std=0.1)
    net = wl.Serial(conv, wl.Residual(*[wl.Relu(), conv] * 4), wl.AvgPool((1, 3)), wl.Erf(), wl.GlobalAvgPool())
    x = RNG.standard_normal((2, 1, 14, 1))
    evaluator = routing.compiled_evaluator(lower(net, x.shape[1:]), True, 256, card.Launch(strip=strip))
    assert relative_error(kernel_matrix(evaluator, x, None, None, None), reference(net, x)) < 1e-5


def test_a_job_larger_than_the_card_is_tiled(gpu, monkeypatch):
    monkeypatch.setattr(card, "free_bytes", lambda: 6000)
    seen, expected = [], reference(NET, X)
    assert relative_error(wl.Kernel(NET, engine="gpu")(X, progress=lambda *pair: seen.append(pair)), expected) < 1e-5
    assert len(seen) > 5
    assert seen[-1] == (190, 190)
    monkeypatch.setattr(card, "free_bytes", lambda: 100)
    with pytest.raises(wl.ResourceError, match="On the GPU"):
        wl.Kernel(NET, engine="gpu")(X)


@pytest.fixture
def faulty_card(gpu, monkeypatch):
    monkeypatch.setattr(source.Value, "sqrt", lambda self: self)


def test_a_card_that_disagrees_with_the_cpu_is_an_error(faulty_card):
    for net in (NET, wl.Serial(wl.Flatten(), wl.mlp(1))):
        with pytest.raises(wl.AccuracyError, match="The GPU computes"):
            wl.Kernel(net, engine="gpu")(X[:3])


@pytest.mark.parametrize("faulty", [False, True])
def test_auto_uses_a_card_only_for_large_jobs_and_after_the_check(gpu, request, monkeypatch, caplog, faulty):
    if faulty:
        request.getfixturevalue("faulty_card")
    launches, launch = [], card.launch
    monkeypatch.setattr(card, "launch", lambda *arguments: launches.append(launch(*arguments)))
    monkeypatch.setattr(card, "auto_may_use_card", lambda: True)
    monkeypatch.setattr(card, "has_card", lambda: True)
    wl.Kernel(NET)(X[:3])
    assert not launches
    monkeypatch.setattr(checking, "_ELEMENTS_WORTH_COMPILING", 1)
    assert relative_error(wl.Kernel(NET)(X[:3]), reference(NET, X[:3])) < 1e-5
    assert launches
    assert ("The GPU failed" in caplog.text) == faulty


@pytest.mark.skipif(cards.has_card(), reason="this machine has a GPU")
def test_without_a_card():
    assert "SIMD" in wl.Kernel(NET).path(X.shape[1:])
    with pytest.raises(wl.WidelimitError, match="needs an NVIDIA GPU"):
        wl.Kernel(NET, engine="gpu")(X)


@pytest.fixture
def torch_card(monkeypatch):
    """With no card, PyTorch's CPU stands in under another name."""
    if not cards.torch_card():
        monkeypatch.setattr(cards, "torch_card", lambda: "cpu:0")
    monkeypatch.setattr(devices, "_verdicts", {})


@pytest.mark.parametrize("room", [10**9, 100_000])
def test_a_solvers_products_use_the_tiles_that_fit_on_the_card(torch_card, monkeypatch, room):
    monkeypatch.setattr(on_card, "SMALLEST_BYTES", 0)
    monkeypatch.setattr(on_card, "_free_bytes", lambda device: room)
    x, y = RNG.standard_normal((200, 3)), RNG.standard_normal(200)
    gram = wl.gram(wl.Rbf(1), x, memory="1MB")
    solution = wl.solve(gram, y, ridge=1, solver=wl.ConjugateGradient(rank=0, tol=1e-10))
    np.testing.assert_allclose(solution.coef, np.linalg.solve(wl.Rbf(1)(x) + np.eye(200), y), atol=1e-8)
    assert 0 < sum(region.bytes for region in gram._card.tiles) <= room


def test_features_go_to_a_card_only_if_a_sample_agrees(torch_card, caplog):
    used = []

    def compute(x, device, error=0.0):
        used.append(device)
        return x + error * (device != "cpu")

    devices.on_best_device("good", compute, X)
    assert used[-1] == cards.torch_card()
    assert np.array_equal(devices.on_best_device("bad", lambda x, device: compute(x, device, 0.01), X), X)
    assert "stay on the CPU" in caplog.text


def test_small_networks_are_the_same_on_a_card(torch_card, monkeypatch):
    kernel, x = wl.SmallNetworks(wl.pyramid(7), 100), RNG.standard_normal((5, 8, 8, 3))
    on_a_card = kernel.transform(x)
    assert list(devices._verdicts.values()) == [True]
    monkeypatch.setattr(cards, "torch_card", lambda: None)
    assert 0 < np.abs(on_a_card - kernel.transform(x)).max() < 1e-5


def test_tf32_is_off_on_a_card_and_the_callers_setting_comes_back(request):
    owners = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    for owner in owners:
        request.addfinalizer(partial(setattr, owner, "fp32_precision", owner.fp32_precision))
        owner.fp32_precision = "tf32"
    with devices.without_tf32(True):
        assert [owner.fp32_precision for owner in owners] == ["ieee"] * 2
    assert [owner.fp32_precision for owner in owners] == ["tf32"] * 2


def run_benchmark(name, *arguments, prologue="", **environment):
    program = f"{prologue}import runpy; runpy.run_module('{name}', run_name='__main__')"
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(str(ROOT / at) for at in ("src", "benchmarks")),
        **environment,
    }
    command = [sys.executable, "-c", program, *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_myrtle10_builds_for_an_h100_in_registers_alone():
    figures = run_benchmark("gpu_build", "--others", NUMBA_ENABLE_CUDASIM="0")
    for kind in ("nngp", "ntk"):
        assert len(figures[kind]["kernels"]) == 3
        for kernel in figures[kind]["kernels"]:
            assert 32 < kernel["registers"] <= 255
            assert kernel["spill_instructions"] == kernel["shared_memory_instructions"] == 0


def test_the_benchmark_runs_with_only_the_scientific_stack(gpu, tmp_path):
    absent = [
        "clevercsv",
        "pandas",
        "PIL",
        "platformdirs",
        "psutil",
        "pyarrow",
        "rich",
        "safetensors",
        "typer",
        "xxhash",
    ]
    prologue = f"import sys; sys.modules.update(dict.fromkeys({absent})); "
    if card.simulated():  # as in the fixture
        prologue += "from numba.cuda.simulator.kernel import BlockThread; BlockThread.is_alive = BlockThread.join; "
    flags = "--side", 4, "--images", 2, "--sweep", 2, "--output", tmp_path / "out.json"
    results = run_benchmark("gpu_speed", *flags, prologue=prologue)
    assert (len(results["rows"]), len(results["sweep"]), results["skipped"] + results["failed"]) == (6, 2, [])
    assert max(row[name]["error"] for row in results["rows"] for name in ("widelimit", "pytorch")) < 1e-4
    assert 0 < results["nngp_gradient"]["error"] < 1e-4
