import tracemalloc

import numpy as np
import pytest
from architectures import ACTIVATIONS, random_network, relative_error
from scipy import stats

import widelimit as wl

RNG = np.random.default_rng(0)
ROWS, IMAGES = RNG.standard_normal((12, 5)), RNG.standard_normal((6, 8, 8, 2))


def rms_error(net, count, x, seeds, **options):
    exact = wl.Kernel(net, kind="nngp")(x)
    errors = [wl.RandomFeatures(net, count, seed=seed, **options)(x) - exact for seed in range(seeds)]
    return np.sqrt(np.mean(np.square(errors)))


def test_the_error_falls_with_the_root_of_the_networks_down_to_the_bias_of_their_width():
    def net(width):
        return wl.mlp(3, width=width, b_std=0, activation=wl.Erf())

    networks = np.array([4, 16, 64])
    errors = [rms_error(net(64), 64 * count, ROWS, 40, last_width=1) for count in networks]
    assert np.polyfit(np.log(networks), np.log(errors), 1)[0] == pytest.approx(-0.5, abs=0.08)
    # At width 4, four times the networks no longer help, and four times the width does.
    floor, more_networks = (rms_error(net(4), 4 * count, ROWS, 1, last_width=1) for count in (4000, 16000))
    assert more_networks == pytest.approx(floor, rel=0.15)
    assert rms_error(net(16), 16 * 4000, ROWS, 1, last_width=1) == pytest.approx(floor / 4, rel=0.3)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_one_hidden_layer_has_no_bias_and_the_standard_error_is_its_spread(activation):
    net = wl.mlp(1, activation=activation, width=32, w_std=1.2, b_std=0.7)
    kernels = [wl.RandomFeatures(net, 2000, seed=seed, last_width=1) for seed in range(30)]
    errors = np.array([kernel(ROWS) for kernel in kernels]) - wl.Kernel(net, kind="nngp")(ROWS)
    stated = np.mean([kernel.standard_error(ROWS) for kernel in kernels[:5]], axis=0)
    assert np.abs(errors.mean(axis=0) / stated).max() < 4.5 / np.sqrt(30)
    assert np.sqrt(np.mean(np.square(errors / stated))) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("seed", range(12))
def test_any_network(seed):
    net, shape = random_network(seed)
    x = np.random.default_rng(seed).standard_normal((4, *shape))
    each = wl.RandomFeatures(net.with_width(64), 10**6, last_width=1)._ensemble(shape).columns_per_copy
    kernel = wl.RandomFeatures(net.with_width(64), 60 * each, last_width=1)
    exact = wl.Kernel(net, kind="nngp", engine="reference")(x)
    assert np.all(np.abs(kernel(x) - exact) < 4 * kernel.standard_error(x) + 0.05 * exact.max())


@pytest.mark.parametrize(
    "layers",
    [
        [],
        [wl.Dense(3, w_std=2, b_std=1)],
        [wl.Dense(50, b_std=0.5), wl.Relu()],
        [wl.Dense(50), wl.Relu(), wl.Dense(2), wl.Dense(1, b_std=0.3)],
    ],
)
def test_networks_without_the_usual_head(layers):
    net = wl.Serial(*layers)
    assert relative_error(wl.RandomFeatures(net, 20_001)(ROWS), wl.Kernel(net, kind="nngp")(ROWS)) < 0.1


@pytest.mark.parametrize("count", [9, 255, 257, 5000])
def test_the_kernel_is_the_inner_product_of_its_columns_however_they_are_batched(count):
    kernel = wl.RandomFeatures(wl.myrtle(5, width=8), count)
    columns = kernel.transform(IMAGES)
    assert (columns.shape, columns.dtype) == ((6, count), np.float64)
    tolerance = {"atol": 1e-5 * np.abs(columns).max()}
    np.testing.assert_allclose(np.concatenate([kernel.transform(x[None]) for x in IMAGES]), columns, **tolerance)
    np.testing.assert_allclose(kernel.transform(IMAGES, memory="12MB"), columns, **tolerance)
    expected = columns @ columns.T
    for actual in (kernel(IMAGES), kernel(IMAGES, IMAGES.copy()), kernel(IMAGES, memory="12MB")):
        assert relative_error(actual, expected) < 2e-6
    assert relative_error(kernel(IMAGES[:2], IMAGES[1:]), expected[:2, 1:]) < 2e-6
    assert relative_error(kernel.diag(IMAGES), expected.diagonal()) < 2e-6


def test_the_weights_are_philox_bits_as_documented():
    columns = wl.RandomFeatures(wl.Serial(wl.Dense(2)), 4, seed=7, last_width=1).transform([[1.0]])
    quantiles = stats.norm.ppf((np.arange(65536) + 0.5) / 65536)
    words = [int(np.random.Philox(key=7, counter=[0, 0, 0, copy]).random_raw()) for copy in (0, 1)]
    expected = [quantiles[word >> shift & 0xFFFF] / quantiles.std() for word in words for shift in (16, 48)]
    np.testing.assert_allclose(2 * columns[0], expected, rtol=1e-6)


def test_many_features_never_exist_at_once():
    x = RNG.standard_normal((200, 3))
    model = wl.KernelRegressor(wl.RandomFeatures(wl.mlp(1), 200_000), memory="20MB")  # they would take 160 MB
    model.kernel(x[:1])
    tracemalloc.start()
    predicted = model.fit(x, x[:, 0]).predict(x[:50])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6
    np.testing.assert_allclose(predicted, x[:50, 0], atol=0.02)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wl.RandomFeatures(wl.mlp(1), 0), "n_features"),
        (lambda: wl.RandomFeatures(wl.mlp(1), 10, scheme=2), "Upgrade"),
        (lambda: wl.RandomFeatures(wl.mlp(1, activation=wl.Elementwise(np.sin, np.cos)), 10), "Elementwise"),
        (lambda: wl.RandomFeatures(wl.mlp(1), 1)(ROWS), "at least 2"),
        (lambda: wl.RandomFeatures(wl.mlp(1), 600).standard_error(ROWS), "two copies"),
        (lambda: wl.RandomFeatures(wl.myrtle(5), 10)(ROWS), "spatial"),
        (lambda: wl.RandomFeatures(wl.mlp(1), 10)(1e60 * ROWS), "overflow"),
        (lambda: wl.RandomFeatures(wl.mlp(1), 10**9).transform(ROWS, memory="1GB"), "needs 96 GB"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(wl.WidelimitError, match=message):
        call()
