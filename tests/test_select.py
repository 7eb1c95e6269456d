import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from counting import CountingKernel
from peaks import with_peak
from sklearn.datasets import load_digits

import widelimit as wl

RANDOM = np.random.default_rng(0)
POOL, KNOWN, NEW = (RANDOM.standard_normal((count, 4)) for count in (150, 6, 30))
KERNEL = wl.Kernel(wl.mlp(2), engine="reference")


def by_definition(matrix, size, count, known=(), toward=(), ridge=0.0):
    """Rows of a matrix whose first `size` are the pool's. It solves for every posterior anew."""

    def variances(seen):
        inverse = np.linalg.inv(matrix[np.ix_(seen, seen)] + ridge * np.eye(len(seen)))
        return matrix.diagonal() - np.einsum("ij,ij->j", matrix[seen], inverse @ matrix[seen])

    seen = list(known)
    for _ in range(count):
        free = [row for row in range(size) if row not in seen]
        scores = [-variances([*seen, row])[toward].sum() for row in free] if len(toward) else variances(seen)[free]
        seen.append(free[np.argmax(scores)])
    return seen[len(known) :]


@pytest.mark.parametrize("ridge", [0, 0.5])
@pytest.mark.parametrize("aimed", [False, True])
def test_each_choice_is_the_best_given_those_before(ridge, aimed):
    matrix, toward = KERNEL(np.vstack([POOL, KNOWN, NEW])), list(range(156, 186)) * aimed
    chosen = wl.select(KERNEL, POOL, 25, known=KNOWN, toward=NEW if aimed else None, ridge=ridge)
    assert chosen.tolist() == by_definition(matrix, 150, 25, range(150, 156), toward, ridge)


@pytest.mark.parametrize("toward", [None, range(40)])
def test_known_rows_continue_a_selection(toward):
    whole = wl.select(KERNEL, POOL, 20, known=[], toward=toward, ridge=2)
    for known in (whole[:8], np.isin(np.arange(150), whole[:8]), torch.tensor(whole[:8])):
        assert wl.select(KERNEL, POOL, 12, known=known, toward=toward, ridge=2).tolist() == whole[8:].tolist()


@pytest.mark.parametrize(
    ("kernel", "pool"),
    [
        (lambda a, b: (1 + a @ b.T) ** 3, POOL),
        (wl.Linear() * KERNEL + wl.Rbf(1.0), POOL),
        (wl.SmallNetworks(wl.mlp(1, width=8, outputs=8), 64) * wl.Linear(), POOL),
        (wl.Composed(wl.RandomFeatures(wl.mlp(1, width=8, outputs=8), 64), wl.Serial(wl.Erf(), wl.Dense(1))), POOL),
        (wl.Linear(), scipy.sparse.random(40, 30, 0.3, "csr", random_state=0)),
        (
            wl.Kernel(wl.gnn(1), engine="reference"),
            [wl.Graph(POOL[at : at + 2 + at % 3], [[0, 1]]) for at in range(20)],
        ),
        (wl.EmpiricalKernel(wl.to_torch(wl.mlp(1, width=8), 4)), torch.tensor(POOL[:30], dtype=torch.float32)),
    ],
)
def test_any_kernel_and_any_samples(kernel, pool):
    matrix = kernel(pool, pool)
    expected = by_definition(matrix, len(matrix), 6, known=[0, 1], ridge=0.01)
    assert wl.select(kernel, pool, 6, known=[0, 1], ridge=0.01).tolist() == expected


def test_beyond_the_rank_it_is_the_limit_of_a_small_ridge():
    chosen = wl.select(wl.Linear(), POOL, 12)
    assert chosen.tolist() == by_definition(POOL @ POOL.T, 150, 12, ridge=1e-5)
    assert sorted(wl.select(wl.Rbf(1.0), np.zeros((9, 2)), 9)) == list(range(9))


@pytest.mark.parametrize("options", [{}, {"toward": NEW}, {"known": KNOWN}], ids=["plain", "toward", "known"])
def test_a_function_that_rounds_more_than_it_says_gives_distinct_rows_beyond_its_rank(options):
    chosen = wl.select(lambda a, b: a.astype(np.float32) @ b.astype(np.float32).T, POOL, 100, **options)
    assert len(set(chosen)) == 100
    assert "known" in options or chosen[:3].tolist() == wl.select(wl.Linear(), POOL, 3, **options).tolist()


@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_the_kernels_scale_does_not_count(scale):
    expected = by_definition(POOL @ POOL.T, 150, 3, toward=list(range(9)))
    assert wl.select(wl.Linear(), scale * POOL, 3, toward=range(9)).tolist() == expected


def test_copies_come_last():
    assert sorted(wl.select(KERNEL, np.tile(KNOWN, (5, 1)), 6) % 6) == list(range(6))


def test_it_takes_a_few_rows_of_a_large_pool():
    kernel, pool = CountingKernel(), RANDOM.standard_normal((50_000, 2))
    _, peak = with_peak(lambda: wl.select(kernel, pool, 10))
    assert kernel.entries < 11 * len(pool)
    assert peak < 20e6


def test_it_beats_a_random_choice_of_digits():
    x, y = load_digits(return_X_y=True)
    matrix, targets = wl.Rbf(35.0)(x, x[:900]), np.eye(10)[y]

    def accuracy(rows):
        return np.mean(
            (matrix[900:, rows] @ np.linalg.solve(matrix[np.ix_(rows, rows)], targets[rows])).argmax(1) == y[900:]
        )

    usual = np.mean([accuracy(np.random.default_rng(seed).choice(900, 60, replace=False)) for seed in range(10)])
    assert accuracy(wl.select(wl.Rbf(35.0), x[:900], 60)) > usual
    assert accuracy(wl.select(wl.Rbf(35.0), x[:900], 60, toward=range(0, 900, 3))) > usual


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 0}, "whole number"),
        ({"count": 150, "known": [3, 3]}, "only 149"),
        ({"known": [150]}, "from 0 to 149"),
        ({"known": KNOWN[:, :3]}, "those of known"),
        ({"known": [True, False]}, "mask of 2 values"),
        ({"toward": []}, "toward is empty"),
        ({"memory": 1000}, "smaller pool"),
        ({"kernel": lambda a, b: -a @ b.T}, "not positive semidefinite"),
        ({"kernel": lambda a, b: np.tanh(a @ b.T + 1), "count": 40}, "not positive semidefinite"),
        ({"kernel": lambda a, b: np.tanh(a @ b.T + 1), "count": 40, "toward": NEW}, "not positive semidefinite"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(wl.WidelimitError, match=message):
        wl.select(**{"kernel": KERNEL, "pool": POOL, "count": 3} | options)


@pytest.mark.parametrize("role", ["known", "toward"])
def test_the_columns_of_data_frames_are_matched_by_name(role):
    pool, other = (pd.DataFrame(x, columns=list("abcd")) for x in (POOL, KNOWN))
    expected = by_definition(KERNEL(np.vstack([POOL, KNOWN])), 150, 3, **{role: range(150, 156)}, ridge=0.1)
    for given in (other[list("dabc")], pd.DataFrame(KNOWN), KNOWN):
        assert wl.select(KERNEL, pool, 3, **{role: given}, ridge=0.1).tolist() == expected
    with pytest.raises(wl.WidelimitError, match=f"pool and {role} differ in the columns 'd', 'e'"):
        wl.select(KERNEL, pool, 3, **{role: other.rename(columns={"d": "e"})})
