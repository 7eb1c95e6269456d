"""The continuous settings of kernels, by name."""

import numpy as np
import pytest

import widelimit as wl


class Leaky(wl.Activation):
    slope: float
    power: int = 1

    def value(self, xp, z):
        return self.slope * z**self.power


def network(w_std=1.5, slope=0.2, shortcut=0.3, qk_std=2.0, square=0.5, own=2):
    inner = wl.Attention(4, heads=2, qk_std=qk_std), wl.Polynomial((0, 1, square)), wl.Dense(4)
    block = wl.Residual(*inner, shortcut=wl.Dense(4, b_std=shortcut))
    return wl.Serial(wl.Conv(4, w_std=w_std), wl.LeakyRelu(slope), block, Leaky(own), wl.Flatten())


def compound(factor=2.0, sigma=3.0, gamma=0.5, b_std=0.1, inner=4.0):
    features = wl.RandomFeatures(wl.Serial(wl.Dense(4, b_std=b_std), wl.Relu(), wl.Dense(1)), 8)
    return factor * wl.Rbf(sigma) + wl.Composed(wl.Rbf(inner), wl.Rff(gamma)) * features + np.dot


@pytest.mark.parametrize(
    ("build", "argument", "name"),
    [
        (lambda **values: wl.Kernel(network(**values), kind="nngp"), argument, name)
        for argument, name in {
            "w_std": "layers.0.w_std",
            "slope": "layers.1.slope",
            "shortcut": "layers.2.shortcut.b_std",
            "qk_std": "layers.2.layers.0.qk_std",
            "square": "layers.2.layers.1.coefficients.2",
            "own": "layers.3.slope",
        }.items()
    ]
    + [
        (compound, "factor", "first.first.factor"),
        (compound, "sigma", "first.first.kernel.sigma"),
        (compound, "gamma", "first.second.first.gamma"),
        (compound, "inner", "first.second.first.kernel.sigma"),
        (compound, "b_std", "first.second.second.layers.0.b_std"),
    ],
)
def test_a_name_reads_and_changes_its_own_setting_alone(build, argument, name):
    kernel, other = build(), build(**{argument: 0.75})
    assert other.settings == kernel.settings | {name: 0.75} != kernel.settings
    assert kernel._with_settings({name: 0.75}) == other != kernel == build()
    assert {type(value) for value in kernel.settings.values()} == {float}


def test_whole_numbers_are_no_settings():
    assert wl.Kernel(wl.Serial(wl.Conv(4, (3, 3)), Leaky(2, 3), wl.Select(0))).settings == {
        "layers.0.w_std": 1.0,
        "layers.0.b_std": 0.0,
        "layers.1.slope": 2.0,
    }
    assert wl.Linear().settings == wl.PatchFeatures().settings == {}


def test_an_unknown_name_and_a_bad_value_are_refused():
    with pytest.raises(wl.WidelimitError, match=r"no continuous setting named 'sigma'.*factor, kernel\.sigma"):
        (2 * wl.Rbf(1))._with_settings({"sigma": 2.0})
    with pytest.raises(wl.WidelimitError, match="Dense's w_std must be at least 0"):
        wl.Kernel(wl.mlp(1))._with_settings({"layers.0.w_std": -1.0})
