"""Shifted and cropped copies: which they are, the kernel that they give, and that they are held out together."""

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits
from typer.testing import CliRunner

import widelimit as wl
from widelimit.cli.app import app
from widelimit.kernels.copies import windows

RANDOM = np.random.default_rng(0)
X, Y, NEW = RANDOM.random((24, 8, 8, 2)), np.arange(24) % 3, RANDOM.random((5, 8, 8, 2))
PATCHES = wl.PatchFeatures(filters=8, n_features=20).fit(X)
HEAD = wl.Serial(wl.LayerNorm(), wl.NormalizedRff())


def copies(x):
    """The images and their first three copies, for sides so short that a shift is one pixel."""
    padded = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect")
    return [x, padded[:, 1:-1, 2:], padded[:, 1:-1, :-2], padded[:, 2:, 1:-1]]


def outputs(entries, flips="none"):
    """Of a classifier with the ridge 0.1, from the kernel's formula."""
    x, y = (np.concatenate([X, X[:, :, ::-1]]), np.tile(Y, 2)) if flips == "doubled" else (X, Y)
    model = wl.KernelClassifier("precomputed", ridge=0.1).fit(entries(x, x), y)
    return model.decision_function(entries(NEW, x))


def test_shifts_are_whole_pixels_and_crops_are_what_pillow_makes():
    image = RANDOM.random((32, 48), np.float32)
    shown = [window(image[None, ..., None])[0, ..., 0] for window in windows(12)]
    assert len({copy.tobytes() for copy in shown}) == 13
    np.testing.assert_array_equal(shown[1][:, :-3], image[:, 3:])
    np.testing.assert_array_equal(shown[8][2:, 3:], image[:-2, :-3])
    for copy, box in ((shown[9], (6, 4, 48, 32)), (shown[10], (0, 4, 42, 32))):
        expected = Image.fromarray(image).resize((48, 32), Image.Resampling.BILINEAR, box)
        np.testing.assert_allclose(copy, expected, atol=1e-5)


@pytest.mark.parametrize("flips", ["none", "folded", "doubled"])
def test_an_exact_kernel_is_the_mean_over_all_pairs_of_copies(flips, tmp_path):
    rbf = wl.Rbf(4.0)

    def entries(a, b):
        pairs = [(u, v) for u in copies(a) for v in copies(b)]
        return np.mean([rbf(u, v) + (flips == "folded") * rbf(u, v[:, :, ::-1]) for u, v in pairs], axis=0)

    kernel = (lambda a, b: rbf(a, b)) if flips == "doubled" else rbf
    for store in (None, tmp_path)[: 1 + (kernel is rbf)]:
        model = wl.KernelClassifier(kernel, ridge=0.1, flips=flips != "none", augment=3, store=store).fit(X, Y)
        assert (model.flips_, model.augment_) == (flips, 3)
        np.testing.assert_allclose(model.decision_function(NEW), outputs(entries, flips), atol=1e-9)


@pytest.mark.parametrize("flips", [False, True])
@pytest.mark.parametrize("head", [False, True])
def test_features_are_averaged_below_the_exact_layers(head, flips, tmp_path):
    top, kernel = (wl.Composed(part, HEAD) if head else part for part in (wl.Linear(), PATCHES))

    def entries(a, b):
        def mean(x, step=1):
            return np.mean([PATCHES.transform(copy[:, :, ::step]) for copy in copies(x)], axis=0)

        return top(mean(a), mean(b)) + flips * top(mean(a), mean(b, -1))

    wl.KernelClassifier(kernel, ridge=0.1, flips=flips, augment=1, store=tmp_path).fit(X, Y).predict(NEW)
    model = wl.KernelClassifier(kernel, ridge=0.1, flips=flips, augment=3, store=tmp_path).fit(X, Y)
    wl.save(model, tmp_path / "model.wl")
    for fitted in (model, wl.load(tmp_path / "model.wl")):
        np.testing.assert_allclose(fitted.decision_function(NEW), outputs(entries), atol=1e-4)
    rows, similarities = model.most_similar(X[3:6], 1)
    assert rows.ravel().tolist() == [3, 4, 5]
    np.testing.assert_allclose(similarities, 1, atol=1e-5)


def test_a_model_file_keeps_the_means_of_rounded_features(tmp_path):
    kernel = wl.Composed(wl.PatchFeatures(filters=8, n_features=20, rounded=True), HEAD)
    wl.save(model := wl.KernelClassifier(kernel, ridge=0.1, flips=True, augment=3).fit(X, Y), tmp_path / "model.wl")
    np.testing.assert_allclose(wl.load(tmp_path / "model.wl").decision_function(NEW), model.decision_function(NEW))


def test_a_run_of_features_that_grows_in_a_store_keeps_its_copies(tmp_path):
    def fitted(count, augment, store):
        kernel = wl.RandomFeatures(wl.Serial(wl.Flatten(), wl.Dense(8), wl.Relu(), wl.Dense(1)), count)
        return wl.KernelClassifier(kernel, ridge=0.1, augment=augment, store=store).fit(X, Y).decision_function(NEW)

    fitted(32, 0, tmp_path), fitted(32, 2, tmp_path)
    np.testing.assert_allclose(fitted(64, 2, tmp_path), fitted(64, 2, None), atol=1e-4)


def test_images_of_unequal_size_and_a_cluster(client):
    kernel = wl.Kernel(wl.Serial(wl.Conv(4), wl.Relu(), wl.GlobalAvgPool(), wl.Dense(1)), engine="reference")
    images = [image[: 4 + at % 2, :4] for at, image in enumerate(X[:6])]
    views = list(zip(*([copy[0] for copy in copies(image[None])[:2]] for image in images), strict=True))
    entries = np.mean([kernel(list(a), list(b)) for a in views for b in views], axis=0)
    expected = wl.KernelClassifier("precomputed", ridge=0.1).fit(entries, Y[:6]).decision_function(entries)
    model = wl.KernelClassifier(kernel, ridge=0.1, augment=1, client=client).fit(images, Y[:6])
    np.testing.assert_allclose(model.decision_function(images), expected, atol=1e-8)


def test_tuning_and_a_small_memory():
    x = X + 0.3 * X[Y]
    tuned = wl.KernelClassifier(wl.Rbf(4.0), tune=True, augment=3).fit(x, Y)
    same = wl.KernelClassifier(tuned.kernel_, ridge=tuned.ridge_, augment=3, memory="300kB").fit(x, Y)
    assert tuned.kernel_.sigma != 4
    np.testing.assert_allclose(same.decision_function(NEW), tuned.decision_function(NEW), atol=1e-8)


def test_copies_help_with_digits_that_are_not_centred():
    digits, places = load_digits(), RANDOM.integers(3, size=(500, 2))
    x = np.stack([np.pad(one, [(at, 2 - at) for at in ats]) for one, ats in zip(digits.images, places, strict=False)])
    x, y = x[..., None], digits.target[:500]
    plain, augmented = (wl.KernelClassifier(wl.Rbf(20.0), augment=count).fit(x[:150], y[:150]) for count in (0, 8))
    assert augmented.score(x[150:], y[150:]) > plain.score(x[150:], y[150:]) + 0.1


def test_held_out_images_are_not_predicted_by_their_copies():
    """Each image is nearly flat, so its copies would give its label away."""
    x = RANDOM.standard_normal((90, 1, 1, 40)) + 0.01 * RANDOM.standard_normal((90, 4, 4, 40))
    model = wl.AutoClassifier(net="mlp", engine="reference", flips=True, augment=4).fit(x, np.arange(90) % 3)
    assert model.held_out_["n"] == 90
    assert model.held_out_["accuracy"] < 0.5
    assert model.predict_proba(x[::-1] * 0.9 + 0.4 * x).max(axis=1).mean() < 0.6


def test_the_flag(tmp_path, monkeypatch):
    def run(command):
        return CliRunner().invoke(app, command.split(), catch_exceptions=False).output

    monkeypatch.chdir(tmp_path)
    np.savez("images.npz", x=X, y=Y), np.savez("table.npz", x=X[:, 0, 0], y=Y)
    assert "Time:" in run("fit images.npz --net mlp --engine reference --augment 2 --dry-run")
    run("fit images.npz --net mlp --engine reference --augment 2 --flips -o m.wl")
    assert "24 samples, with 2 shifted or cropped copies of each and their mirrors" in run("info m.wl")
    assert "--augment is for classifying images" in run("fit table.npz --augment 2 -o m.wl")
    assert "--augment is for classifying images" in run("fit images.npz --task regress --augment 2 -o m.wl")


@pytest.mark.parametrize(
    ("kernel", "x", "augment", "message"),
    [
        (wl.Linear(), X, -1, "whole number of at least 0"),
        (wl.Linear(), X, True, "whole number"),
        (wl.Linear(), X, 10**6, "at most 96 copies"),
        (wl.Linear(), X[:, 0, 0], 1, "augment needs images"),
        ("precomputed", np.eye(24), 1, "no augment"),
    ],
)
def test_refusals(kernel, x, augment, message):
    with pytest.raises(wl.WidelimitError, match=message):
        wl.KernelClassifier(kernel, augment=augment).fit(x, Y)


@pytest.mark.parametrize("augment", [2, 6, 10])
def test_with_flips_and_an_even_number_of_copies_an_image_is_like_its_mirror(augment):
    x = np.random.default_rng(0).random((12, 8, 8, 1))
    model = wl.KernelClassifier(wl.Rbf(2.0), flips=True, augment=augment, ridge=0.01).fit(x[:8], np.arange(8) % 2)
    np.testing.assert_allclose(model.decision_function(x[8:]), model.decision_function(x[8:, :, ::-1]), atol=1e-6)
