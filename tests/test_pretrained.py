"""Pretrained backbones, as tiny random models in folders. The hub is a stand-in, and nothing reaches the network."""

import csv
import io
import json
import pickle
import re
import shlex
import shutil
import tracemalloc

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers as tf
from image_sets import write_image_set, write_pictures
from PIL import Image
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import widelimit as wl
from widelimit.cli.app import app
from widelimit.features.pretrained_network import Network

RANDOM = np.random.default_rng(0)
NAMES = np.array(["red", "green", "blue"])
MEAN, STD, COMMIT = np.array([0.5, 0.4, 0.3]), np.array([0.2, 0.3, 0.25]), "c0ffee" * 6 + "0123"


def photos(count, size=(24, 28)):
    """Noise, tinted by its class."""
    labels = np.arange(count) % 3
    x = RANDOM.integers(150, size=(count, *size, 3)) + 100 * np.eye(3, dtype=int)[labels, None, None]
    return x.astype(np.uint8), NAMES[labels]


(X, Y), (NEW, NEW_Y) = photos(18), photos(6)


def built(kind, folder, seed=0):
    """A classifier, as those on the hub are, and its features of prepared pixels."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 12, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind == "vit":
        model = tf.ViTForImageClassification(tf.ViTConfig(image_size=16, patch_size=8, initializer_range=0.3, **sizes))
    elif kind == "ijepa":  # which has no class token
        model = tf.IJepaForImageClassification(tf.IJepaConfig(image_size=16, patch_size=8, **sizes))
    else:
        model = tf.ResNetForImageClassification(tf.ResNetConfig(embedding_size=8, hidden_sizes=[12], depths=[1]))
    model.eval().save_pretrained(folder)
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}, "resample": 3}
    settings |= {"image_mean": list(MEAN), "image_std": list(STD)}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    model.classifier = torch.nn.Flatten()
    return model


def features(model, images):
    small = np.stack([Image.fromarray(image).resize((16, 16), Image.Resampling.BICUBIC) for image in images])
    with torch.no_grad():
        return model(torch.tensor((small / 255 - MEAN) / STD).float().permute(0, 3, 1, 2)).logits.double().numpy()


@pytest.fixture
def vit(tmp_path):
    return built("vit", tmp_path / "vit")


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """The files that were downloaded. It has one model, which is the folder `vit`."""
    downloaded, snapshot = [], tmp_path / "cache" / COMMIT

    def download(name, *, revision, allow_patterns, local_files_only):
        if name != "someone/vit" or revision not in (None, COMMIT) or (local_files_only and not snapshot.exists()):
            raise FileNotFoundError(name)
        snapshot.mkdir(parents=True, exist_ok=True)
        for path in (path for pattern in allow_patterns for path in (tmp_path / "vit").glob(pattern)):
            if not local_files_only:
                shutil.copy(path, snapshot)
                downloaded.append(path.name)
        return str(snapshot)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return downloaded


def run(command, status=0):
    result = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def fitted(x=X, y=Y, **settings):
    return wl.AutoClassifier(**{"backbone": "vit", "engine": "reference"} | settings).fit(x, y)


@pytest.mark.parametrize("kind", ["vit", "ijepa", "resnet"])
def test_the_features_are_what_the_models_own_classifier_sees(kind, tmp_path):
    model, kernel = built(kind, tmp_path / kind), wl.Pretrained(tmp_path / kind)
    unequal, grey = [X[0], X[1, :9], NEW[0, :, :20]], X[..., 0]
    for given, seen in ((X, X), (X / 255, X), (1.0 * X, X), (unequal, unequal), (grey, X[..., [0, 0, 0]])):
        np.testing.assert_allclose(kernel.transform(given), features(model, seen), atol=1e-4)
    np.testing.assert_allclose(kernel(X, unequal), features(model, X) @ features(model, unequal).T, atol=1e-3)
    assert fitted(backbone=kernel).score(NEW, NEW_Y) == 1


def test_as_the_kernel_of_an_estimator(vit):
    kernel = wl.Composed(wl.Pretrained("vit"), wl.Serial(wl.LayerNorm(), wl.NormalizedRff()))
    model = wl.KernelClassifier(kernel, ridge=0.1, flips=True, augment=1, store="store").fit(X, Y)
    wl.save(model, "m.wl")
    assert model.score(NEW[:, :20], NEW_Y) == 1
    pickled = pickle.dumps(model)
    assert b"transformers" not in pickled
    for copy in (wl.load("m.wl"), pickle.loads(pickled)):
        np.testing.assert_allclose(copy.decision_function(NEW), model.decision_function(NEW), atol=1e-5)


def test_mirrors_and_copies_are_averaged_into_the_features(vit):
    model = fitted(flips=True, augment=1)
    shifted = np.pad(X, ((0, 0), (0, 0), (0, 2), (0, 0)), "reflect")[:, :, 2:]
    expected = np.mean([features(vit, x[:, :, ::step]) for x in (X, shifted) for step in (1, -1)], axis=0)
    np.testing.assert_allclose(model.estimator_.x_train_, expected, atol=1e-4)
    np.testing.assert_allclose(model.decision_function(X), model.estimator_.decision_function(expected), atol=1e-3)
    assert (model.flips_, model.augment_, model.held_out_["n"]) == ("averaged", 1, len(X))


def test_equal_pictures_are_held_out_together(vit):
    model = fitted(np.concatenate([X, X[:7]]), np.concatenate([Y, Y[:7]]))
    assert model.held_out_["n"] == len(X)


def test_very_many_pictures_need_no_matrix(vit, monkeypatch):
    monkeypatch.setattr("widelimit.auto.recipes.MOST_EXACT_SAMPLES", 50)
    model = fitted(*photos(51))
    assert model.kernel_ == wl.Linear()
    assert model.score(NEW, NEW_Y) == 1


def test_a_regression_on_files_and_pillows_images(vit, tmp_path):
    write_pictures(tmp_path, X, ["all"] * len(X))
    weights, targets = np.arange(len(X)) > 0, X[..., 0].mean(axis=(1, 2))
    model = wl.AutoRegressor(backbone=tmp_path / "vit", engine="reference", limit=12)
    wl.save(model.fit(sorted(tmp_path.glob("all/*")), targets, weights), "m.wl")
    mean, std = wl.load("m.wl").set_params(engine="reference").predict(list(map(Image.fromarray, NEW)), True)
    assert np.abs(mean - NEW[..., 0].mean(axis=(1, 2))).max() < 25
    assert std.min() > 0
    assert len(model.thumbnails_) == 12
    assert not hasattr(model, "feature_importances_")


def test_large_photos_are_not_held_and_keep_their_features(vit, tmp_path):
    large = [Image.fromarray(image).resize((1200, 900), Image.Resampling.BICUBIC) for image in X]
    for at, picture in enumerate(large):
        picture.save(f"{at:02}.{'jpg' if at % 3 else 'bmp'}", quality=95)
    expected, paths = features(vit, map(np.asarray, large)), sorted(tmp_path.glob("??.*"))
    fitted()  # imports
    tracemalloc.start()
    model = fitted(paths)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 1200 * 900 * 3
    assert np.abs(model.estimator_.x_train_ - expected).mean() < 0.05 * expected.std()


@pytest.mark.parametrize("layout", ["folders", "parquet"])
def test_the_commands(layout, vit, tmp_path, monkeypatch):
    wrong = np.roll(NEW_Y, 1)
    for split, x, y in (("train", X, Y), ("test", NEW, np.where(np.arange(6) < 2, wrong, NEW_Y))):
        if layout == "folders":
            write_pictures(tmp_path / "data" / split, x, y)
        else:
            write_image_set(tmp_path / f"data/{split}.parquet", x, (y[:, None] == NAMES).argmax(1), list(NAMES))
    seen, call = [], Network.__call__
    monkeypatch.setattr(Network, "__call__", lambda network, x: seen.append(len(x)) or call(network, x))

    def embedded(command):
        seen.clear()
        return run(f"{command} --engine reference"), sum(seen)

    result, count = embedded("fit data --backbone vit --dry-run")
    assert "pretrained features" in result.stdout
    assert count < len(X)
    fit = "fit data --backbone vit --flips --limit 15 --store store -o m.wl"
    assert [embedded(fit)[1] for _ in range(2)] == [30, 0]
    assert wl.Pretrained("vit").sha256 in (info := run("info m.wl").stdout)
    assert "15 samples and their mirrors" in info
    assert embedded("evaluate m.wl data --limit 3 --dry-run")[1] == 6

    result, _ = embedded("evaluate m.wl data --report r.html --json")
    assert json.loads(result.stdout)["accuracy"] == pytest.approx(4 / 6)
    assert len(re.findall("data:image/png;base64,iVBOR", (tmp_path / "r.html").read_text())) >= 2 * 6
    rows = csv.DictReader(io.StringIO(embedded("predict m.wl data --split train")[0].stdout))
    assert [row["prediction"] for row in rows] == list(Y if layout == "parquet" else np.sort(Y))


def test_a_picture_leaves_with_its_averaged_mirror(vit):
    model = fitted(flips=True, ridge=0.1)
    whole, without = (
        model.decision_function(X[:2]),
        fitted(X[1:], Y[1:], flips=True, ridge=0.1).decision_function(X[:2]),
    )
    np.testing.assert_allclose(model.influence(X[:2])[:, 0], whole - without, atol=1e-4)
    np.testing.assert_allclose(model.leave_one_out_[0], without[0], atol=1e-4)


def test_a_model_file_follows_its_weights_and_refuses_others(vit, tmp_path):
    wl.save(model := fitted(), "m.wl")
    np.savez("new.npz", x=NEW, y=NEW_Y)
    assert (tmp_path / "m.wl").stat().st_size < 2 * X.nbytes
    np.testing.assert_allclose(wl.load("m.wl").predict_proba(NEW), model.predict_proba(NEW), atol=1e-6)
    shutil.move("vit", "moved")
    assert "There is no pretrained model at" in run("evaluate m.wl new.npz", 2).stderr
    assert "100.0%" in run("evaluate m.wl new.npz --backbone moved").stdout
    built("vit", tmp_path / "vit", seed=1)
    with pytest.raises(wl.WidelimitError, match="other weights"):
        wl.load("m.wl").predict(NEW)
    settings = tmp_path / "moved/preprocessor_config.json"
    settings.write_text(settings.read_text().replace("0.25", "0.26"))
    assert "other weights or settings" in run("predict m.wl new.npz --backbone moved", 2).stderr


def test_only_what_is_named_is_downloaded(vit, hub, tmp_path):
    (tmp_path / "vit/pytorch_model.bin").touch()
    np.savez("my photos.npz", x=X, y=Y), np.savez("grey.npz", x=X[..., [0, 0, 0]], y=Y)
    quick = "--net mlp --engine reference -o m.wl"
    hint = "widelimit fit 'my photos.npz' -o m.wl --limit 12 --backbone facebook/dinov2-small"
    assert hint in run(f"fit 'my photos.npz' --limit 12 {quick}").stderr
    assert "--backbone" not in run(f"fit grey.npz {quick}").stderr
    assert not hub

    wl.save(fitted(backbone="someone/vit"), "m.wl")
    assert wl.Pretrained("someone/vit").fingerprint == wl.Pretrained("vit").fingerprint
    assert sorted(hub) == ["config.json", "model.safetensors", "preprocessor_config.json"]
    shutil.rmtree("cache")
    assert f"name someone/vit, revision {COMMIT}" in run("info m.wl").stdout
    assert len(hub) == 3
    assert wl.load("m.wl").score(NEW, NEW_Y) == 1
    with pytest.raises(wl.WidelimitError, match="is no folder, and cannot be downloaded"):
        wl.Pretrained("someone/else")


def test_pickled_weights_own_code_and_missing_weights_are_refused(vit, tmp_path):
    def refused(message):
        with pytest.raises(wl.FileFormatError, match=message):
            wl.Pretrained("vit").transform(X)

    path, config = tmp_path / "vit/model.safetensors", tmp_path / "vit/config.json"
    save_file({name: part.clone() for name, part in load_file(path).items() if "cls_token" not in name}, path)
    refused("no weights for .*cls_token")
    (tmp_path / "vit/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config.write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    refused("no code of the model's own")
    assert not (tmp_path / "ran").exists()
    path.unlink(), torch.save(vit.state_dict(), tmp_path / "vit/pytorch_model.bin")
    refused("never unpickles")


@pytest.mark.parametrize(
    ("x", "settings", "message"),
    [
        (X, {"net": "mlp"}, "takes no net="),
        (X, {"patches": True}, "takes no patches="),
        (X, {"size": 8}, "Leave out size="),
        (X, {"preprocess": "zca"}, "Leave out preprocess="),
        (X, {"backbone": 3}, "a name on the hub or a folder"),
        (X, {"backbone": "./absent"}, "There is no pretrained model"),
        (X[:, 0, 0], {}, "needs images"),
        (X - 128.0, {}, "Image 0 .* normalizes pixels itself"),
        (np.full(X.shape, np.nan), {}, "values from nan"),
        (X.transpose(0, 3, 1, 2), {}, "1 or 3 channels"),
        ([np.zeros((1, 500))] * len(X), {}, "100 times as long"),
        (["absent.png"] * len(X), {}, "absent.png cannot be decoded"),
    ],
)
def test_refusals(x, settings, message, vit):
    with pytest.raises(wl.WidelimitError, match=message):
        fitted(x, **settings)


@pytest.mark.parametrize("scale", [1, 255])
def test_floats_that_overshoot_are_clipped_and_centred_ones_refused(scale, vit):
    kernel, stretched = wl.Pretrained("vit"), 1.2 * X / 255 - 0.05
    expected = features(vit, np.rint(255 * stretched.clip(0, 1)).astype(np.uint8))
    np.testing.assert_allclose(kernel.transform(scale * stretched), expected, atol=0.02)
    with pytest.raises(wl.WidelimitError, match="normalizes pixels itself"):
        kernel.transform(scale * (X / 255 - 0.45))


def test_one_image_is_not_taken_for_its_rows(vit):
    for call in (wl.AutoClassifier(backbone="vit").fit(X, Y).predict, wl.Pretrained("vit").transform):
        with pytest.raises(wl.WidelimitError, match=r"one image. Put it in a list"):
            call(X[0])


def test_only_the_hashed_files_count_and_they_name_no_other_model(vit, tmp_path):
    other = json.loads((tmp_path / "vit/preprocessor_config.json").read_text()) | {"image_mean": [0, 0, 0]}
    (tmp_path / "vit/processor_config.json").write_text(json.dumps({"image_processor": other}))
    np.testing.assert_allclose(wl.Pretrained("vit").transform(X), features(vit, X), atol=1e-4)
    config = tmp_path / "vit/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"part": {"backbone": "someone/other"}}))
    with pytest.raises(wl.FileFormatError, match="name another model"):
        wl.Pretrained("vit").transform(X)
