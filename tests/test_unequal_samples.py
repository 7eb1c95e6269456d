"""Graphs and samples of unequal size, on their way to a kernel that needs no network."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array
from sklearn.model_selection import GridSearchCV, LeaveOneOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from unequal import KINDS, OfSummaries, adjacency, graphs, images, sequences, summaries, tokens

import widelimit as wl
from widelimit._util.checks import samples
from widelimit._util.equal_samples import sample_numbering
from widelimit._util.ragged import Ragged, values_per_sample

NODES = np.array([[1.0], [0.0], [2.0]])
PATH = wl.Graph(NODES, [(0, 1), (1, 2)])
Y = np.random.default_rng(1).standard_normal(14)
every_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def test_a_graph_is_a_frozen_value():
    matrix = csr_array([[0, 1, 0], [1, 0, 1], [0, 1, 0]])
    alike = [wl.Graph(NODES, [(2, 1), (0, 1), (1, 0), (0, 1)]), wl.Graph(NODES.astype(int), matrix)]
    assert len({PATH, *alike, *pickle.loads(pickle.dumps(alike))}) == 1
    others = [wl.Graph(NODES, []), wl.Graph(NODES, 2 * matrix), wl.Graph(NODES[::-1], matrix)]
    assert len({PATH, *others}) == 4
    assert np.array([PATH, PATH]).shape == (2,)
    graph = wl.Graph(nodes := NODES.copy(), matrix)
    nodes[0], matrix.data[0] = 7, 7
    assert graph == PATH
    with pytest.raises(ValueError, match="read-only"):
        graph.nodes[0] = 7


def test_groups_hold_each_sample_once_with_its_adjacency_matrix():
    given = graphs(9)
    found = {
        row: one for rows, stack in samples("x", given).groups(edges=True) for row, one in zip(rows, stack, strict=True)
    }
    for row, graph in enumerate(given):
        np.testing.assert_array_equal(found.pop(row), np.hstack([graph.nodes, adjacency(graph)]))
    assert not found


def test_samples_are_equal_by_values_and_shape():
    values, number = np.arange(6).reshape(2, 3, 1), sample_numbering()
    assert number(samples("x", [values, values.reshape(3, 2, 1), -0.0 + values])).tolist() == [0, 1, 0]
    assert number(Ragged.of("x", np.stack([values + 1, values]).astype(np.float32))).tolist() == [2, 0]


@pytest.mark.parametrize("collect", [list, tuple, pd.Series, lambda parts: np.fromiter(parts, object)])
def test_any_collection_will_do_and_samples_of_one_shape_are_an_array(collect):
    np.testing.assert_allclose(wl.gram(OfSummaries(), collect(tokens(5))) @ np.eye(5), wl.Rbf(1)(summaries(tokens(5))))
    np.testing.assert_array_equal(wl.Linear()(collect(list(NODES))), NODES @ NODES.T)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([PATH, wl.Graph(NODES, [(0, 1), (1, 3)])], r"Sample 1 of X .* an edge to no node: \(1, 3\)"),
        ([PATH, wl.Graph(NODES, [(-1, 0)])], "Sample 1 of X .* an edge to no node"),
        ([PATH, wl.Graph(NODES, csr_array((2, 2)))], r"Sample 1 .* must have shape \(3, 3\)"),
        ([PATH, wl.Graph(NODES, csr_array(np.full((3, 3), np.inf)))], "Sample 1 .* weight is NaN or infinity"),
        ([PATH, wl.Graph(NODES * np.nan, [])], "NaN, first in sample 1"),
        ([PATH, NODES], "Sample 1 .* a Graph and an array"),
        ([NODES, np.ones((2, 2))], r"Sample 1 .* shape \(2, 2\), and sample 0 has \(3, 1\)"),
        ([[1, 2], []], "Sample 1 .* is empty"),
        ([[1, 2], ["a"]], "Sample 1 .* real numbers"),
        (PATH, "one Graph"),
    ],
)
def test_a_bad_sample_is_named(x, message):
    with pytest.raises(wl.WidelimitError, match=message):
        wl.KernelRegressor(OfSummaries()).fit(x, [0, 1])


@pytest.mark.parametrize(
    ("nodes", "edges", "message"),
    [([1, 2], [], "reshape"), (NODES, [[0, 1, 2], [1, 2, 0]], "Transpose"), (NODES, [(0, 0.5)], "whole numbers")],
)
def test_a_malformed_graph_is_explained(nodes, edges, message):
    with pytest.raises(wl.WidelimitError, match=message):
        wl.Graph(nodes, edges)


@pytest.mark.parametrize(
    ("call", "user"),
    [
        (wl.Linear(), "Linear"),
        (wl.Linear().transform, "Linear"),
        (wl.Rbf(1).diag, "Rbf"),
        (OfSummaries() + 2 * wl.Rbf(1), "Rbf"),
        (lambda x: wl.gram(wl.RandomFeatures(wl.myrtle(5), 8), x), "RandomFeatures"),
        (wl.PatchFeatures().fit, "PatchFeatures"),
        (wl.ZCA().fit, "ZCA"),
        (lambda x: wl.KernelRegressor(OfSummaries(), preprocess=wl.ZCA()).fit(x, Y[:5]), "ZCA"),
        (lambda x: wl.KernelRegressor(wl.Linear(), preprocess=wl.Standardize()).fit(x, Y[:5]), "Linear"),
    ],
)
def test_what_needs_one_shape_says_so(call, user):
    for x, found in ((images(5), "samples of unequal size"), (graphs(5), "graphs")):
        with pytest.raises(wl.WidelimitError, match=f"{user} takes only arrays .* one shape, but .* holds {found}"):
            call(x)


def test_graphs_and_arrays_do_not_mix():
    with pytest.raises(wl.WidelimitError, match=r"\(None, 2\) with edges and those of x2 \(None, 2\)\."):
        wl.gram(OfSummaries(), graphs(3), sequences(3))
    with pytest.raises(wl.WidelimitError, match=r"fitted on samples of shape \(None, 2\) with edges, but"):
        wl.KernelRegressor(OfSummaries()).fit(graphs(14), Y).predict(sequences(3))


@every_kind
def test_a_model_is_that_of_the_summaries(make, tmp_path):
    x, new, weights = make(12) + make(2), make(4, seed=1), np.arange(14) % 4
    found = wl.KernelRegressor(OfSummaries(), store=tmp_path).fit(x, Y, weights)
    expected = wl.KernelRegressor(wl.Rbf(1)).fit(summaries(x), Y, weights)
    assert found.ridge_ == pytest.approx(expected.ridge_)
    for part in (new, new[:1]):
        wanted = expected.predict(summaries(part), return_std=True)
        np.testing.assert_allclose(pickle.loads(pickle.dumps(found)).predict(part, return_std=True), wanted, 1e-6)
    np.testing.assert_allclose(found.most_similar(new)[1], expected.most_similar(summaries(new))[1])


@pytest.mark.parametrize("solver", [wl.ConjugateGradient(tol=1e-10), wl.Boosting(5), wl.GradientFlow(3.0)])
def test_every_solver(solver):
    x, new = graphs(14), graphs(3, seed=1)
    expected = wl.KernelRegressor(wl.Rbf(1), ridge=1, solver=solver).fit(summaries(x), Y).predict(summaries(new))
    np.testing.assert_allclose(
        wl.KernelRegressor(OfSummaries(), ridge=1, solver=solver).fit(x, Y).predict(new), expected
    )


def test_a_model_keeps_a_copy_of_its_samples():
    model = wl.KernelRegressor(OfSummaries()).fit(x := sequences(14), Y)
    before = model.predict(sequences(2))
    x[0][:] = 9
    np.testing.assert_array_equal(model.predict(sequences(2)), before)


@pytest.mark.parametrize("make", [tokens, graphs])
def test_cross_validation_and_searches(make):
    x, model, plain = make(8), wl.KernelRegressor(OfSummaries(), ridge=0.1), wl.KernelRegressor(wl.Rbf(1), ridge=0.1)
    expected = cross_val_predict(plain, summaries(x), Y[:8], cv=LeaveOneOut())
    np.testing.assert_allclose(cross_val_predict(model, x, Y[:8], cv=LeaveOneOut()), expected)
    found, wanted = (
        GridSearchCV(estimator, {"ridge": [0.01, 1]}, cv=2).fit(inputs, Y[:8]).cv_results_["mean_test_score"]
        for estimator, inputs in ((model, x), (plain, summaries(x)))
    )
    np.testing.assert_allclose(found, wanted)


def test_flips_add_the_mirror_of_each_image():
    x, labels, new = images(8), [0, 1] * 4, images(3, seed=1)
    both = wl.KernelClassifier(OfSummaries(), ridge=0.1).fit(x + [image[:, ::-1] for image in x], labels * 2)
    found = wl.KernelClassifier(OfSummaries(), ridge=0.1, flips=True).fit(x, labels).decision_function(new)
    np.testing.assert_allclose(found, both.decision_function(new))


def test_standardize_takes_each_channel_over_all_nodes():
    x, new = graphs(14), graphs(3, seed=1)
    nodes = np.vstack([graph.nodes for graph in x])
    scaled = [wl.Graph((graph.nodes - nodes.mean(axis=0)) / nodes.std(axis=0), graph.edges) for graph in x + new]
    expected = wl.KernelRegressor(wl.Rbf(1), ridge=0.1).fit(summaries(scaled[:14]), Y).predict(summaries(scaled[14:]))
    for model in (
        wl.KernelRegressor(OfSummaries(), ridge=0.1, preprocess=wl.Standardize()),
        make_pipeline(wl.Standardize(), wl.KernelRegressor(OfSummaries(), ridge=0.1)),
    ):
        np.testing.assert_allclose(model.fit(x, Y).predict(new), expected)


def test_a_users_step_may_turn_them_into_a_table():
    x, new = tokens(14), tokens(3, seed=1)
    found = wl.KernelRegressor(wl.Rbf(1), preprocess=FunctionTransformer(summaries)).fit(x, Y).predict(new)
    np.testing.assert_allclose(found, wl.KernelRegressor(wl.Rbf(1)).fit(summaries(x), Y).predict(summaries(new)))


def test_a_step_for_tables_is_not_given_anything_else():
    with pytest.raises(wl.WidelimitError, match="StandardScaler could not be fitted to graphs or samples of unequal"):
        wl.gram(OfSummaries(), tokens(5), preprocess=StandardScaler())
    with pytest.raises(wl.WidelimitError, match="Reshape or resize"):
        wl.gram(OfSummaries(), np.eye(2), np.eye(3), preprocess=StandardScaler())


def test_a_store_tells_apart_graphs_that_differ_in_one_edge(tmp_path):
    for last in (PATH, wl.Graph(NODES, [(0, 1)]), wl.Graph(NODES, [(1, 0), (2, 1)])):
        x = [wl.Graph(NODES, []), last]
        np.testing.assert_allclose(wl.gram(OfSummaries(), x, store=tmp_path) @ np.eye(2), wl.Rbf(1)(summaries(x)))
    assert len(list(tmp_path.iterdir())) == 2


def test_a_cluster(client, tmp_path):
    x, new = graphs(14), graphs(3, seed=1)
    expected = wl.KernelRegressor(wl.Rbf(1), ridge=0.1).fit(summaries(x), Y).predict(summaries(new), return_std=True)
    model = wl.KernelRegressor(OfSummaries(), ridge=0.1, client=client, store=tmp_path).fit(x, Y)
    np.testing.assert_allclose(model.predict(new, return_std=True), expected)


def test_one_long_sample_does_not_set_the_size_of_every_task():
    x = samples("x", [np.zeros(10)] * 500 + [np.zeros(1000)])
    count = 2000 // values_per_sample(x, 2000)
    assert 100 <= count <= 101  # the long one and 100 others fill the room
