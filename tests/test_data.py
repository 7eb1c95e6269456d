import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from image_sets import encoded, write_image_set
from PIL import Image

import widelimit as wl

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(0, 256, (6, 4, 5, 3), dtype=np.uint8)
LABELS = [0, 1, 2, 2, 1, 0]
NAMES = ["cat", "007", "NA"]


@pytest.mark.parametrize("count", [200, 10])
@pytest.mark.parametrize("normalize", [True, False])
def test_zca_follows_its_formula(count, normalize):
    train, new = (RNG.integers(0, 256, (n, 3, 4, 2), dtype=np.uint8) for n in (count, 5))

    def rows(x):
        x = x.reshape(len(x), -1).astype(float)
        centred = x - x.mean(axis=1, keepdims=True)
        return centred / np.linalg.norm(centred, axis=1, keepdims=True) if normalize else x

    values, vectors = np.linalg.eigh(rows(train).T @ rows(train) / count)
    expected = rows(new) @ (vectors / np.sqrt(values + 1e-2)) @ vectors.T
    actual = wl.ZCA(eps=1e-2, normalize=normalize).fit(train).transform(new)
    np.testing.assert_allclose(actual, expected.reshape(new.shape), atol=1e-8 * np.abs(expected).max())


def test_zca_takes_a_constant_image_to_zero_and_checks_shapes():
    zca = wl.ZCA().fit(IMAGES)
    assert not zca.transform(np.full((1, 4, 5, 3), 0.1)).any()
    with pytest.raises(wl.WidelimitError, match=r"\(4, 5, 3\).*\(5, 4, 3\)"):
        zca.transform(np.ones((1, 5, 4, 3)))
    with pytest.raises(wl.WidelimitError, match="Raise eps"):
        wl.ZCA(eps=0).fit(IMAGES)


def test_standardize_works_per_channel():
    x = RNG.standard_normal((9, 4, 3)) * [1, 50, 0] + [5, -2, 0.1]
    result = wl.Standardize().fit_transform(x)
    np.testing.assert_allclose(result.mean(axis=(0, 1)), 0, atol=1e-12)
    np.testing.assert_allclose(result.std(axis=(0, 1)), [1, 1, 0])


def test_subsample_is_seeded_and_keeps_proportions():
    y = RNG.permutation(np.repeat(["a", "b", "c"], [600, 395, 5]))
    chosen = wl.subsample(y, 100, seed=3)
    assert np.unique(y[chosen], return_counts=True)[1].tolist() == [60, 39, 1]
    assert np.array_equal(chosen, wl.subsample(y, 100, seed=3))
    assert not np.array_equal(chosen, wl.subsample(y, 100, seed=4))
    assert np.array_equal(wl.subsample(y, 5000), np.arange(1000))
    assert np.array_equal(chosen, wl.subsample(y.astype(object)[:, None], 100, seed=3))


@pytest.mark.parametrize(("y", "cause"), [(100, "a target for each sample"), (["a", None] * 5, "missing values")])
def test_subsample_refuses_what_are_no_targets(y, cause):
    with pytest.raises(wl.WidelimitError, match=cause):
        wl.subsample(y, 4)


@pytest.mark.parametrize("inside", ["", "data"])
def test_a_folder_of_parquet_shards(tmp_path, inside):
    folder = tmp_path / inside
    write_image_set(folder / "train-00000-of-00002.parquet", IMAGES[:2], LABELS[:2], NAMES)
    write_image_set(folder / "train-00001-of-00002.parquet", IMAGES[2:5], LABELS[2:5], NAMES)
    write_image_set(folder / "test-00000-of-00001.parquet", IMAGES[5:], [-1], NAMES)
    (folder / "._train-00000-of-00002.parquet").write_text("left by macOS")
    x, y = wl.read(tmp_path)
    assert x.dtype == np.uint8
    assert np.array_equal(x, IMAGES[:5])
    assert y.tolist() == ["cat", "007", "NA", "NA", "007"]
    x, y = wl.read(tmp_path, split="test")
    assert np.array_equal(x, IMAGES[5:])
    assert y is None
    with pytest.raises(wl.FileFormatError, match="test, train"):
        wl.read(tmp_path, split="validation")
    (folder / "train-00001-of-00002.parquet").unlink()
    with pytest.raises(wl.FileFormatError, match="2 shards"):
        wl.read(tmp_path)


def test_an_image_set_partitioned_by_its_label(tmp_path):
    pq.write_to_dataset(pa.table({"img": list(map(encoded, IMAGES[:3])), "label": list("abc")}), tmp_path, ["label"])
    x, y = wl.read(tmp_path)
    assert np.array_equal(x, IMAGES[:3])
    assert y.tolist() == list("abc")


def test_image_modes_and_rotation(tmp_path):
    grey, turned = IMAGES[0, ..., 0], Image.Exif()
    turned[0x0112] = 3
    cells = [encoded(grey), encoded(np.dstack([IMAGES[1], grey | 255])), encoded(IMAGES[2, ::-1, ::-1], exif=turned)]
    pq.write_table(pa.table({"picture": cells, "a": [1.5, 2, 3], "b": ["x", "y", "z"]}), tmp_path / "set.parquet")
    x, y = wl.read(tmp_path / "set.parquet", target="b")
    assert np.array_equal(x, [np.dstack([grey] * 3), IMAGES[1], IMAGES[2]])
    assert y.tolist() == ["x", "y", "z"]
    assert wl.read(tmp_path)[1] is None


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"img": [encoded(IMAGES[0]), b"text"]}, "row 1 cannot be decoded"),
        ({"img": [encoded(IMAGES[0]), None]}, "row 1 holds no image"),
        ({"img": [encoded(IMAGES[0])] * 2, "label": [1, None]}, "row 1 has no 'label'"),
        ({"img": [encoded(IMAGES[0])], "label": [1], "target": [2]}, "label or target"),
        (dict.fromkeys("ab", (encoded(IMAGES[0]),)), "several columns of encoded images"),
        ({"img": pa.array([], pa.binary())}, "no rows"),
    ],
)
def test_bad_parquet_names_the_cause(tmp_path, columns, message):
    pq.write_table(pa.table(columns), tmp_path / "set.parquet")
    with pytest.raises(wl.FileFormatError, match=message):
        wl.read(tmp_path / "set.parquet")


@pytest.mark.parametrize(
    "names", [("x", "y"), ("X", "Y"), ("images", "labels"), ("arr_0", "arr_1"), ("X_train", "y_train")]
)
def test_npz_under_the_usual_names(tmp_path, names):
    np.savez_compressed(tmp_path / "set.npz", **dict(zip(names, (IMAGES, LABELS), strict=True)))
    x, y = wl.read(tmp_path / "set.npz")
    assert np.array_equal(x, IMAGES)
    assert y.tolist() == LABELS


def test_npz_splits_and_targets(tmp_path):
    np.savez(tmp_path / "set.npz", x_train=IMAGES, y_train=LABELS, x_test=IMAGES[:1], age_test=[31.5])
    assert wl.read(tmp_path / "set.npz", split="test", target="age")[1].tolist() == [31.5]
    assert wl.read(tmp_path / "set.npz", split="test")[1] is None


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": IMAGES}, "called x, but it holds: a"),
        ({"x": IMAGES, "y": [1]}, "each sample a target"),
        ({"x": IMAGES, "y": np.array(LABELS, object)}, "never unpickles"),
        ({"x": [[[np.nan]]]}, "NaN"),
    ],
)
def test_bad_npz_names_the_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(wl.WidelimitError, match=message):
        wl.read(tmp_path / "set.npz")


@pytest.mark.parametrize("name", ["set.npz", "set.parquet"])
def test_missing_empty_and_truncated_files(tmp_path, name):
    path = tmp_path / name
    with pytest.raises(wl.FileFormatError, match="no such file"):
        wl.read(path)
    np.savez(path, x=IMAGES) if name == "set.npz" else write_image_set(path, IMAGES, LABELS, NAMES)
    for contents in (path.read_bytes()[:-30], b""):
        path.write_bytes(contents)
        with pytest.raises(wl.FileFormatError, match="again"):
            wl.read(path)


@pytest.mark.parametrize("names", [("training", "testing"), ("train1", "test1"), ("a_train-00000-of-00001", "a.test")])
def test_training_and_test_files_are_never_merged(tmp_path, names):
    for name, rows in zip(names, (slice(4), slice(4, 6)), strict=True):
        write_image_set(tmp_path / f"{name}.parquet", IMAGES[rows], LABELS[rows], NAMES)
    assert [len(wl.read(tmp_path, split=split)[0]) for split in (None, "test")] == [4, 2]
    write_image_set(tmp_path / "more.parquet", IMAGES, LABELS, NAMES)
    with pytest.raises(wl.FileFormatError, match=r"more\.parquet belongs to no split"):
        wl.read(tmp_path)


def test_other_ordinary_layouts(tmp_path):
    write_image_set(tmp_path / "part-00000-of-00001.parquet", IMAGES, LABELS, ["crane", "owl", "crane"])
    assert wl.read(tmp_path)[1].tolist()[:3] == ["crane (0)", "owl", "crane (2)"]
    for extra in ({"train_idx": [0]}, {"x_test": IMAGES[:1], "y_test": [1]}):
        np.savez(tmp_path / "set.npz", x=IMAGES, y=np.char.encode(["é"] * 6, "utf-8"), **extra)
        assert wl.read(tmp_path / "set.npz")[1].tolist() == ["é"] * 6


def test_preprocessing_never_silently_erases_the_data():
    x = RNG.standard_normal((9, 3))
    for step in (wl.Standardize(), wl.ZCA()):
        for scale in (1e-200, 1e200):
            np.testing.assert_allclose(step.fit_transform(scale * x), step.fit_transform(x), atol=1e-9)
    with pytest.raises(wl.WidelimitError, match="every sample into 0"):
        wl.ZCA().fit(x[:, :1])
