"""The compiled forward pass, against each copy run alone in float64 with the weights that the manual describes."""

import itertools
import math
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from architectures import ACTIVATIONS, random_network, relative_error
from numpy.lib.stride_tricks import sliding_window_view
from peaks import with_peak
from scipy import stats

import widelimit as wl
from widelimit._llvm.machine import host
from widelimit.features.narrow import forward
from widelimit.features.narrow.convolutions import Winograd
from widelimit.networks.torch_maths import TORCH

QUANTILES = stats.norm.ppf((np.arange(65536) + 0.5) / 65536)
RNG = np.random.default_rng(0)
IMAGES = RNG.standard_normal((19, 12, 12, 3))


def drawn(seed, layer, copy, rows, columns):
    steps = math.ceil(rows * columns / 16)
    words = np.random.Philox(key=seed, counter=[copy * steps, 0, layer, 0]).random_raw(4 * steps)
    numbers = [int(word) >> shift & 0xFFFF for word in words for shift in (0, 16, 32, 48)]
    return (QUANTILES[numbers] / QUANTILES.std())[: rows * columns].reshape(rows, columns)


def patches(layer, z):
    axes = z.ndim - 2
    sizes, strides = np.broadcast_to(layer.size, axes), np.broadcast_to(layer.stride, axes)
    if layer.padding != "valid":
        lengths = np.array(z.shape[1:-1])
        extra = np.maximum((-(-lengths // strides) - 1) * strides + sizes - lengths, 0)
        widths = [(0, 0), *zip(extra // 2, extra - extra // 2, strict=True), (0, 0)]
        z = np.pad(z, widths, "wrap" if layer.padding == "circular" else "constant")
    windows = sliding_window_view(z, sizes, range(1, 1 + axes))[(slice(None), *(slice(0, None, s) for s in strides))]
    return np.moveaxis(windows, 1 + axes, -1).reshape(*windows.shape[: 1 + axes], -1)


def one_copy(layer, z, draw):
    if isinstance(layer, wl.Serial | wl.Residual):
        result = z
        for inner in layer.layers:
            result = one_copy(inner, result, draw)
        return result + z if isinstance(layer, wl.Residual) else result
    if isinstance(layer, wl.Dense | wl.Conv):
        z = patches(layer, z) if isinstance(layer, wl.Conv) else z
        weights = draw(layer.width, z.shape[-1] + 1)
        return layer.w_std * z @ weights[:, 1:].T / math.sqrt(z.shape[-1]) + layer.b_std * weights[:, 0]
    if isinstance(layer, wl.Flatten):
        return np.moveaxis(z, -1, 1).reshape(len(z), -1)
    return layer._value(TORCH, torch.tensor(z)).numpy()


def expected_copies(net, x, copies, seed=0):
    def output(copy):
        layers = itertools.count()
        z = one_copy(net, np.asarray(x, float), lambda *shape: drawn(seed, next(layers), copy, *shape))
        norms = np.linalg.norm(z, axis=1, keepdims=True)
        return z / np.where(norms > 0, norms, 1)

    return np.hstack([output(copy) for copy in range(copies)])


def assert_as_alone(net, x, copies=3, tolerance=2e-6, seed=0):
    expected = expected_copies(net, x, copies, seed)
    found = wl.SmallNetworks(net, expected.shape[1], seed=seed).transform(x)
    np.testing.assert_allclose(found * math.sqrt(copies), expected, rtol=0, atol=tolerance)
    return found


@pytest.mark.parametrize(
    ("depth", "layout", "multiplications"),
    [(5, "1 2 | 4 | 8", 10_368), (7, "1 2 | 4 8 | 16 32", 15_840), (10, "1 2 4 | 8 16 32 | 32 32 32", 107_424)],
)
def test_pyramids_are_the_published_ones(depth, layout, multiplications):
    from published.rows import multiplications_per_feature

    net = wl.pyramid(depth)
    signs = [str(getattr(layer, "width", "|")) for layer in net.layers[:-1] if layer != wl.Relu()]
    assert " ".join(signs) == layout
    assert multiplications_per_feature(net) == multiplications
    assert_as_alone(net, RNG.standard_normal((3, 32, 32, 3)), seed=2**100)


@pytest.mark.parametrize("seed", range(12))
def test_any_network(seed):
    net, shape = random_network(seed)
    # Normalizing four channels magnifies float32's rounding.
    assert_as_alone(net, np.random.default_rng(seed).standard_normal((9, *shape)), tolerance=1e-4)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_activations_from_tiny_to_large_inputs(activation):
    x = np.outer(10.0 ** np.arange(-12, 1.1, 0.25), [1, -0.7])
    assert_as_alone(wl.Serial(wl.Dense(32), activation), x, tolerance=5e-6)


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ([wl.Conv(9, 3, stride=2), wl.Relu(), wl.SumPool(2), wl.Conv(5, (1, 2), b_std=3), wl.Flatten()], (11, 9, 2)),
        ([wl.Conv(3, 21, stride=3, padding="circular"), wl.Abs(), wl.GlobalSumPool(), wl.Dense(7, b_std=1)], (17, 2)),
        ([wl.Flatten(), wl.Dense(13), wl.Relu(), wl.Dense(3)], (2, 3, 2)),
        ([wl.Residual(wl.Conv(2), wl.Relu(), wl.Conv(2)), wl.AvgPool(10, stride=1), wl.Flatten()], (11, 12, 2)),
    ],
)
def test_strides_sums_long_windows_and_first_layers(layers, shape):
    assert_as_alone(wl.Serial(*layers), RNG.standard_normal((5, *shape)))


@pytest.mark.parametrize("bits", [128, 256, 512])
@pytest.mark.parametrize("padding", ["same", "valid", "circular"])
def test_winograd_at_every_vector_width(bits, padding, monkeypatch):
    monkeypatch.setattr(forward, "host", lambda: SimpleNamespace(vector_bits=bits))
    net = wl.Serial(wl.Conv(11), wl.Relu(), wl.Conv(13, padding=padding, b_std=0.2), wl.Flatten())
    x = RNG.standard_normal((17, 8, 15, 1))
    assert_as_alone(net, x, seed=bits)
    compiled = forward.forward_pass(wl.SmallNetworks(net, 1, seed=bits)._copies(x.shape[1:]))
    assert isinstance(compiled.layers[1].convolution, Winograd)
    assert compiled.form.lanes == bits // 32


@pytest.mark.parametrize(
    "ending", [[wl.Relu(), wl.Conv(1, 1), wl.Relu()], [wl.LayerNorm(), wl.Relu()], [wl.Relu(), wl.AvgPool(3)]]
)
def test_rounding_in_blank_regions_is_never_scaled_up(ending):
    x = np.zeros((2, 8, 8, 1))
    x[:, 7, 7, 0] = 1, -1
    assert_as_alone(wl.Serial(wl.Conv(16, 1), wl.Relu(), wl.Conv(16), *ending, wl.GlobalAvgPool()), x, copies=60)


def test_normalizing_one_channel_and_extreme_values():
    assert not wl.SmallNetworks(wl.Serial(wl.Conv(1), wl.SumPool(3), wl.LayerNorm(), wl.Flatten()), 64)(IMAGES).any()
    net = wl.Serial(wl.Dense(8), wl.LayerNorm(), wl.Relu())
    assert_as_alone(net, np.outer([1e-24, 1, 1e20], [1, 2]))


def test_a_copy_with_many_more_outputs_than_the_features_keeps_to_the_memory():
    kernel, x = wl.SmallNetworks(wl.Serial(wl.Dense(5000), wl.Relu()), 100), RNG.standard_normal((500, 2))
    kernel.transform(x[:1])
    limit = 6e6 * max(1, host().vector_bits // 256)  # the least that it can take is one vector of samples
    assert with_peak(lambda: kernel.transform(x, memory=limit))[1] < limit


def test_dead_copies_and_blank_images_give_zeros():
    net = wl.Serial(wl.Dense(1), wl.Relu(), wl.Dense(2), wl.Relu())
    lengths = np.linalg.norm(assert_as_alone(net, [[1.0], [0.0]], copies=64).reshape(2, 64, 2), axis=2)
    assert set(np.round(8 * lengths[0], 5)) == {0, 1}
    assert not lengths[1].any()


def test_the_scale_of_an_image_does_not_matter_without_biases():
    kernel = wl.SmallNetworks(wl.pyramid(7), 64)
    for scale in (1e-25, 1e25):
        assert relative_error(kernel.transform(scale * IMAGES), kernel.transform(IMAGES)) < 1e-5


def test_more_features_only_add_columns_however_the_work_is_cut():
    small, large = (wl.SmallNetworks(wl.pyramid(5), count) for count in (2101, 4200))
    columns = large.transform(IMAGES)
    assert relative_error(small.transform(IMAGES), columns[:, :2101] * math.sqrt(4200 / 2101)) < 2e-7
    assert np.array_equal(large.transform(IMAGES[11:12]), columns[11:12])
    assert np.array_equal(large.transform(IMAGES, memory="1.5MB"), columns)
    assert relative_error(large(IMAGES), columns @ columns.T) < large.precision
    assert relative_error(wl.SmallNetworks(wl.pyramid(5), 4200, seed=1).transform(IMAGES), columns) > 0.1


def test_many_features_never_exist_at_once():
    kernel, x = wl.SmallNetworks(wl.pyramid(5), 100_000), IMAGES[:, :4, :4]
    kernel(x[:1], memory="3MB")
    assert with_peak(lambda: kernel(x, memory="3MB"))[1] < 3e6 < 4 * len(x) * kernel.n_features


def test_it_needs_no_pytorch():
    program = """
import sys; sys.modules["torch"] = None
import numpy as np, widelimit as wl
print(wl.SmallNetworks(wl.pyramid(5, activation=wl.Gelu()), 80).diag(np.ones((1, 8, 8, 1))).round(5))
"""
    assert (
        subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "[1.]\n"
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wl.pyramid(6), "depth 5, 7 or 10"),
        (lambda: wl.SmallNetworks(wl.pyramid, 8), "must be a widelimit layer"),
        (lambda: wl.SmallNetworks(wl.pyramid(5), 0), "n_features"),
        (lambda: wl.SmallNetworks(wl.pyramid(5), 8, seed=-1), "seed"),
        (lambda: wl.SmallNetworks(wl.Flatten(), 8), "no weights"),
        (lambda: wl.SmallNetworks(wl.mlp(1, activation=wl.Elementwise(np.sin, np.cos)), 8), "Elementwise"),
        (lambda: wl.SmallNetworks(wl.pyramid(5), 8)(np.ones((2, 5))), "needs spatial axes"),
        (lambda: wl.SmallNetworks(wl.pyramid(5), 8)(IMAGES[:, :3]), "larger than its input"),
        (lambda: wl.SmallNetworks(wl.pyramid(7), 8)(1e39 * IMAGES), "overflow"),
        (lambda: wl.SmallNetworks(wl.myrtle(5, width=512), 8)(IMAGES, memory="1MB"), "One copy"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(wl.WidelimitError, match=message):
        call()
