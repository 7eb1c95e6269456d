"""Networks on tokens, graphs, volumes and samples of unequal size: estimators, files and the command line."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner
from unequal import adjacency, graphs, images, sequences, tokens

import widelimit as wl
from widelimit._util.array_files import read_arrays, write_arrays
from widelimit.cli.app import app

FIXTURES = Path(__file__).parent / "fixtures"
Y = np.random.default_rng(1).standard_normal(8)
POOLED = wl.Serial(wl.Conv(8, b_std=0.5), wl.Erf(), wl.GlobalAvgPool())
TEXT, GNN = wl.transformer(1, vocabulary=5), wl.gnn(1, normalize=None)


def volumes(count, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal((2, 2, rng.integers(2, 4), 1)) for _ in range(count)]


CASES = {"tokens": (TEXT, tokens), "graphs": (GNN, graphs), "images": (POOLED, images), "volumes": (POOLED, volumes)}
every_case = pytest.mark.parametrize(("net", "make"), CASES.values(), ids=CASES)


def reference(net, **settings):
    return wl.Kernel(net, engine="reference", **settings)


def ridge_regression(kernel, x, y, new):
    return kernel(new, x) @ np.linalg.solve(kernel(x) + 0.1 * np.eye(len(x)), y)


def regressor(kernel, **settings):
    return wl.KernelRegressor(kernel, ridge=0.1, fit_intercept=False, **settings)


def run(command, status=0):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@every_case
def test_a_model_survives_a_store_a_file_and_a_pickle(net, make, tmp_path):
    x, new, kernel = make(8), make(3, seed=1), 2 * reference(net) + reference(net, kind="nngp")
    wl.save(model := regressor(kernel, store=tmp_path / "store").fit(x, Y), tmp_path / "model.wl")
    loaded, expected = wl.load(tmp_path / "model.wl"), ridge_regression(kernel, x, Y, new)
    assert loaded.kernel_.fingerprint == kernel.fingerprint
    loaded.kernel_ = kernel  # a file has no engine, and compiling takes seconds
    for found in (model, loaded, pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(found.predict(new), expected)
    for kept, given in zip(loaded.x_train_, x, strict=True):
        np.testing.assert_array_equal(kept, given, strict=True)


@pytest.mark.parametrize("name", ["tokens", "images", "volumes"])
def test_a_model_of_one_size_predicts_others(name):
    net, make = CASES[name]
    x = np.stack([sample for sample in make(60) if sample.shape == make(1)[0].shape][:8])
    others, model = [sample for sample in make(9, seed=1) if sample.shape != x.shape[1:]], regressor(reference(net))
    expected = ridge_regression(reference(net), x, Y, others)
    np.testing.assert_allclose(model.fit(x, Y).predict(others), expected)
    np.testing.assert_allclose(model.predict(others[0][None], return_std=True)[0], expected[:1])


def test_folded_flips_hold_for_images_of_another_size():
    x, new = np.random.default_rng(0).random((6, 3, 3, 1)), [image / 255 for image in images(3)]
    found = wl.KernelClassifier(reference(POOLED), ridge=0.1, flips=True).fit(x, [0, 1] * 3)
    both = wl.KernelClassifier(reference(POOLED), ridge=0.1).fit(np.concatenate([x, x[:, :, ::-1]]), [0, 1] * 6)
    assert found.flips_ == "folded"
    np.testing.assert_allclose(found.decision_function(new), both.decision_function(new))


def test_composed_continues_the_network():
    body, head = [wl.Conv(8), wl.Erf(), wl.GlobalAvgPool(), wl.Dense(8)], [wl.Relu(), wl.Dense(1)]
    composed = wl.Composed(reference(wl.Serial(*body), kind="nngp"), wl.Serial(*head))
    whole, wide = reference(wl.Serial(*body, *head), kind="nngp"), np.arange(6.0).reshape(1, 2, 3, 1)
    for pair in ((images(4),), (images(3), images(1)), (wide, wide.reshape(1, 3, 2, 1))):
        np.testing.assert_allclose(composed(*pair), whole(*pair), rtol=1e-7)


def test_a_bad_sample_has_its_own_number_and_leaves_no_work(tmp_path):
    bad, message = [*tokens(7), [0, 5]], r"Sample 7 of \w+ \(counting from 0\) has the token 5"
    model, kernel = regressor(reference(TEXT), store=tmp_path), wl.Composed(2 * reference(TEXT), wl.Relu())
    for call in (kernel, kernel.diag, lambda x: wl.gram(kernel, x), lambda x: model.fit(x, Y, np.arange(8) % 2)):
        with pytest.raises(wl.WidelimitError, match=message):
            call(bad)
    assert not list(tmp_path.iterdir())
    with pytest.raises(wl.WidelimitError, match=message):
        model.fit(tokens(8), Y).predict(bad)


def test_a_size_that_the_network_does_not_take_is_refused():
    model = regressor(reference(wl.Serial(wl.Conv(4), wl.Flatten()))).fit(np.ones((8, 3, 2)).cumsum(axis=0), Y)
    with pytest.raises(wl.WidelimitError, match=r"fitted on samples of shape \(3, 2\), but .* \(4, 2\).*Flatten"):
        model.predict(np.ones((1, 4, 2)))
    with pytest.raises(wl.WidelimitError, match="X has 3 features, but KernelRegressor is expecting 2"):
        regressor(reference(wl.mlp(1))).fit(np.eye(8, 2), Y).predict(np.ones((1, 3)))
    with pytest.raises(wl.WidelimitError, match=r"preprocessed X .* whole numbers"):
        regressor(reference(TEXT), preprocess=wl.Standardize()).fit(np.eye(8, 3), Y)


def test_a_file_of_graphs_still_predicts_by_its_formula(tmp_path):
    """It holds `regressor(Kernel(Serial(Aggregate(), GlobalSumPool(), Dense(1))))`, with pairs and weights."""

    def sums(given):
        return np.array([((adjacency(one) + np.eye(len(one.nodes))) @ one.nodes).sum(axis=0) for one in given])

    model, new = wl.load(FIXTURES / "graphs_v2.wl"), graphs(3, seed=1)
    model.kernel_ = reference(model.kernel_.net)
    expected = ridge_regression(
        lambda a, b=None: sums(a) @ sums(b or a).T / 2, list(model.x_train_), model.y_train_, new
    )
    np.testing.assert_allclose(model.predict(new), expected)

    description, arrays = read_arrays(FIXTURES / "graphs_v2.wl", "widelimit-model", 2)
    arrays[description["fitted"]["x_train_"]["nodes"]["shapes"]["name"]][0, 0] += 1
    (path := tmp_path / "model.wl").touch()
    write_arrays(path, "widelimit-model", 2, description, arrays)
    with pytest.raises(wl.FileFormatError, match="damaged"):
        wl.load(path)


ROWS = np.random.default_rng(0).integers(0, 4, (8, 3))


@pytest.mark.parametrize(
    ("setting", "net", "x", "new"),
    [
        ("transformer1", TEXT, tokens(8, vocabulary=4), [[4, 0]]),
        (TEXT, TEXT, ROWS, tokens(3)),
        ("transformer1", wl.transformer(1), pd.Series(sequences(8)), sequences(3, seed=1)),
        (None, wl.gnn(3), graphs(8), graphs(3, seed=1)),
        (POOLED, POOLED, volumes(8), volumes(3, seed=1)),
    ],
)
def test_automatic_models_leave_the_samples_as_they_are(setting, net, x, new):
    model = wl.AutoRegressor(net=setting, ridge=0.1, engine="reference").fit(x, Y)
    np.testing.assert_allclose(model.predict(new), wl.KernelRegressor(reference(net), ridge=0.1).fit(x, Y).predict(new))


@pytest.mark.parametrize(
    ("settings", "x", "message"),
    [
        ({}, tokens(8), 'net="transformer2"'),
        ({"net": "transformer1", "preprocess": "standard"}, ROWS, "Tokens cannot be preprocessed"),
        ({"net": "transformer1"}, pd.DataFrame({"dna": ["ACGT"] * 8}), "takes tokens, .* dna"),
        ({"net": "gnn1"}, sequences(8), "needs edges"),
        ({"preprocess": "zca"}, graphs(8), "ZCA takes only"),
        ({"features": 8}, graphs(8), "features= takes only"),
        ({"net": "wide_resnet12"}, images(8), r"depth 6n \+ 4"),
        ({"net": "gnn0"}, graphs(8), "such as wide_resnet16"),
    ],
)
def test_automatic_models_say_what_they_cannot_take(settings, x, message):
    with pytest.raises(wl.WidelimitError, match=message):
        wl.AutoRegressor(**settings).fit(x, Y)


def test_a_data_frame_may_be_one_column_of_samples():
    model = wl.AutoRegressor(engine="reference").fit(pd.DataFrame({"molecule": graphs(8)}), Y)
    assert list(model.estimator_.x_train_) == graphs(8)


def test_a_tables_model_refuses_graphs():
    with pytest.raises(wl.WidelimitError, match="table's model takes only arrays"):
        wl.AutoRegressor(net="mlp", engine="reference").fit(pd.DataFrame(ROWS), Y).predict(graphs(2))


UNWEIGHTED = graphs(16)[::2]


def write_npz(path, x):
    parts = [getattr(sample, "nodes", sample) for sample in x]
    starts, arrays = np.cumsum([0, *map(len, parts)]), {"x": np.concatenate(parts), "lengths": [*map(len, parts)]}
    if isinstance(x[0], wl.Graph):
        arrays["edges"] = np.vstack([graph.edges + start for graph, start in zip(x, starts, strict=False)])[::-1]
    np.savez(path, y=Y, **arrays)


def write_parquet(path, x):
    if isinstance(x[0], wl.Graph):
        columns = {"node_feat": [one.nodes.tolist() for one in x], "edge_index": [one.edges.T.tolist() for one in x]}
    else:
        columns = {"input_ids": x, "text": "unused"}
    pd.DataFrame(columns | {"y": Y}).to_parquet(path)


@pytest.mark.parametrize(("name", "write"), [("data.npz", write_npz), ("data.parquet", write_parquet)])
@pytest.mark.parametrize(("preset", "net", "x"), [("transformer1", TEXT, tokens(8)), ("gnn2", wl.gnn(2), UNWEIGHTED)])
def test_the_command_line_does_what_python_does(name, write, preset, net, x, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(name, x)
    run(f"fit {name} --net {preset} --ridge 0.1 --engine reference -o m.wl")
    printed = run(f"predict m.wl {name} --engine reference --plain").stdout.split()[1:]
    expected = wl.KernelRegressor(reference(net), ridge=0.1).fit(x, Y).predict(x)
    np.testing.assert_allclose(np.array(printed, float), expected, rtol=1e-5)
    if name == "data.npz":
        run(f"evaluate m.wl {name} --engine reference --limit 4 --report r.html")
        assert (">nodes<" if net is not TEXT else ">x[0]<") in Path("r.html").read_text()
        assert json.loads(run(f"fit {name} --net {preset} --engine reference --dry-run --json").stdout)["n"] == 8


def test_tokens_in_a_table_match_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame(ROWS, columns=["a", "b", "c"]).assign(id=range(8), y=Y)
    table.to_csv("data.csv", index=False), table.iloc[:, ::-1].to_csv("new.csv", index=False)
    run("fit data.csv --ignore id --net transformer1 --ridge 0.1 --engine reference -o m.wl")
    printed = run("predict m.wl new.csv --engine reference --plain").stdout.split()[1:]
    expected = wl.KernelRegressor(reference(TEXT), ridge=0.1).fit(ROWS, Y).predict(ROWS)
    np.testing.assert_allclose(np.array(printed, float), expected, rtol=1e-5)


def test_a_wide_resnet_is_a_preset_for_images():
    x = np.random.default_rng(0).random((4, 4, 4))
    model = wl.AutoClassifier(net="wide_resnet10", engine="reference").fit(x, [0, 1, 0, 1])
    assert model.kernel_ == reference(wl.wide_resnet(10), kind="nngp")
    assert model.preprocess_.input_shape_ == (4, 4, 1)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [({"lengths": [2, 2]}, "add up"), ({"lengths": [2, 3], "edges": [(0, 1), (3, 1)]}, "Sample 1 .* edge to no node")],
)
def test_a_bad_file_is_explained(arrays, message, tmp_path):
    np.savez(tmp_path / "bad.npz", x=np.ones((5, 1)), **arrays)
    with pytest.raises(wl.FileFormatError, match=message):
        wl.read(tmp_path / "bad.npz")


def test_mistakes_on_images_of_unequal_size_are_pictured():
    model = regressor(reference(POOLED)).fit(images(8), Y)
    new = images(2, seed=1)
    causes = np.sum(model.influence(new) * (model.predict(new) - Y[:2])[:, None] > 0, axis=1)
    assert len(wl.plot.mistakes(model, new, Y[:2]).layout.images) == 2 + np.minimum(causes, 5).sum() > 2
