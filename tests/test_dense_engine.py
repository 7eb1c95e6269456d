"""The dense engine against the reference, and what only it computes against derivations."""

from types import SimpleNamespace

import numpy as np
import pytest
from any_architecture import any_network, any_samples
from peaks import with_peak

import widelimit as wl
from widelimit._util import gpu
from widelimit.engines import by_size
from widelimit.engines.accuracy import guard
from widelimit.engines.dense import evaluator, layout, products, stages

INPUTS = ("arrays", "arrays", "tokens", "graphs")
SETTINGS = ({"kind": "ntk"}, {"kind": "nngp"}, {"parametrization": "standard"})
RNG = np.random.default_rng(0)


def case(seed, count=5):
    inputs, unequal = INPUTS[seed % 4], seed % 5 < 2
    net, shape = any_network(seed, inputs, unequal=unequal)
    return net, any_samples(count, shape, inputs, seed=seed, unequal=unequal), SETTINGS[seed % 3]


def assert_close(found, expected, tolerance=1e-10):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max(), strict=True)


def with_attention(net):
    """So that it takes the dense engine, whatever else it holds."""
    return wl.Serial(net.layers[0], wl.Attention(4), *net.layers[1:])


@pytest.mark.parametrize("seed", range(20))
def test_random_architectures(seed, monkeypatch):
    monkeypatch.setattr(evaluator, "_VALUES_PER_TASK", 1 << 8 * (seed % 3))
    monkeypatch.setattr(by_size, "_VALUES_WORTH_THREADS", 1 << 6 * (seed % 4))
    net, x, settings = case(seed)
    kernel, expected = wl.Kernel(net, **settings), wl.Kernel(net, engine="reference", **settings)(x)
    tolerance = 1e-10 if isinstance(x, list) or kernel.path(x.shape[1:]).startswith("general") else kernel.precision
    assert_close(kernel(x), expected, tolerance)
    assert_close(kernel(x[:2], x[1:]), expected[:2, 1:], tolerance)
    assert_close(kernel.diag(x), np.diag(expected), tolerance)


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 7, 10])
def test_more_digits_give_the_same(seed, monkeypatch):
    net, x, settings = case(seed, 2)
    expected, gaps = wl.Kernel(net, engine="reference", **settings)(x), guard.Guard.safe_gaps

    def doubting(self, found, rounding=1e-16):
        return gaps(self, found, rounding) * 0 + (2 if rounding > 1e-20 else -1)

    mended, entries = [], guard.Guard._entries
    monkeypatch.setattr(guard.Guard, "safe_gaps", doubting)
    monkeypatch.setattr(guard.Guard, "_entries", lambda *arguments: mended.append(1) or entries(*arguments))
    assert_close(wl.Kernel(net, engine="reference", **settings)(x), expected, 1e-7)
    assert mended


@pytest.mark.parametrize("kind", ["nngp", "ntk"])
@pytest.mark.parametrize("length", [33, 200])
def test_float32_keeps_the_precision_on_flat_and_nearly_equal_sequences(kind, length, monkeypatch):
    x = np.random.default_rng(1).integers(4, size=(5, length))
    x[1, 1:], x[1, 0], x[2:4], x[3, -1] = x[0, 1:], 3 - x[0, 0], 0, 1
    pairs, on_cpu = dict.fromkeys((32, 64), 0), evaluator.DenseEvaluator._on_cpu

    def counted(self, first, second, chosen, advance, out, bits):
        pairs[bits] += chosen.sum()
        on_cpu(self, first, second, chosen, advance, out, bits)

    monkeypatch.setattr(evaluator.DenseEvaluator, "_on_cpu", counted)
    kernel = wl.Kernel(net := wl.transformer(2, vocabulary=4), kind=kind)
    expected = wl.Kernel(net, kind=kind, engine="reference")(x)
    assert np.all(np.abs(kernel(x) - expected) <= kernel.precision * np.maximum.outer(*[np.diag(expected)] * 2))
    assert pairs[32] == 10 > pairs[64] >= (kind == "ntk")


@pytest.mark.parametrize("bits", [128, 256, 512])
def test_every_vector_width(bits, monkeypatch):
    cached = (
        layout.vector_format,
        stages._compiler,
        products._matrix_product,
        products.column_products,
        products.column_sums,
    )
    monkeypatch.setattr(layout, "host", lambda: SimpleNamespace(vector_bits=bits))
    volumes = wl.Serial(wl.Conv(2, stride=2), wl.Relu(), wl.Flatten()), RNG.standard_normal((3, 3, 5, 7, 2))
    sequences = wl.transformer(1), [RNG.standard_normal((length, 2)) for length in (1, 17, 33, 49)]
    try:
        for function in cached:
            function.cache_clear()
        for net, x in (volumes, sequences):
            assert_close(wl.Kernel(net)(x), wl.Kernel(net, engine="reference")(x), 1e-6)
    finally:
        for function in cached:
            function.cache_clear()


def test_steep_attention_keeps_its_precision():
    """The second sample is the first with its positions swapped, which the network cannot see."""
    net = wl.Serial(wl.Dense(4), wl.Attention(4, qk_std=1e-15), wl.Sin(), wl.GlobalAvgPool(), wl.Dense(1))
    x = 1e7 * RNG.standard_normal((1, 3, 5))
    kernel = wl.Kernel(net, kind="nngp")
    assert_close(kernel(x, x[:, ::-1]), kernel(x), kernel.precision)


@pytest.mark.parametrize("seed", [0, 2, 3, 5])
def test_a_gpu_runs_it_in_pytorch(seed, monkeypatch):
    net, x, settings = case(seed)
    batches, in_pytorch = [], evaluator.DenseEvaluator._in_pytorch
    monkeypatch.setattr(gpu, "torch_card", (lambda: "cuda") if gpu.torch_card() else lambda: "cpu:0")
    monkeypatch.setattr(evaluator.DenseEvaluator, "_in_pytorch", lambda *both: batches.append(1) or in_pytorch(*both))
    found, expected = (wl.Kernel(with_attention(net), engine=name, **settings)(x) for name in ("gpu", "reference"))
    assert_close(found, expected)
    assert len(batches) > 1


def crash(values):
    raise RuntimeError("The card is lost.")


@pytest.mark.parametrize("fault", [lambda values: values * 1.001, crash])
def test_a_faulty_gpu_is_left_out(fault, monkeypatch, caplog):
    in_pytorch, x = evaluator.DenseEvaluator._in_pytorch, RNG.standard_normal((4, 5, 2))
    monkeypatch.setattr(gpu, "torch_card", lambda: "cpu:0")
    monkeypatch.setattr(evaluator.DenseEvaluator, "_in_pytorch", lambda *both: fault(in_pytorch(*both)))
    assert_close(wl.Kernel(wl.transformer(1), engine="gpu")(x), wl.Kernel(wl.transformer(1), engine="reference")(x))
    assert "CPU" in caplog.text


@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_spatial_is_what_the_pools_average(engine):
    body = wl.Serial(wl.Conv(4, b_std=0.2), wl.Relu(), wl.Dropout(0.3), wl.AvgPool((1, 2)), wl.Conv(4))
    x1, x2 = RNG.standard_normal((3, 2, 6, 2)), RNG.standard_normal((2, 3, 4, 2))

    def kernel(*last):
        return wl.Kernel(wl.Serial(body, *last), engine=engine)

    blocks, tolerance = kernel().spatial(x1, x2), kernel().precision
    assert blocks.shape == (3, 2, 6, 6)
    assert_close(blocks.mean(axis=(2, 3)), kernel(wl.GlobalAvgPool())(x1, x2), tolerance)
    assert_close(blocks[:, :, 4, 3], kernel(wl.Select(1, 1))(x1, x2), tolerance)  # rows come first
    own = kernel().spatial(x1)
    assert_close(np.trace(own, axis1=2, axis2=3) / 6, kernel(wl.Flatten())(x1), tolerance)
    assert_close(own, own.transpose(1, 0, 3, 2))


def test_spatial_of_a_graph_is_its_adjacency_on_both_sides():
    nodes, edges = RNG.standard_normal((3, 2)), [(0, 1), (1, 2)]
    mixed = np.array([[1 / 2, 1 / 2, 0], [1 / 3, 1 / 3, 1 / 3], [0, 1 / 2, 1 / 2]]) @ nodes
    kernel = wl.Kernel(wl.Serial(wl.Aggregate(normalize="mean"), wl.Dense(1, w_std=2)), kind="nngp")
    assert_close(kernel.spatial([wl.Graph(nodes, edges)])[0, 0], 4 * mixed @ mixed.T / 2)


def test_unequal_lengths_keep_their_own_borders_and_sums():
    short, long = RNG.standard_normal((3, 1)), RNG.standard_normal((4, 1))
    net = wl.Serial(wl.Conv(1, 3, stride=2), wl.GlobalSumPool())
    # The sum of each filter tap's inputs: three positions are padded at both ends, and four at the far end alone.
    taps1 = np.array([short[1], short[0] + short[2], short[1]]).ravel()
    taps2 = np.array([long[0] + long[2], long[1] + long[3], long[2]]).ravel()
    expected = np.stack([taps1, taps2]) @ np.stack([taps1, taps2]).T / 3
    for engine in ("auto", "reference"):
        assert_close(wl.Kernel(net, kind="nngp", engine=engine)([short, long]), expected)


@pytest.mark.parametrize("seed", [4, 8, 9, 12])
def test_gradients_through_any_layer(seed):
    import torch

    net, shape = any_network(seed)
    kernel, (x, change) = wl.Kernel(net, kind="nngp", engine="reference"), RNG.standard_normal((2, 3, *shape))
    matrix = kernel.torch(tensor := torch.tensor(x, requires_grad=True))
    matrix.sum().backward()
    assert_close(matrix.detach().numpy(), kernel(x))
    slope = (kernel(x + 1e-6 * change) - kernel(x - 1e-6 * change)).sum() / 2e-6
    assert np.isclose((tensor.grad.numpy() * change).sum(), slope, rtol=1e-4)


def test_it_stays_inside_memory_and_reports_all_pairs():
    kernel, reports = wl.Kernel(wl.transformer(1, vocabulary=9)), []
    x = [RNG.integers(9, size=length) for length in [300, *RNG.integers(4, 9, 150)]]
    kernel(x[1:3])
    _, peak = with_peak(lambda: kernel(x, memory="50MB", progress=lambda *report: reports.append(report)))
    assert peak < 50e6
    assert reports[-1] == (151 * 152 // 2,) * 2 == max(reports)
    with pytest.raises(wl.ResourceError, match="memory"):
        kernel([np.zeros(100_000, int), np.ones(3, int)])
