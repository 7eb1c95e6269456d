"""Sparse samples give the dense result, and a wide matrix is never made dense."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy
import torch
from peaks import with_peak
from scipy import sparse
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, OneHotEncoder, StandardScaler

import widelimit as wl
from widelimit._util.array_files import read_arrays, write_arrays

RNG = np.random.default_rng(0)
FORMATS = [
    f"{name}_{kind}" for name in ("csr", "csc", "coo", "lil", "dok", "bsr", "dia") for kind in ("matrix", "array")
]


def scattered(count, width, each):
    """Rows that share their first few columns, with an empty one and two that are equal."""
    x = np.zeros((count, width))
    for row in x[1:]:
        row[RNG.choice(8, 2)], row[RNG.choice(width, each)] = RNG.standard_normal(2), RNG.standard_normal(each)
    x[3] = x[2]
    return x


X, Z = scattered(40, 300, 3), scattered(9, 300, 3)
Z[5] = X[7]
Y = X[:, :8].sum(axis=1) + 0.1 * RNG.standard_normal(40)
SX, SZ = sparse.csr_matrix(X), sparse.csc_array(Z)
NET = wl.mlp(2)


class Cubic:
    """It is wrong for a sparse matrix, whose ** is the matrix power."""

    fingerprint = "cubic"

    def __call__(self, a, b):
        return (np.einsum("ik,jk->ij", a, b) + 1) ** 3

    def diag(self, x):
        return (np.einsum("ik,ik->i", x, x) + 1) ** 3


def empirical():
    torch.manual_seed(0)
    return wl.EmpiricalKernel(torch.nn.Sequential(torch.nn.Linear(300, 4), torch.nn.Tanh()).double())


KERNELS = {
    "ntk": wl.Kernel(NET),
    "nngp": wl.Kernel(NET, kind="nngp"),
    "reference": wl.Kernel(NET, engine="reference"),
    "linear": wl.Linear(),
    "rbf": wl.Rbf(2),
    "narrow rbf": wl.Rbf(0.3),
    "features": wl.RandomFeatures(wl.mlp(1), 64),
    "composed": wl.Composed(wl.Rbf(2), NET),
    "composed features": wl.Composed(wl.RandomFeatures(wl.mlp(1), 64), NET),
    "composed own": wl.Composed(Cubic(), NET),
    "empirical": empirical(),
}


def assert_same(found, expected, tolerance=1e-12):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def tolerance_of(name):
    return 1e-5 if "features" in name else 1e-12


@pytest.mark.parametrize("name", KERNELS)
def test_kernels_give_the_dense_result(name):
    kernel, tolerance = KERNELS[name], tolerance_of(name)
    assert_same(kernel(SX), kernel(X), tolerance)
    assert_same(kernel.diag(SX), kernel.diag(X), tolerance)
    for z, x in [(SZ, SX), (Z, SX), (SZ, X)]:
        assert_same(kernel(z, x), kernel(Z, X), tolerance)


@pytest.mark.skipif(np.lib.NumpyVersion(scipy.__version__) < "1.15.0", reason="its sparse arrays have two axes at most")
def test_sparse_images_are_made_dense():
    images, net = X.reshape(40, 10, 10, 3), wl.Serial(wl.Conv(4), wl.Relu(), wl.Flatten(), wl.Dense(1))
    model, x = wl.KernelRegressor(wl.Kernel(net)), sparse.coo_array(images)
    assert_same(model.fit(x, Y).predict(x), model.fit(images, Y).predict(images))
    with pytest.raises(wl.ResourceError, match="40 × 10 × 10 × 3 values, made dense, needs 96 kB"):
        model.set_params(memory="50kB").fit(x, Y)


def test_the_methods_of_features():
    kernel = wl.RandomFeatures(wl.mlp(1), 1100)
    assert_same(kernel.transform(SX), kernel.transform(X), 1e-6)
    assert_same(kernel.standard_error(SZ, SX), kernel.standard_error(Z, X), 1e-5)
    np.testing.assert_array_equal(wl.Linear().transform(SX).toarray(), X)


def test_a_sample_and_its_dense_copy_are_equal():
    kernel = KERNELS["ntk"]
    assert kernel(Z, SX)[5, 7] == kernel(SZ, X)[5, 7] == kernel(SZ, SX)[5, 7] == kernel.diag(SX)[7]


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize("form", FORMATS)
def test_every_format(form):
    x, z = getattr(sparse, form)(X), getattr(sparse, form)(Z)
    assert_same(wl.Linear()(z, x), Z @ X.T)
    assert_same(KERNELS["empirical"](z), KERNELS["empirical"](Z))
    model = wl.KernelRegressor(wl.Linear(), ridge=0.5).fit(x, Y)
    assert_same(model.predict(z), Ridge(0.5).fit(X, Y).predict(Z))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, np.float32])
@pytest.mark.parametrize("width", [4, 400])
def test_small_types_do_not_overflow(dtype, width):
    x = np.zeros((3, width), dtype)
    x[:, :3] = [[200, 0, 100], [250, 250, 0], [0, 0, 7]]
    exact = x.astype(float) @ x.astype(float).T
    np.testing.assert_array_equal(wl.Linear()(sparse.csr_array(x)), exact)
    np.testing.assert_array_equal(wl.Linear()(x.astype(np.float16), sparse.csr_array(x)), exact)


def test_duplicates_unsorted_columns_and_stored_zeros_leave_the_callers_matrix_alone():
    parts = np.array([1.0, 2, 0, 3, 2, 4]), np.array([90, 5, 7, 90, 5, 90]), np.array([0, 4, 6])
    x = sparse.csr_matrix(tuple(part.copy() for part in parts), (2, 200))
    matrix = KERNELS["ntk"](x)
    assert len(np.unique(matrix)) == 1  # the two rows are equal
    np.testing.assert_array_equal(wl.Linear()(x), np.full((2, 2), 20))
    for kept, given in zip((x.data, x.indices, x.indptr), parts, strict=True):
        np.testing.assert_array_equal(kept, given)


def test_a_matrix_with_no_stored_value():
    for kernel in (wl.Rbf(1), wl.Linear(), KERNELS["ntk"]):
        assert_same(kernel(sparse.csr_array((3, 300)), SX), kernel(np.zeros((3, 300)), X))


def test_bad_matrices_are_named():
    x = sparse.lil_array(X)
    x[6, 100] = np.nan
    outside = sparse.csr_array(X)
    outside.indices[0] = 300
    for bad, message in [
        (x, "NaN, first in sample 6"),
        (SX * 1j, "real numbers"),
        (SX[:0], "empty"),
        (outside, "not a valid sparse matrix"),
        (sparse.coo_array(X[1]), "reshape"),
    ]:
        with pytest.raises(wl.WidelimitError, match=message):
            wl.Linear()(bad)
    with pytest.raises(wl.WidelimitError, match="300"):
        wl.KernelRegressor().fit(SX, Y).predict(SZ[:, :299])


@pytest.mark.parametrize("name", ["ntk", "linear", "features", "empirical"])
def test_gram_and_the_store(name, tmp_path):
    kernel, tolerance = KERNELS[name], tolerance_of(name)
    for store in (None, tmp_path, tmp_path):
        assert_same(np.asarray(wl.gram(kernel, SX, store=store)), kernel(X), tolerance)
        assert_same(wl.gram(kernel, SZ, X, store=store) @ Y, kernel(Z, X) @ Y, tolerance)


def test_a_store_knows_a_matrix_by_its_values_and_places(tmp_path):
    def stored(x):
        assert_same(np.asarray(wl.gram(wl.Linear(), x, store=tmp_path)), (x @ x.T).toarray())
        return len(list(tmp_path.iterdir()))

    moved = SX.copy()
    moved.indices[1] += 1
    assert [stored(x) for x in (SX, sparse.coo_array(X), moved, 2 * SX)] == [1, 1, 2, 3]


@pytest.mark.parametrize("name", [*KERNELS, "own"])
def test_estimators_take_either_form_at_either_time(name):
    kernel, tolerance = KERNELS.get(name, Cubic()), 1e3 * tolerance_of(name)
    weights = np.arange(40) % 4
    expected = wl.KernelRegressor(kernel).fit(X, Y, weights)
    for x, z in [(SX, SZ), (SX, Z), (X, SZ)]:
        model = wl.KernelRegressor(kernel).fit(x, Y, weights)
        assert model.ridge_ == pytest.approx(expected.ridge_, rel=tolerance)
        assert_same(model.predict(z, return_std=True), expected.predict(Z, return_std=True), tolerance)
        assert_same(model.most_similar(z)[1], expected.most_similar(Z)[1], tolerance)
    found, wanted = (wl.KernelClassifier(kernel).fit(x, Y > 0).predict_proba(z) for x, z in [(SX, SZ), (X, Z)])
    assert_same(found, wanted, 1e3 * tolerance)


@pytest.mark.parametrize("kernel", [wl.Rbf(3), KERNELS["features"]], ids=["rbf", "features"])
@pytest.mark.parametrize(
    "step",
    [
        wl.Standardize(),
        wl.ZCA(eps=0.1),
        StandardScaler(),
        MaxAbsScaler(),
        TruncatedSVD(5, algorithm="arpack", random_state=0),
    ],
    ids=repr,
)
def test_preprocessing(step, kernel):
    found, wanted = (
        wl.KernelRegressor(kernel, ridge=0.1, preprocess=step).fit(x, Y).predict(z, return_std=True)
        for x, z in [(SX, SZ), (X, Z)]
    )
    assert_same(found, wanted, 1e-4)


def test_pipelines_of_categories_and_of_text():
    table = RNG.integers(0, 30, (120, 2))
    y = table[:, 0] % 3 + 0.1 * table[:, 1]
    found, wanted = (
        make_pipeline(OneHotEncoder(sparse_output=wanted), wl.KernelRegressor()).fit(table, y).predict(table[:9])
        for wanted in (True, False)
    )
    assert_same(found, wanted, 1e-9)
    texts = [f"{mood} film number{at} take{at % 7}" for at, mood in enumerate(["good", "dull"] * 100)]
    model = make_pipeline(TfidfVectorizer(), wl.KernelClassifier()).fit(texts, ["+", "-"] * 100)
    assert model.predict(["a dull play", "good take3"]).tolist() == ["-", "+"]


@pytest.mark.parametrize("fill", [0.0, 1.0])
def test_a_data_frame_of_sparse_columns(fill):
    frame = pd.DataFrame(X[:, :8].round()).astype(pd.SparseDtype(float, fill))
    model = wl.KernelRegressor(wl.Linear(), ridge=1).fit(frame, Y)
    assert_same(model.predict(Z[:, :8]), Ridge(1).fit(X[:, :8].round(), Y).predict(Z[:, :8]))


def test_sparse_kernel_matrices_and_targets():
    model = wl.KernelRegressor("precomputed", ridge=0.5).fit(SX @ SX.T, sparse.csr_array(Y[:, None]))
    assert_same(model.predict(SZ @ SX.T)[:, 0], Ridge(0.5).fit(X, Y).predict(Z))
    assert_same(wl.solve(SX @ SX.T, Y, ridge=1).coef, np.linalg.solve(X @ X.T + np.eye(40), Y))


def test_training_dynamics():
    found, wanted = (wl.Dynamics(NET, x, Y).predict(z, time=50.0) for x, z in [(SX, SZ), (X, Z)])
    assert_same(found.mean, wanted.mean, 1e-9)
    assert_same(found.std, wanted.std, 1e-6)


def test_on_a_cluster(client):
    for name in ("ntk", "features"):
        model = wl.KernelRegressor(KERNELS[name], ridge=0.1)
        wanted = model.fit(X, Y).predict(Z, return_std=True)
        assert_same(model.set_params(client=client).fit(SX, Y).predict(SZ, return_std=True), wanted, 1e-4)


def widened(x, width):
    return sparse.hstack([x, sparse.csr_array((x.shape[0], width - x.shape[1]))]).tocsr()


@pytest.mark.parametrize("name", ["ntk", "linear", "rbf", "composed"])
def test_a_wide_matrix_stays_sparse(name, tmp_path):
    """Dense, it would take 2.4 GB. Columns of 0 change nothing but the mean that a network's first layer takes."""
    x, width = scattered(300, 300, 3), 1_000_000
    y, scale = x[:, :8].sum(axis=1), (width / 300) ** 0.5 if name == "ntk" else 1
    wanted = wl.KernelRegressor(KERNELS[name]).fit(x, y).predict(Z, return_std=True)
    wide, new = (widened(scale * sparse.csr_array(part), width) for part in (x, Z))

    save, load = wl.save, wl.load  # imported here, since an import may make Python grow its table of names by 8 MB

    def run():
        save(wl.KernelRegressor(KERNELS[name]).fit(wide, y), tmp_path / "model.wl")
        return load(tmp_path / "model.wl").predict(new, return_std=True)

    found, peak = with_peak(run)
    assert_same(found, wanted, 1e-6)
    assert peak < 20e6
    assert (tmp_path / "model.wl").stat().st_size < 100_000


@pytest.mark.parametrize("name", ["reference", "own"])
def test_kernels_of_dense_blocks_keep_to_the_memory(name):
    kernel, x = KERNELS.get(name, Cubic()), widened(SX, 30_000)
    found, peak = with_peak(lambda: np.asarray(wl.gram(kernel, x, x[2:4], memory="9MB")))
    assert peak < 9e6 < 8 * 40 * 30_000
    assert_same(found, kernel(x.toarray(), x[2:4].toarray()))


@pytest.mark.parametrize("step", [wl.Standardize(), wl.ZCA(), StandardScaler()], ids=repr)
def test_a_step_that_needs_dense_data_is_refused_with_the_size(step):
    with pytest.raises(wl.ResourceError, match=r"takes only dense data.* 40 × 1,000,000 .* 320 MB"):
        wl.KernelRegressor(preprocess=step, memory="100MB").fit(widened(SX, 1_000_000), Y)


def test_a_step_that_takes_sparse_data_gets_it():
    model = wl.KernelRegressor(wl.Rbf(2), preprocess=MaxAbsScaler(), memory="20MB")
    wanted = model.fit(X, Y).predict(Z)
    assert_same(model.fit(widened(SX, 100_000), Y).predict(widened(SZ, 100_000)), wanted, 1e-9)


def test_a_model_keeps_its_own_sparse_copy():
    x = sparse.csr_array(X)
    model = wl.KernelClassifier().fit(x, Y > 0)
    wanted = model.decision_function(Z)
    x.data[:] = 1
    np.testing.assert_array_equal(model.x_train_.toarray(), X)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).decision_function(Z), wanted)


def test_a_model_file_with_an_index_outside_its_matrix_is_refused(tmp_path):
    wl.save(wl.KernelRegressor().fit(SX, Y), tmp_path / "model.wl")
    description, arrays = read_arrays(tmp_path / "model.wl", "widelimit-model", 99)
    description["fitted"]["x_train_"]["shape"][1] = 5
    write_arrays(tmp_path / "model.wl", "widelimit-model", 1, description, arrays)
    with pytest.raises(wl.FileFormatError, match="damaged"):
        wl.load(tmp_path / "model.wl")
