"""Dropout after preprocessing, windows far wider than their input, and sets of many sizes."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

import widelimit as wl
from widelimit.engines import by_size
from widelimit.engines.compiled.images import ImageEvaluator
from widelimit.engines.reference import ReferenceEvaluator

HEAD = wl.Serial(wl.Dense(4), wl.Relu(), wl.Dropout(0.5), wl.Dense(1))
DROPPING = wl.Kernel(wl.Serial(wl.Flatten(), HEAD))


@pytest.mark.parametrize("kernel", [DROPPING, 2 * DROPPING + wl.Rbf(1.0), wl.Composed(wl.Linear(), HEAD)])
def test_a_whitened_training_sample_keeps_its_mask_in_any_batch(kernel):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((300, 4, 4, 3)), rng.standard_normal(300)
    model = wl.KernelRegressor(kernel, ridge=1e-9, preprocess=wl.ZCA()).fit(x, y)
    for rows in (slice(3, 4), slice(5, 42), slice(290, 297)):
        np.testing.assert_allclose(model.predict(x[rows]), y[rows], atol=1e-5)  # it interpolates


def test_a_whitened_mirror_image_keeps_its_mask():
    x, y = np.random.default_rng(0).standard_normal((100, 3, 3, 1)), np.arange(100) % 2
    settings = {"ridge": 1e-9, "preprocess": wl.ZCA(), "flips": True}
    model = wl.KernelClassifier(DROPPING, **settings).fit(x, y)
    outputs = model.decision_function(x[:9, :, ::-1])
    np.testing.assert_allclose(outputs, (2 * y[:9] - 1) * abs(outputs[0]), atol=1e-5)


@pytest.mark.parametrize("engine", ["cpu", "reference"])
@pytest.mark.parametrize(("padding", "share"), [("same", 1 / 3), ("circular", 1.0)])
def test_a_wide_dilation_stays_within_memory(engine, padding, share):
    """Its outer taps meet zeros, or wrap around to the middle one. With qk_std=0, attention is a mean."""
    x = np.random.default_rng(0).standard_normal((12, 16, 2))
    net = wl.Serial(wl.Conv(2, dilation=1024, padding=padding), wl.Attention(2, qk_std=0), wl.GlobalAvgPool())
    kernel = wl.Kernel(net, kind="nngp", engine=engine)
    kernel(x[:2])
    tracemalloc.start()
    try:
        found, peak = kernel(x, memory="40MB"), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(found, share * x.mean(1) @ x.mean(1).T / 2, atol=1e-14)
    assert peak < 40e6


@pytest.mark.parametrize(
    "layer", [wl.Conv(2, padding=10**7), wl.Conv(2, dilation=10**9), wl.AvgPool(2, padding=10**7)], ids=repr
)
def test_endless_padding_is_refused_at_once(layer):
    with pytest.raises(wl.ArchitectureError, match=r"Layer 1 \(\w+\) needs an axis of"):
        wl.Kernel(wl.Serial(layer, wl.Flatten())).path((3, 2))


def test_tokens_that_float64_would_merge_are_refused():
    with pytest.raises(wl.WidelimitError, match="at most 2"):
        wl.Embedding(2**53 + 2, 4)


def test_an_odd_size_leaves_the_common_one_compiled(monkeypatch):
    rng, pairs, tile = np.random.default_rng(0), [], ImageEvaluator.tile
    x = [rng.standard_normal((3 if at in (2, 5) else 4, 4, 2)) for at in range(9)]
    x[7] = x[0]
    net = wl.Serial(wl.Conv(2), wl.Relu(), wl.Dropout(0.1), wl.GlobalAvgPool())
    kernel, expected = wl.Kernel(net, engine="cpu"), wl.Kernel(net, engine="reference")(x)

    def counted(self, first, second, wanted, *rest):
        pairs.append(wanted.sum())
        return tile(self, first, second, wanted, *rest)

    monkeypatch.setattr(by_size, "_VALUES_WORTH_COMPILING", 10 * 16**2)
    monkeypatch.setattr(ImageEvaluator, "tile", counted)
    allowed = kernel.precision * expected.diagonal().min()
    np.testing.assert_allclose(found := kernel(x), expected, rtol=0, atol=allowed)
    assert sum(pairs) == 7 * 6 // 2 - 1
    np.testing.assert_array_equal(found.diagonal(), kernel.diag(x))
    np.testing.assert_allclose(kernel(x[:5], x[3:]), expected[:5, 3:], rtol=0, atol=allowed)


def test_one_long_sample_does_not_shrink_the_tiles(monkeypatch):
    rng, tiles, tile = np.random.default_rng(0), [], by_size.BySize.tile
    x = [rng.integers(0, 5, length) for length in [200] + [5] * 30]
    kernel = wl.Kernel(wl.Serial(wl.Embedding(5, 4), wl.GlobalAvgPool()), kind="nngp", engine="reference")
    monkeypatch.setattr(by_size.BySize, "tile", lambda *given: tiles.append(tile(*given)))
    shares = np.array([np.bincount(tokens, minlength=5) / len(tokens) for tokens in x])
    np.testing.assert_allclose(kernel(x, memory="10MB"), shares @ shares.T, atol=1e-14)
    assert len(tiles) == 1


def test_samples_of_one_size_share_a_tile(monkeypatch):
    rng, groups, prepare = np.random.default_rng(0), [], by_size.BySize.prepare
    x = [rng.integers(0, 5, 6 - at % 3) for at in range(12)]
    x[9] = x[0]
    kernel = wl.Kernel(wl.Serial(wl.Embedding(5, 4), wl.GlobalSumPool()), kind="nngp", engine="reference")

    def counted(self, block):
        groups.append(len(block.rows_by_shape()))
        return prepare(self, block)

    monkeypatch.setattr(by_size.BySize, "prepare", counted)
    monkeypatch.setattr(ReferenceEvaluator, "largest_tile", 4)
    counts = np.array([np.bincount(tokens, minlength=5) for tokens in x])
    np.testing.assert_allclose(kernel(x), counts @ counts.T, atol=1e-13)
    assert set(groups) == {1}
    np.testing.assert_allclose(kernel(x[:7], x[2:]), counts[:7] @ counts[2:].T, atol=1e-13)


def test_a_preset_needs_no_depth():
    x, y = np.random.default_rng(0).integers(0, 3, (6, 4)), [0, 1] * 3
    bare, numbered = (
        wl.AutoClassifier(net=name, engine="reference").fit(x, y).estimator_.kernel_
        for name in ("transformer", "transformer2")
    )
    assert bare == numbered


def test_masked_tokens_are_dropped(tmp_path):
    cells = {"input_ids": [[4, 2, 0], [0, 1, 3]], "attention_mask": [[1, 1, 0], [1, 1, 1]], "label": [0, 1]}
    pd.DataFrame(cells).to_parquet(path := tmp_path / "tokens.parquet")
    assert [list(tokens) for tokens in wl.read(path)[0]] == [[4, 2], [0, 1, 3]]
    pd.DataFrame(cells | {"attention_mask": [[1], [1]]}).to_parquet(path)
    with pytest.raises(wl.WidelimitError, match="one value for each token"):
        wl.read(path)


@pytest.mark.parametrize("lengths", [(1, 2), (1, 1)])
def test_a_file_of_graphs_may_have_no_edges(tmp_path, lengths):
    np.savez(path := tmp_path / "graphs.npz", x=np.ones((sum(lengths), 1)), lengths=lengths, edges=[], y=[0.5, 1.5])
    assert list(wl.read(path)[0]) == [wl.Graph(np.ones((count, 1)), []) for count in lengths]
