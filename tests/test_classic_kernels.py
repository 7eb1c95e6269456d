"""`Rbf` and `Linear` keep to their precision, against exact arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import widelimit as wl

RNG = np.random.default_rng(0)
NOISE = RNG.standard_normal((24, 3))


def widened(x):
    """With enough columns of 0 to stay sparse."""
    return sparse.hstack([sparse.csr_array(x), sparse.csr_array((len(x), 40 * x.shape[1]))])


def gaussians(x, z, sigma, repeats=1):
    """Exact up to the last step. Each value counts `repeats` times."""

    def entry(a, b):
        squares = sum((Fraction(u) - Fraction(v)) ** 2 for u, v in zip(a, b, strict=True))
        return math.exp(-min(repeats * squares / (2 * Fraction(sigma) ** 2), 1000))

    return np.array([[entry(a, b) for b in z.tolist()] for a in x.tolist()])


def clusters(radius, spread):
    return radius * np.repeat(NOISE[:6], 4, axis=0) + spread * NOISE


def with_outliers(x):
    return np.vstack([x, np.full((2, 3), 1e308), np.full((1, 3), -1e308)])


CASES = {
    "offset": (NOISE + 1e12, 1.0),
    **{f"clusters {r:g} apart, {s:g} wide": (clusters(r, s), 1.0) for r in (1, 4, 10, 1e3, 1e8) for s in (1e-7, 0.5)},
    **{f"scale {s:g}": (s * NOISE, s) for s in (1e-310, 1e-160, 1e149)},
    **{f"scale {s:g}, outliers": (with_outliers(s * NOISE), s) for s in (1e-310, 1e-200, 1e-160, 1.0, 1e149)},
}


@pytest.mark.parametrize("form", [np.asarray, widened])
@pytest.mark.parametrize("case", CASES)
def test_rbf_at_any_offset_and_scale(case, form):
    x, sigma = CASES[case]
    expected = gaussians(x, x, sigma)
    np.testing.assert_allclose(wl.Rbf(sigma)(form(x)), expected, rtol=0, atol=1e-13)
    np.testing.assert_allclose(wl.Rbf(sigma)(form(x[::2]), form(x[1::2])), expected[::2, 1::2], rtol=0, atol=1e-13)


def test_rbf_keeps_the_digits_of_a_matrix_that_is_tiny_throughout():
    x = clusters(1e5, 0.1)
    np.testing.assert_allclose(wl.Rbf(1)(x + 6, x), gaussians(x + 6, x, 1), rtol=1e-12)


@pytest.mark.parametrize(("form", "width"), [(np.asarray, 200_000), (widened, 5000)])
@pytest.mark.parametrize("radius", [0, 2, 100])
def test_long_sums_of_equal_terms(radius, form, width):
    levels = (radius * np.sign(NOISE[:12, :1]) + 0.3 * NOISE[:12, 1:2]) / math.sqrt(width)
    x, rbf, linear = form(np.repeat(levels, width, axis=1)), wl.Rbf(1), wl.Linear()
    assert rbf.precision == linear.precision == 1e-13
    np.testing.assert_allclose(rbf(x), gaussians(levels, levels, 1, width), rtol=0, atol=1e-13)
    np.testing.assert_allclose(linear(x), width * levels * levels.T, rtol=1e-13)


@pytest.mark.parametrize("form", [np.asarray, widened])
def test_linear_refuses_what_float64_cannot_hold(form):
    for call in (wl.Linear(), lambda x: wl.gram(wl.Linear(), x).compute()):
        with pytest.raises(wl.AccuracyError, match="underflows"):
            call(form(1e-160 * NOISE))
        with pytest.raises(wl.WidelimitError, match="overflows"):
            call(form(1e160 * NOISE))
    np.testing.assert_allclose(wl.Linear()(form(1e-160 * NOISE), form(NOISE)), 1e-160 * NOISE @ NOISE.T, rtol=1e-11)


def test_data_frames_with_the_same_columns_are_matched_by_name():
    table = pd.DataFrame([[1.0, 2.0], [0.0, 4.0]], columns=["a", "b"])
    swapped, expected = table[["b", "a"]], [[5, 8], [8, 16]]
    np.testing.assert_allclose(wl.Linear()(swapped, table), expected)
    np.testing.assert_allclose(wl.gram(wl.Linear(), table, swapped), expected)
    np.testing.assert_allclose(wl.gram(wl.Linear(), swapped, table, preprocess=wl.Standardize()), [[2, -2], [-2, 2]])
    np.testing.assert_allclose(wl.Linear()(swapped.set_axis(["c", "d"], axis=1), table), [[4, 4], [4, 0]])
