import numpy as np
import pytest
from counting import CountingKernel
from numpy.testing import assert_allclose
from peaks import with_peak
from sklearn.datasets import load_digits

import widelimit as wl

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((900, 5))
Y = np.column_stack([np.sin(X[:, 0]) + 1, X[:, 1] * X[:, 2]]) + 0.1 * RANDOM.standard_normal((900, 2))
KERNEL = wl.Kernel(wl.mlp(2), engine="reference")
K = KERNEL(X)
EXACT = wl.spectrum(K, Y)


def cosine(a, b):
    return np.sum(a * b) / np.linalg.norm(a) / np.linalg.norm(b)


def centred(matrix):
    matrix = matrix - matrix.mean(0)
    return matrix - matrix.mean(1)[:, None]


def test_the_definitions():
    assert_allclose(EXACT.values, np.linalg.svd(K, compute_uv=False), atol=1e-9)
    assert_allclose(EXACT.effective_dimension(3), np.trace(np.linalg.solve(K + 3 * np.eye(900), K)))
    assert_allclose(EXACT.alignment, cosine(K, Y @ Y.T))
    assert_allclose(EXACT.centred_alignment, cosine(centred(K), centred(Y @ Y.T)))


@pytest.mark.parametrize("method", ["eigh", "lanczos"])
def test_a_large_constant_leaves_the_centred_alignment(method):
    found = wl.spectrum(K[:300, :300] + 1e7, Y[:300], method=method, steps=5)
    assert_allclose(found.centred_alignment, cosine(centred(K[:300, :300]), centred(Y[:300] @ Y[:300].T)), rtol=1e-3)
    assert wl.spectrum(K[:50, :50], np.ones(50), method=method).centred_alignment == 0


def test_a_kernel_a_gram_and_classes_as_text():
    labels = np.array(["a", "b", "c"])[np.arange(60) % 3]
    targets = np.eye(3)[np.arange(60) % 3] - 1 / 3
    for found in (wl.spectrum(KERNEL, labels, x=X[:60]), wl.spectrum(wl.gram(KERNEL, X[:60]), list(labels))):
        assert_allclose(found.alignment, cosine(K[:60, :60], targets @ targets.T))


def test_the_learning_curve_of_least_squares_on_gaussian_inputs():
    """With d inputs and unit noise, the error is 1 + d / (n − d − 1) for n > d, which Wishart's inverse gives."""
    random = np.random.default_rng(1)
    x, noise = random.standard_normal((1000, 40)), random.standard_normal(1000)
    found = wl.spectrum(wl.Linear(), x.sum(1) + noise / noise.std(), x=x)
    assert found.effective_dimension(0) == 40
    assert_allclose(found.learning_curve([60, 100], 0), [1 + 40 / 19, 1 + 40 / 59], rtol=0.08)
    assert found.learning_curve(40, 0) > 1e3  # the peak of double descent


def test_the_learning_curve_predicts_fits_to_digits():
    digits, random, sizes = load_digits(), np.random.default_rng(0), [50, 150, 400]
    order = random.permutation(len(digits.data))
    matrix, y = wl.Rbf(2.0)(digits.data[order] / 16), np.eye(10)[digits.target[order]]

    def error(size):
        at = random.choice(1000, size, replace=False)
        coef = np.linalg.solve(matrix[np.ix_(at, at)] + 0.01 * np.eye(size), y[at])
        return np.mean((matrix[1000:, at] @ coef - y[1000:]) ** 2)

    measured = [np.mean([error(size) for _ in range(10)]) for size in sizes]
    assert_allclose(wl.spectrum(matrix[:1000, :1000], y[:1000]).learning_curve(sizes, 0.01), measured, rtol=0.15)


def test_lanczos_agrees_with_all_the_eigenvalues():
    found = wl.spectrum(K, Y, method="lanczos", steps=12)
    assert 50 < len(found.values) < 900
    assert_allclose(found.values, EXACT.values[: len(found.values)], rtol=1e-3)
    assert_allclose(found.values[:20], EXACT.values[:20], rtol=1e-9)
    for ridge in (0.1, 1, 100):
        assert_allclose(found.effective_dimension(ridge), EXACT.effective_dimension(ridge), rtol=0.02)
    assert_allclose([found.alignment, found.centred_alignment], [EXACT.alignment, EXACT.centred_alignment], rtol=1e-4)
    assert_allclose(found.learning_curve([5, 50, 200], 0.01), EXACT.learning_curve([5, 50, 200], 0.01), rtol=0.02)


@pytest.mark.parametrize("copies", [(600, 0), (100, 500), (10, 0), (0, 0)])
def test_lanczos_counts_repeated_eigenvalues(copies):
    values = np.repeat([5.0, 1.0, 0.0], [*copies, 600 - sum(copies)])
    found = wl.spectrum(np.diag(values), np.ones(600), method="lanczos")
    assert_allclose(found.values, values[: len(found.values)], atol=1e-12)
    assert_allclose(found.effective_dimension(1), np.sum(values / (values + 1)), rtol=0.03)


def test_lanczos_refuses_what_it_cannot_tell():
    found = wl.spectrum(wl.Rbf(1.0)(X), method="lanczos", steps=3)
    with pytest.raises(wl.AccuracyError, match=r"is between .* more steps"):
        found.effective_dimension(1e-6)


def test_a_matrix_beyond_the_memory_is_never_formed():
    x, kernel = RANDOM.standard_normal((1500, 1)), CountingKernel()
    found, peak = with_peak(lambda: wl.spectrum(kernel, x=x, steps=4, memory="24MB"))
    assert found.method == "lanczos"
    assert peak < 24e6
    assert_allclose(found.values.sum(), 1500)  # the trace, of a matrix of low rank


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wl.spectrum(KERNEL, X), "x=x"),
        (lambda: wl.spectrum(K[:3]), "square"),
        (lambda: wl.spectrum(wl.gram(KERNEL, X[:2], X[2:4])), "with themselves"),
        (lambda: wl.spectrum([[1, 2], [2, 1]]), "not positive semidefinite"),
        (lambda: wl.spectrum(K, Y[:5]), "one row for each"),
        (lambda: wl.spectrum(K, []), "y is empty"),
        (lambda: EXACT.learning_curve([[1], [1, 2]], 0), "sizes must be an array of numbers"),
        (lambda: wl.spectrum(K, method="eigh", memory="1MB"), "lanczos"),
        (lambda: wl.spectrum(np.eye(2)).alignment, "needs the targets"),
        (lambda: EXACT.learning_curve([900], 0), "from 1 to 899"),
        (lambda: EXACT.effective_dimension(-1), "at least 0"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(wl.WidelimitError, match=message):
        call()
