"""Tiles of vectors that are large enough for the generated product, for threads, and for sketches of equal samples."""

import numpy as np
import pytest
from scipy import sparse

import widelimit as wl
from widelimit._util.checks import samples
from widelimit._util.equal_samples import first_equals
from widelimit.engines.routing import compiled_evaluator
from widelimit.engines.tiling import kernel_matrix
from widelimit.networks.lowering import lower

NET = wl.Serial(wl.Dense(1, w_std=1.0, b_std=0.0), wl.Relu(), wl.Dense(1, w_std=1.0, b_std=0.0))


def one_layer_ntk(x1, x2):
    cov, norms = x1 @ x2.T, np.outer(np.linalg.norm(x1, axis=1), np.linalg.norm(x2, axis=1))
    angle = np.arccos(np.clip(cov / norms, -1, 1))
    return (norms * np.sin(angle) + 2 * (np.pi - angle) * cov) / (2 * np.pi * x1.shape[1])


@pytest.mark.parametrize("vector_bits", [128, 256, 512])
@pytest.mark.parametrize(("rows", "columns", "width"), [(389, 707, 515), (2051, 129, 256), (128, 2080, 9)])
def test_ragged_rows_columns_and_sums(vector_bits, rows, columns, width):
    x1, x2 = np.split(np.random.default_rng(0).standard_normal((rows + columns, width)), [rows])
    evaluator = compiled_evaluator(lower(NET, (width,)), True, vector_bits)
    assert np.abs(kernel_matrix(evaluator, x1, x2, None, None) - one_layer_ntk(x1, x2)).max() < 1e-13


@pytest.mark.parametrize("memory", [None, "36MB"])
def test_copies_and_close_pairs_in_a_large_triangle(memory):
    x, kernel, reports = np.random.default_rng(0).standard_normal((1100, 40)), wl.Kernel(NET), []
    x[[700, 1099]], x[1090] = x[3], x[400] + 1e-9 * x[0]
    matrix = kernel(x, memory=memory, progress=lambda *report: reports.append(report))
    assert reports[-1] == (1100 * 1101 // 2,) * 2
    assert np.array_equal(matrix, matrix.T)
    assert np.array_equal(matrix.diagonal(), kernel.diag(x))
    assert np.array_equal(matrix[[700, 1099]], matrix[[3, 3]])
    expected = one_layer_ntk(x, x)
    assert np.abs(matrix - expected).max() < 1e-7  # the formula loses half of its digits at parallel pairs
    exact = wl.Kernel(NET, engine="reference")(x[[400, 1090]], x)
    assert np.abs(matrix[[400, 1090]] - exact).max() < 2 * kernel.precision


def test_one_overflowing_sample_among_many():
    x1, x2 = np.random.default_rng(0).standard_normal((2, 600, 5))
    x2[590] *= 1e160
    with pytest.raises(wl.WidelimitError, match="overflows"):
        wl.Kernel(NET)(x1, x2)


@pytest.mark.parametrize("shape", [(7,), (300,), (10, 10, 3)])
def test_equal_samples_are_found_whatever_their_type_and_wherever_others_differ(shape):
    size = np.prod(shape)
    x = np.concatenate([np.eye(size), np.random.default_rng(0).integers(2, 99, (70, size))]).reshape(-1, *shape)
    chosen = [size + 69, 5, size, 5]
    copies = np.asfortranarray(np.where(x == 0, -0.0, x)[chosen], np.float32)
    as_sparse = [samples("x", sparse.csr_array(copies))] if x.ndim == 2 else []
    for others in (copies, x[chosen].astype(np.uint8), *as_sparse):
        own, found = first_equals(x, others)
        assert (own.tolist(), found.tolist()) == (list(range(len(x))), chosen)
