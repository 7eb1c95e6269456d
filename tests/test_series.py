"""The short Hermite series of smooth activations, within its reach and beyond."""

import math

import numpy as np
import pytest
from exact import exact_kernels, worst_error
from scipy import special
from test_activations import DEFINITIONS, integrated, through_kernel

import widelimit as wl
from widelimit.networks import interface

SILU = (lambda z: z * special.expit(z), lambda z: special.expit(z) * (1 + z * special.expit(-z)))
TANH = wl.Elementwise(*DEFINITIONS[wl.Tanh()])
RANDOM = np.random.default_rng(0)
# Nearly parallel and opposite rows, from small ones to some beyond every reach.
ROWS = RANDOM.standard_normal((1, 4))
ROWS = np.vstack([scale * np.vstack([ROWS, -ROWS - 1e-3]) + RANDOM.random(4) / 100 for scale in (0.1, 1, 12, 80)])
IMAGES = RANDOM.standard_normal((5, 4, 4, 3)) * np.reshape([0.3, 1, 1, 4, 1], (5, 1, 1, 1))
IMAGES[1] = IMAGES[1, 0, 0]


@pytest.mark.parametrize(
    ("activation", "functions", "tolerance"),
    [(wl.Tanh(), DEFINITIONS[wl.Tanh()], 2e-6), (wl.Silu(), SILU, 2e-6), (wl.Elementwise(*SILU), SILU, 1e-7)],
    ids=["tanh", "silu", "elementwise"],
)
def test_each_series_and_what_lies_beyond_match_integration(activation, functions, tolerance):
    for pair in [(15.9, 15.9, 1.0), (0.01, 15.0, -0.6), (16.1, 2.0, 0.3), (31.0, 30.0, 0.99), (120.0, 300.0, -1.0)]:
        expected, bounds = integrated(functions, *pair)
        error = np.abs(through_kernel(activation, *pair, "cpu") - expected * [1, pair[2]])
        assert (error <= tolerance * bounds).all(), pair


@pytest.mark.parametrize(("activation", "w_std"), [(wl.Tanh(), 1.0), (wl.Silu(), 2.0)], ids=repr)
def test_rows_of_any_size_keep_the_precision_of_float64(activation, w_std):
    net = wl.mlp(2, activation=activation, w_std=w_std)
    for kind, expected in exact_kernels(net, ROWS).items():
        kernel = wl.Kernel(net, kind=kind)
        assert worst_error(kernel(ROWS), expected) <= kernel.precision <= 4e-13
        bounds = np.sqrt(np.outer(np.diag(expected), np.diag(expected)))
        for rows, columns in (np.s_[:2, 2:], np.s_[6:, :6], np.s_[::2, 1::2]):
            error = np.abs(kernel(ROWS[rows], ROWS[columns]) - expected[rows, columns])
            assert (error <= kernel.precision * bounds[rows, columns]).all()


@pytest.mark.parametrize("activation", [wl.Tanh(), wl.Silu(), wl.Sigmoid(), wl.Softplus()], ids=repr)
def test_usual_rows_need_no_closed_form(activation, monkeypatch):
    x, net = RANDOM.standard_normal((20, 3)), wl.mlp(2, activation=activation)
    kernel, expected = wl.Kernel(net), wl.Kernel(net, engine="reference")(x)
    kernel(x[:1])  # fitting the series does use it
    monkeypatch.setattr(type(activation), "_expectations", None)
    assert worst_error(kernel(x), expected) <= kernel.precision


@pytest.mark.parametrize(("activation", "kind"), [(wl.Silu(), "nngp"), (TANH, "ntk")], ids=["silu", "elementwise"])
def test_images_keep_their_precision_and_are_not_integrated(activation, kind, monkeypatch):
    """One image is flat, and one needs the longer series."""
    net = wl.Serial(*[wl.Conv(4, w_std=1.5), activation] * 2, wl.GlobalAvgPool(), wl.mlp(4, activation=activation))
    kernel, expected = wl.Kernel(net, kind=kind), wl.Kernel(net, kind=kind, engine="reference")(IMAGES)
    monkeypatch.setattr(interface, "gaussian_expectation", None)
    assert worst_error(kernel(IMAGES), expected) <= kernel.precision < 4e-6


def test_functions_that_raise_far_beyond_the_data_still_serve_it():
    exp = np.vectorize(math.exp)
    kernel = wl.Kernel(wl.Serial(wl.Dense(1), wl.Elementwise(exp, exp)), kind="nngp")
    assert kernel([[0.5]], [[1.0]]).item() == pytest.approx(math.exp(1.5**2 / 2))


def test_a_series_does_not_outlive_what_its_functions_read():
    gain = [1.0]
    line = wl.Elementwise(lambda z: gain[0] * z, lambda z: gain[0] + 0 * z)
    kernel = wl.Kernel(wl.Serial(wl.Dense(1), line), kind="nngp")
    for gain[0] in (1.0, 3.0):
        assert kernel([[1.0]], [[2.0]]).item() == pytest.approx(2 * gain[0] ** 2)
