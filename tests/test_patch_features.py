import pickle

import numpy as np
import pytest
from sklearn.datasets import load_digits

import widelimit as wl

DIGITS, LABELS = load_digits().images[..., None], load_digits().target
COLOUR = np.random.default_rng(0).integers(0, 256, (30, 11, 14, 3), dtype=np.uint8)


@pytest.mark.parametrize("settings", [{"filters": 16}, {"filters": (16, 8)}, {"filters": (8, 8, 8), "size": (4, 3, 2)}])
def test_features_ignore_batching_and_mirroring_only_changes_signs(settings):
    unfitted = wl.PatchFeatures(n_features=60, **settings)
    kernel = unfitted.fit(COLOUR)
    columns = kernel.transform(COLOUR)
    assert columns.shape == (30, 60)
    np.testing.assert_allclose(np.concatenate([kernel.transform(x[None]) for x in COLOUR]), columns, atol=1e-5)
    np.testing.assert_allclose(kernel(COLOUR), columns @ columns.T, atol=1e-5)
    np.testing.assert_allclose(kernel(COLOUR[:, :, ::-1]), kernel(COLOUR), atol=1e-4)
    assert np.abs(kernel(COLOUR, COLOUR[:, :, ::-1]) - kernel(COLOUR)).max() > 0.1
    assert unfitted != kernel == unfitted.fit(COLOUR) == pickle.loads(pickle.dumps(kernel))
    assert kernel.fingerprint != unfitted.fit(COLOUR[1:]).fingerprint


def test_the_pixels_units_do_not_matter():
    kernel = wl.PatchFeatures(filters=16, n_features=40)
    rescaled = COLOUR / 128 - 1
    np.testing.assert_allclose(kernel.fit(rescaled)(rescaled), kernel.fit(COLOUR)(COLOUR), atol=1e-3)


def test_they_see_a_shape_wherever_it_is():
    rng = np.random.default_rng(0)
    x = np.zeros((600, 14, 14, 1))
    for image, digit in zip(x, DIGITS, strict=False):
        top, left = rng.integers(7, size=2)
        image[top : top + 8, left : left + 8] = digit
    patches = wl.Composed(wl.PatchFeatures(filters=(128, 64), n_features=512), wl.Serial(wl.LayerNorm(), wl.Rff()))
    ours, pixels = (
        wl.KernelClassifier(kernel).fit(x[:400], LABELS[:400]).score(x[400:], LABELS[400:600])
        for kernel in (patches, wl.Rbf(40))
    )
    assert ours > pixels + 0.2  # five standard errors


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wl.PatchFeatures()(COLOUR), "fit"),
        (lambda: wl.PatchFeatures(filters=7), "even"),
        (lambda: wl.PatchFeatures(filters=()), "filters"),
        (lambda: wl.PatchFeatures(size=(3, 3, 3)), "each of the 2"),
        (lambda: wl.PatchFeatures().fit(DIGITS[..., 0]), "channel axis"),
        (lambda: wl.PatchFeatures(size=9).fit(DIGITS), "at least 9 pixels"),
        (lambda: wl.PatchFeatures().fit(np.ones((3, 8, 8, 1))), "same value"),
        (lambda: wl.PatchFeatures().fit(COLOUR, memory="1MB"), "needs"),
        (lambda: wl.PatchFeatures(filters=4).fit(COLOUR)(DIGITS), "Resize"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(wl.WidelimitError, match=message):
        call()
