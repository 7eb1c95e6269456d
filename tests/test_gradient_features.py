"""Projected gradients, against autograd's kernel, from every form of samples, and in stores, clusters and files."""

import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from test_empirical import MODULES, TOKENS, Custom, by_autograd, expected_for
from torch import nn
from torch.utils import data

import widelimit as wl
from widelimit.empirical import projection
from widelimit.features import gradients

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def mean_kernel(full):
    return np.einsum("mnaa->mn", full) / full.shape[2]


def error(found, expected):
    """The root mean square, as a share of √(k(x, x) k(x', x'))."""
    lengths = np.sqrt(expected.diagonal())
    return np.sqrt(np.mean(((found - expected) / np.outer(lengths, lengths)) ** 2))


def assert_same(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-5 * np.abs(expected).max())


class Reader(nn.Module):
    """Attention over tokens, of which 0 is padding."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(30, 32), nn.Linear(32, 2)
        self.layer = nn.TransformerEncoderLayer(32, 4, 256, batch_first=True)

    def forward(self, tokens, mask=None):
        mask = torch.ones_like(tokens) if mask is None else mask
        mixed = self.layer(self.embed(tokens), src_key_padding_mask=mask == 0)
        return self.head((mixed * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def dense():
    return nn.Sequential(nn.Linear(20, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 3))


def convolutional():
    layers = nn.Conv2d(3, 48, 3), nn.BatchNorm2d(48), nn.ReLU(), nn.Conv2d(48, 64, 3), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(256, 2))


FAMILIES = {
    "dense": (dense, lambda: torch.randn(12, 20)),
    "convolutional": (convolutional, lambda: torch.randn(12, 3, 6, 6)),
    "attention": (Reader, lambda: torch.randint(30, (12, 5))),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_error_falls_as_the_root_of_the_columns(family):
    module, x = (make() for make in FAMILIES[family])
    expected = mean_kernel(expected_for(module, x))
    for columns in (32, 512, 8192):  # the fourth root would be four times too high at the last
        errors = [error(wl.GradientFeatures(module, columns, seed=seed)(x), expected) for seed in range(6)]
        assert 0.4 < np.sqrt(np.mean(np.square(errors)) * columns) < 2


def test_entries_that_neighbour_or_recur_do_not_meet_for_every_seed():
    module, x = (
        nn.Sequential(nn.Linear(1024, 32), nn.Tanh(), nn.Linear(32, 1)),
        torch.randn(12, 1024) * 3 / torch.arange(1, 1025),
    )
    expected = wl.empirical_ntk(module, x)
    found = (wl.GradientFeatures(module, 1024, seed=seed)(x) for seed in range(4))
    assert np.mean([error(one, expected) for one in found]) < 2 / 32
    tokens, table = torch.tensor([[5], [69]]), nn.Embedding(200, 1)
    assert np.mean([abs(wl.GradientFeatures(table, 64, seed=seed)(tokens)[0, 1]) for seed in range(8)]) < 0.2


@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:The output has no gradient")
@pytest.mark.parametrize("case", MODULES)
def test_any_module_gets_the_same_columns_by_every_route(case, monkeypatch):
    build, shape = MODULES[case]
    module = build().double()
    x = torch.randint(4, (5, 3)) if shape == TOKENS else torch.randn(5, *shape, dtype=torch.float64)
    features = wl.GradientFeatures(module, 3000)
    monkeypatch.setattr(projection, "_MULTIPLICATIONS_PER_COLUMN", 10**9)
    formed = features.transform(x)
    assert error(formed @ formed.T, mean_kernel(expected_for(module, x))) < 4 / np.sqrt(3000)

    monkeypatch.setattr(projection, "_MULTIPLICATIONS_PER_COLUMN", 0)
    monkeypatch.setattr(gradients, "_OUTPUTS_AT_ONCE", (2,))
    assert_same(features.transform(x), formed)
    whole = gradients.Differentiator
    monkeypatch.setattr(
        gradients, "Differentiator", lambda function, survey, _, vmap: whole(function, survey, (), vmap)
    )
    monkeypatch.setattr(whole, "probed", ())
    assert_same(features.transform(x), formed)


def test_passes_that_are_replayed_give_the_same_columns(monkeypatch):
    features, x = wl.GradientFeatures(convolutional(), 100), torch.randn(9, 3, 6, 6)
    expected = features.transform(x)
    monkeypatch.setattr(gradients, "_LARGEST_PASS", 0)
    assert_same(features.transform(x), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_gradient_of_a_large_weight_is_never_formed():
    program = """
import pathlib, torch, widelimit as wl
wl.GradientFeatures(torch.nn.Linear(2, 2), 8).transform(torch.ones(2, 2))
features = wl.GradientFeatures(torch.nn.Sequential(torch.nn.Linear(2000, 2000), torch.nn.Linear(2000, 16)), 512)
peak = lambda: int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
pathlib.Path("/proc/self/clear_refs").write_text("5")
before = peak()
features.transform(torch.randn(300, 2000), memory="100MB")  # one sample's gradients take 256 MB
print(peak() - before)
"""
    assert int(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout) < 100e6


X, Y = np.random.default_rng(0).standard_normal((30, 20), np.float32), np.arange(30) % 3
PAIRS = data.TensorDataset(torch.tensor(X), torch.tensor(Y))
SENTENCES = [np.random.default_rng(at).integers(1, 30, 2 + at % 4).tolist() for at in range(10)]


class Listed(data.Dataset):
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, at):
        return self.items[at]


class Stream(data.IterableDataset):
    def __iter__(self):
        buffer = np.empty(20, np.float32)
        for buffer[:], label in zip(X, Y, strict=True):
            yield buffer, label


class Noise(data.IterableDataset):
    def __iter__(self):
        return iter(torch.randn(3, 20))


def padded(sentences):
    tokens = nn.utils.rnn.pad_sequence([torch.tensor(one) for one in sentences], batch_first=True)
    return {"tokens": tokens, "mask": (tokens > 0).long()}


@pytest.mark.parametrize(
    ("source", "rows"),
    [
        (X.tolist(), slice(None)),
        (PAIRS, slice(None)),
        (data.TensorDataset(torch.tensor(X)), slice(None)),
        (Listed([{"input": row, "label": 1} for row in X]), slice(None)),
        (data.Subset(PAIRS, [7, 2]), [7, 2]),
        (data.DataLoader(PAIRS, 8, shuffle=True, drop_last=True), slice(None)),
        (data.DataLoader(PAIRS, 8, sampler=data.SubsetRandomSampler([7, 2, 4])), [2, 4, 7]),
        (data.DataLoader(PAIRS, batch_sampler=[[7, 2], [4]]), [7, 2, 4]),
        (data.DataLoader(Listed([(X[:9], Y[:9]), (X[9:], Y[9:])]), None), slice(None)),
        (data.DataLoader(Stream(), 4), slice(None)),
        (Stream(), slice(None)),
        (data.DataLoader(Listed([(X[:9], Y[:9]), (X[9:], Y[9:])]), None, shuffle=True), slice(None)),
        (data.DataLoader(PAIRS, None, sampler=data.BatchSampler(data.RandomSampler(PAIRS), 8, True)), slice(None)),
        (data.DataLoader(PAIRS, 8, sampler=data.DistributedSampler(PAIRS, 1, 0)), slice(None)),
        (Listed([(row, 1, at, "path") for at, row in enumerate(X)]), slice(None)),
        (Listed([{"image": row, "label": 1, "index": at} for at, row in enumerate(X)]), slice(None)),
        (Listed([{"input": row, "index": at} for at, row in enumerate(X)]), slice(None)),
        (Listed([[row.tolist(), 1] for row in X]), slice(None)),
        (Listed([(row, row) for row in X]), slice(None)),
    ],
)
def test_datasets_and_loaders_give_the_columns_of_their_samples(source, rows):
    features, state = wl.GradientFeatures(dense(), 64), torch.get_rng_state()
    assert_same(features.transform(source), features.transform(X)[rows])
    assert torch.equal(torch.get_rng_state(), state)


def test_sentences_of_unequal_length_padded_or_not():
    features, batch = wl.GradientFeatures(Reader(), 64), padded(SENTENCES)
    expected = np.concatenate([features.transform([one]) for one in SENTENCES])
    sources = [
        batch,
        Listed(SENTENCES),
        Listed([{"tokens": one, "labels": 0} for one in SENTENCES]),
        data.DataLoader(SENTENCES, 4, collate_fn=padded),
        data.TensorDataset(*batch.values()),
        data.TensorDataset(*batch.values(), torch.zeros(10)),
        Listed([(one, 1, at) for at, one in enumerate(SENTENCES)]),
        Listed([((one,), [1.5, 2.5]) for one in SENTENCES]),
    ]
    for source in sources:
        assert_same(features.transform(source), expected)
    assert_same(np.asarray(wl.gram(2 * features, padded(SENTENCES[:2]), batch)), 2 * expected[:2] @ expected.T)
    exact = wl.EmpiricalKernel(features._function.module)
    assert_same((exact + features)(batch), exact(batch) + expected @ expected.T)


def test_a_model_from_transformers():
    import transformers

    config = transformers.DistilBertConfig(vocab_size=30, dim=32, n_layers=2, n_heads=2, hidden_dim=64)
    module = transformers.DistilBertForSequenceClassification(config).eval()
    found = wl.GradientFeatures(module, 4096, output="logits")(Listed([{"input_ids": one} for one in SENTENCES[:5]]))
    full = by_autograd(lambda at: module(torch.tensor([SENTENCES[at]])).logits, [*module.parameters()], 5)
    assert error(found, mean_kernel(full)) < 4 / 64


class Jittered(Listed):
    def __getitem__(self, at):
        return self.items[at] * (1 if torch.rand(()) < 0.5 else -1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wl.GradientFeatures(dense(), 0), "n_features must be a whole number"),
        (lambda: wl.GradientFeatures(wl.mlp(1), 8), "Build one with to_torch"),
        (lambda: wl.GradientFeatures(dense(), 8).transform(Listed([])), "x1? is empty"),
        (lambda: wl.GradientFeatures(dense(), 8).transform(Jittered(X)), "random augmentation"),
        (lambda: wl.GradientFeatures(dense(), 8).transform(Noise()), "random augmentation"),
        (lambda: wl.GradientFeatures(Reader(), 8)(Listed([([1, 2], [0.5, 2])])), "label, or the argument 'mask'"),
        (
            lambda: wl.KernelClassifier(wl.GradientFeatures(convolutional(), 8), flips=True).fit(
                np.ones((4, 3, 6, 6)), Y[:4]
            ),
            "channels last",
        ),
        (
            lambda: wl.GradientFeatures(dense(), 8).transform(Listed([X[0], X[1] * np.nan])),
            "Sample 1 of x1? contains NaN",
        ),
        (lambda: wl.GradientFeatures(dense(), 8).transform(X[:, :5]), "fails on these inputs"),
        (lambda: wl.GradientFeatures(dense(), 8).transform(X, memory="20kB"), "The gradient of one sample"),
        (lambda: wl.GradientFeatures(nn.Embedding(30, 2), 8).transform(Listed(SENTENCES)), "4 outputs for one sample"),
        (
            lambda: wl.GradientFeatures(dense(), 8)(data.DataLoader(PAIRS, sampler=data.RandomSampler(PAIRS, True))),
            "other samples in each epoch",
        ),
        (lambda: wl.empirical_ntk(dense(), PAIRS), "here must be an array"),
        (lambda: wl.KernelRegressor().fit(data.DataLoader(PAIRS), Y), "here must be an array"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(wl.WidelimitError, match=message):
        call()


@pytest.fixture
def computed(monkeypatch):
    """The number of samples in each computation of columns."""
    counts, columns = [], wl.GradientFeatures._columns
    monkeypatch.setattr(
        wl.GradientFeatures, "_columns", lambda self, x, *rest: counts.append(len(x)) or columns(self, x, *rest)
    )
    return counts


@pytest.mark.parametrize("source", [X, data.DataLoader(PAIRS, 7, shuffle=True)], ids=["array", "loader"])
def test_a_store_resumes_and_serves_later_jobs(source, computed, tmp_path):
    def interrupt(done, total):
        if 2 * done >= total:
            raise KeyboardInterrupt

    features = wl.GradientFeatures(module := dense(), 16)
    with pytest.raises(KeyboardInterrupt):
        features.transform(source, store=tmp_path, progress=interrupt)
    found = wl.GradientFeatures(copy.deepcopy(module), 16).transform(source, store=tmp_path)
    cross = np.asarray(wl.gram(features, X[:2], source, store=tmp_path))
    assert sum(computed) == len(X) + 2
    assert_same(found, expected := features.transform(X))
    assert_same(cross, expected[:2] @ expected.T)


def test_a_store_tells_modules_seeds_and_the_names_of_inputs_apart(tmp_path):
    class Two(nn.Linear):
        def forward(self, a, b):
            return super().forward(outside["gain"] * a + b)

    module, outside, a, b = Two(20, 1), {}, X[:2], X[2:4]
    for gain, seed, inputs in [
        (2, 0, {"a": a, "b": b}),
        (3, 0, {"a": a, "b": b}),
        (3, 1, {"a": a, "b": b}),
        (3, 1, {"b": a, "a": b}),
    ]:
        features, outside["gain"] = wl.GradientFeatures(module, 16, seed=seed), gain
        assert_same(features.transform(inputs, store=tmp_path), features.transform(inputs))


def test_the_workers_of_a_cluster_compute_them(client, computed):
    features = wl.GradientFeatures(dense(), 16)
    found = features.transform(data.DataLoader(PAIRS, 7), client=client)
    model = wl.KernelRegressor(features, ridge=0.1, client=client).fit(PAIRS, Y)
    predicted = model.predict(X[:3])
    assert not computed
    assert_same(found, features.transform(X))
    np.testing.assert_allclose(predicted, wl.KernelRegressor(features, ridge=0.1).fit(X, Y).predict(X[:3]), atol=1e-3)


def test_error_bars_are_those_of_bayesian_regression_on_the_columns():
    features = wl.GradientFeatures(dense(), 16)
    known, new, y = features.transform(X[:25]), features.transform(X[25:]), Y[:25].astype(float)
    model = wl.KernelRegressor(features, ridge=0.5, fit_intercept=False).fit(data.Subset(PAIRS, range(25)), y)
    mean, std = model.predict(data.DataLoader(data.Subset(PAIRS, range(25, 30))), return_std=True, noise=False)
    inverse = np.linalg.inv(known.T @ known + 0.5 * np.eye(16))
    scale = y @ np.linalg.solve(known @ known.T + 0.5 * np.eye(25), y) / 25
    np.testing.assert_allclose(mean, new @ inverse @ known.T @ y, atol=1e-4)
    np.testing.assert_allclose(std**2, scale * 0.5 * np.vecdot(new @ inverse, new), rtol=1e-3)


KERNELS = {
    "exact": lambda module: wl.EmpiricalKernel(module, reduce="trace", parameters="head"),
    "features": lambda module: wl.GradientFeatures(module, 32, seed=3),
    "multiple": lambda module: 2 * wl.GradientFeatures(module, 4),
}
SAMPLES = {
    "array": lambda: padded(SENTENCES)["tokens"].numpy(),
    "dict": lambda: padded(SENTENCES),
    "tuple": lambda: tuple(padded(SENTENCES).values()),
    "dataset": lambda: Listed([{"tokens": torch.tensor(one)} for one in SENTENCES]),
}


@pytest.mark.parametrize(
    ("kernel", "form"), [*(("features", form) for form in SAMPLES), ("exact", "dict"), ("multiple", "dataset")]
)
def test_a_saved_model_takes_its_module_again(kernel, form, tmp_path):
    module, x = Reader(), SAMPLES[form]()
    model = wl.KernelRegressor(KERNELS[kernel](module), ridge=0.1).fit(x, Y[:10])
    wl.save(model, tmp_path / "model.wl")
    (again := Reader()).load_state_dict(module.state_dict())
    for loaded in (
        wl.load(tmp_path / "model.wl", module=again.requires_grad_(False)),
        pickle.loads(pickle.dumps(model)),
    ):
        assert repr(loaded) == repr(model)
        np.testing.assert_allclose(loaded.predict(x, return_std=True), model.predict(x, return_std=True), atol=1e-4)
    assert (tmp_path / "model.wl").stat().st_size < 20_000  # the weights take 90,000 bytes


def test_loading_refuses_any_other_module(tmp_path):
    def first(result):
        return result[:, 0]

    module, other, path = dense(), dense(), tmp_path / "model.wl"
    kernel = wl.GradientFeatures(module, 32, output=first) + wl.EmpiricalKernel(other)
    wl.save(model := wl.KernelClassifier(kernel).fit(X, Y), path)
    loaded = wl.load(path, module=[other, module], output=first)
    np.testing.assert_allclose(loaded.predict_proba(X[:4]), model.predict_proba(X[:4]), atol=1e-6)
    rewired = copy.deepcopy(module)
    rewired[1] = nn.Tanh()
    for given, output, message in [
        (None, None, r"load\(path, module=module\)"),
        ([other, module], None, "output=function"),
        (module, first, "other weights than the Sequential"),
        ([other, rewired], first, "its gradients are not those of the fit"),
        ([other, module], lambda result: result[:, 1], "its gradients are not those of the fit"),
        (module.state_dict(), first, "must be a torch.nn.Module"),
    ]:
        with pytest.raises(wl.WidelimitError, match=message):
            wl.load(path, module=given, output=output)


def test_loading_refuses_columns_that_differ_though_their_kernel_does_not(tmp_path):
    module = dense().bfloat16()
    model = wl.KernelRegressor(wl.GradientFeatures(module, 32, output=torch.positive)).fit(
        torch.tensor(X).bfloat16(), Y
    )
    wl.save(model, tmp_path / "model.wl")
    with pytest.raises(wl.WidelimitError, match="its gradients are not those of the fit"):
        wl.load(tmp_path / "model.wl", module=module, output=torch.negative)
    two = model.kernel + wl.GradientFeatures(module, 32, output=torch.tanh)
    with pytest.raises(wl.WidelimitError, match="load takes only one"):
        wl.save(wl.KernelRegressor(two).fit(X, Y), tmp_path / "model.wl")


def fixed_module():
    """With each way into the projection: an embedding, a convolution, a product and plain vectors."""
    module = Custom(
        lambda m, x: m.conv(m.embed(x).mT).tanh().mean(2) @ m.last,
        embed=nn.Embedding(9, 3),
        conv=nn.Conv1d(3, 4, 2),
        last=nn.Parameter(torch.empty(4, 2)),
    )
    for weight in module.parameters():
        weight.data = (torch.arange(weight.numel()) * 5 % 7 - 3).view_as(weight) / 4
    return module


def test_a_model_of_version_2_still_predicts_the_same():
    recorded = json.loads((FIXTURES / "models_v2.json").read_text())["gradients"]
    model = wl.load(FIXTURES / "gradients_v2.wl", module=fixed_module())
    found = model.predict(np.array(recorded["tokens"]), return_std=True)
    np.testing.assert_allclose(found, recorded["mean_and_std"], rtol=1e-4)
