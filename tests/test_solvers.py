import math
import tracemalloc
import warnings
from functools import cache

import mpmath
import numpy as np
import pytest
from architectures import relative_error
from sklearn.exceptions import ConvergenceWarning

import widelimit as wl

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((150, 4)), RNG.standard_normal((150, 3))
K = wl.Rbf(1.5)(X)
METHODS = ["eigh", "expm", "lanczos"]
SOLVERS = [
    None,
    wl.Cholesky(),
    wl.ConjugateGradient(tol=1e-10),
    wl.ConjugateGradient(tol=1e-10, rank=20),
    wl.Boosting(tol=1e-10),
    wl.Boosting(40, tol=1e-10),
    *(wl.GradientFlow(method=method) for method in METHODS),
]
every_solver = pytest.mark.parametrize("solver", SOLVERS, ids=repr)


@every_solver
@pytest.mark.parametrize("storage", ["array", "memory", "store"])
def test_contract(solver, storage, tmp_path):
    matrix = K if storage == "array" else wl.gram(wl.Rbf(1.5), X, store=tmp_path if storage == "store" else None)
    expected = np.linalg.solve(K + 0.5 * np.eye(150), Y)
    for columns in (0, [0], [0, 1, 2]):
        solution = wl.solve(matrix, Y[:, columns], ridge=0.5, solver=solver)
        assert relative_error(solution.coef, expected[:, columns]) < 1e-7
        assert solution.converged
        assert not solution.singular
        assert solution.residual < 1e-8
        assert solution.history[-1] == pytest.approx(solution.residual, abs=1e-12)


@every_solver
@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_targets_of_any_size_including_zero_and_repeated(solver, scale):
    y = np.column_stack([Y[:, 0], Y[:, 0], 1e-9 * Y[:, 1], np.zeros(150)])
    expected = np.linalg.solve(K + 0.5 * np.eye(150), y)
    coef = wl.solve(K * scale, y * scale, ridge=0.5 * scale, solver=solver).coef
    assert (np.abs(coef - expected) <= 1e-6 * np.abs(expected).max(axis=0)).all()
    zero = wl.solve(K, np.zeros(150), ridge=0.5, solver=solver)
    assert (zero.residual, zero.converged, zero.coef.any()) == (0, True, False)


@pytest.mark.parametrize("solver", [solver for solver in SOLVERS if solver != wl.Boosting(40, tol=1e-10)], ids=repr)
def test_a_singular_matrix_gives_the_pseudo_inverses_predictions_and_says_so(solver):
    for x, y in ((np.array([[1, 0], [1, 0], [0, 1]]), np.array([0, 2, 5])), (X, Y)):
        matrix = wl.Linear()(x)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            solution = wl.solve(matrix, y, solver=solver)
        np.testing.assert_allclose(matrix @ solution.coef, x @ np.linalg.lstsq(x, y)[0], atol=1e-9)
        assert solution.singular
        assert solution.converged
        assert [w.category for w in caught] == [wl.SingularMatrixWarning] * (not isinstance(solver, wl.GradientFlow))


def test_the_cutoff_follows_the_precision_of_the_entries():
    rounded = (X @ X.T).astype(np.float32)
    for matrix, options in ((rounded, {}), (rounded.astype(float), {"precision": 1e-6})):
        with pytest.warns(wl.SingularMatrixWarning):
            coef = wl.solve(matrix, Y, **options).coef
        assert relative_error(coef, np.linalg.pinv(X @ X.T, 1e-10) @ Y) < 1e-4


def test_cholesky_in_tiles_matches_one_lapack_call():
    x = RNG.standard_normal((3101, 6))
    expected = np.linalg.solve(wl.Rbf(1)(x) + 1e-3 * np.eye(3101), x)
    assert relative_error(wl.solve(wl.gram(wl.Rbf(1), x), x, ridge=1e-3, solver=wl.Cholesky()).coef, expected) < 1e-10


def test_the_default_solver_goes_by_memory():
    assert wl.solve(K, Y, ridge=1).solver == wl.Cholesky()
    assert isinstance(wl.solve(K, Y, ridge=1, memory="150kB").solver, wl.ConjugateGradient)
    with pytest.raises(wl.ResourceError, match="needs"):
        wl.solve(K, Y, ridge=1, memory="150kB", solver=wl.Cholesky())


@pytest.mark.parametrize("solver", [wl.ConjugateGradient(rank=0, steps=2), wl.Boosting(10, steps=2)], ids=repr)
def test_a_solve_that_did_not_converge_warns_with_its_true_residual(solver):
    with pytest.warns(ConvergenceWarning) as caught:
        solution = wl.solve(K, Y, ridge=0.01, solver=solver)
    true = np.linalg.norm(K @ solution.coef + 0.01 * solution.coef - Y) / np.linalg.norm(Y)
    assert not solution.converged
    assert solution.residual == pytest.approx(true)
    assert f"{true:.3g}" in str(caught[0].message)


def test_the_preconditioner_saves_steps():
    plain, helped = (wl.solve(K, Y[:, 0], ridge=0.01, solver=wl.ConjugateGradient(rank=rank)) for rank in (0, 80))
    assert len(helped.history) < len(plain.history) / 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((K[:5], Y[:5]), "square"),
        ((np.triu(K), Y), "not symmetric"),
        ((K, Y[:5]), "one row for each"),
        ((K, np.full(150, np.nan)), "NaN"),
        (([[1, 2], [2, 1]], [1, 0]), "not positive semidefinite"),
        ((-K, Y), "not positive semidefinite"),
    ],
)
def test_bad_input_names_its_cause(arguments, message):
    with pytest.raises(wl.WidelimitError, match=message):
        wl.solve(*arguments)


FEATURES = np.random.default_rng(1).integers(-4, 5, (14, 6)) * 2.0 ** -np.arange(6)  # so that K is exact, of rank 6


@cache
def exact_spectrum():
    with mpmath.workdps(60):
        return mpmath.eigsy(mpmath.matrix((FEATURES @ FEATURES.T).tolist()))


def exact_flow(y, duration, ridge):
    with mpmath.workdps(60):
        values, vectors = exact_spectrum()
        null_gain = 0 if duration == math.inf else duration
        gains = [
            -mpmath.expm1(-duration * (v + ridge)) / (v + ridge) if v + ridge > 1e-40 else null_gain for v in values
        ]
        return np.array((vectors * mpmath.diag(gains) * vectors.T * mpmath.matrix(y.tolist())).tolist(), float)


@pytest.mark.parametrize("method", METHODS)
class TestGradientFlow:
    @pytest.mark.parametrize("ridge", [0, 0.1])
    @pytest.mark.parametrize("time", [1e-9, 0.01, 1, 300, 1e6, 1e12, math.inf])
    @pytest.mark.parametrize("columns", [1, 3])
    def test_matches_sixty_digits_on_a_rank_deficient_matrix(self, method, time, ridge, columns):
        y = Y[:14, :columns]
        solution = wl.solve(
            FEATURES @ FEATURES.T, y, ridge=ridge, solver=wl.GradientFlow(time, rate=0.5, method=method)
        )
        assert solution.converged
        assert relative_error(solution.coef, exact_flow(y, time / 2, ridge)) < 1e-8

    @pytest.mark.parametrize("time", [0.5, 1e3, math.inf])
    def test_agrees_with_eigh_on_duplicate_samples(self, method, time):
        matrix = wl.Kernel(wl.mlp(2))(np.concatenate([X[:120], X[:30]]))
        actual, expected = (wl.solve(matrix, Y, solver=wl.GradientFlow(time, method=m)).coef for m in (method, "eigh"))
        assert relative_error(actual, expected) < 1e-8
        if time == math.inf:
            assert relative_error(actual, np.linalg.pinv(matrix, 1e-11, hermitian=True) @ Y) < 1e-8

    def test_matches_many_small_gradient_steps(self, method):
        def descend(steps):
            weights = np.zeros(6)
            for _ in range(steps):
                weights -= 0.7 / steps * FEATURES.T @ (FEATURES @ weights - Y[:14, 0])
            return weights

        coef = wl.solve(FEATURES @ FEATURES.T, Y[:14, 0], solver=wl.GradientFlow(0.7, method=method)).coef
        assert relative_error(FEATURES.T @ coef, 2 * descend(40_000) - descend(20_000)) < 1e-8  # Richardson's step

    def test_time_conventions(self, method):
        matrix = np.array([[2, 1], [1, 2]])
        fitted = matrix @ wl.solve(matrix, [1, 0], solver=wl.GradientFlow(1, method=method)).coef
        np.testing.assert_allclose(fitted, [0.79116675, 0.15904619], atol=1e-8)
        assert not wl.solve(matrix, [1, 0], solver=wl.GradientFlow(0, method=method)).coef.any()


def test_lanczos_says_when_its_memory_ran_out():
    with pytest.warns(ConvergenceWarning, match="memory"):
        assert not wl.solve(K, Y[:, 0], solver=wl.GradientFlow(method="lanczos"), memory="60kB").converged


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
class TestBoosting:
    def test_one_published_step_averages_the_blocks_and_leaves_the_leftover_out(self):
        diagonal = np.arange(1.0, 12)
        coef = wl.solve(np.diag(diagonal), np.ones(11), solver=wl.Boosting(3, steps=1, rate=0.6)).coef
        assert np.count_nonzero(coef) == 9
        np.testing.assert_allclose(coef[coef != 0], 0.6 / 3 / diagonal[coef != 0])

    def test_blocks_are_fresh_each_step_and_seeded(self):
        def run(seed):
            return wl.solve(K, Y, ridge=1, solver=wl.Boosting(40, steps=30, rate=1, seed=seed)).coef

        assert run(0).all()
        assert np.array_equal(run(0), run(0))
        assert not np.array_equal(run(0), run(1))

    def test_any_rate_below_two_converges_and_the_default_is_quicker(self):
        runs = [wl.solve(K, Y, ridge=1, solver=wl.Boosting(40, rate=rate, tol=1e-6)) for rate in (None, 0.5, 1.9)]
        assert all(run.converged for run in runs)
        assert len(runs[0].history) < min(len(run.history) for run in runs[1:]) * 0.7

    @pytest.mark.parametrize("rate", [None, 1.0])
    def test_singular_blocks_in_the_primal_never_build_the_matrix(self, rate):
        features, weights = RNG.standard_normal((20_000, 8)), RNG.standard_normal(8)
        tracemalloc.start()
        solution = wl.solve(wl.gram(wl.Linear(), features), features @ weights, solver=wl.Boosting(30, rate=rate))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        np.testing.assert_allclose(solution.weights, weights, atol=1e-6)
        assert peak < 0.02 * 8 * 20_000**2

    def test_the_default_finds_least_squares_when_no_exact_fit_exists(self):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", wl.SingularMatrixWarning)
            solution = wl.solve(wl.gram(wl.Linear(), X), Y, solver=wl.Boosting(40))
        np.testing.assert_allclose(solution.weights, np.linalg.lstsq(X, Y)[0], atol=1e-8)


LOW_RANK, NOISE = np.random.default_rng(0).standard_normal((300, 20)), np.random.default_rng(1).standard_normal(300)


@pytest.mark.parametrize("ridge", [1e-7, 1e-5])
def test_lanczos_is_not_fooled_by_a_huge_part_near_the_null_space(ridge):
    coef = wl.solve(LOW_RANK @ LOW_RANK.T, NOISE, ridge=ridge, solver=wl.GradientFlow(method="lanczos")).coef
    expected = np.linalg.solve(LOW_RANK.T @ LOW_RANK + ridge * np.eye(20), LOW_RANK.T @ NOISE)
    assert relative_error(LOW_RANK.T @ coef, expected) < 1e-11 / ridge


@pytest.mark.parametrize("seed", range(3))
def test_conjugate_gradients_recognize_a_least_squares_solution(seed):
    with pytest.warns(wl.SingularMatrixWarning):
        solution = wl.solve(LOW_RANK @ LOW_RANK.T, NOISE, solver=wl.ConjugateGradient(seed=seed))
    assert solution.converged
    assert relative_error(LOW_RANK.T @ solution.coef, np.linalg.lstsq(LOW_RANK, NOISE)[0]) < 1e-9


def test_conjugate_gradients_outlast_a_rising_residual():
    assert wl.solve(wl.Rbf(1)(LOW_RANK[:, :2]), NOISE, ridge=1e-4, solver=wl.ConjugateGradient(rank=0)).converged


def test_a_small_unsolved_target_is_not_hidden_by_a_large_solved_one():
    y = np.column_stack([1e9 * np.linalg.eigh(K)[1][:, -1], Y[:, 0]])
    with pytest.warns(ConvergenceWarning):
        solution = wl.solve(K, y, ridge=1e-6, solver=wl.ConjugateGradient(rank=0, steps=2))
    assert solution.residual < 1e-6
    assert not solution.converged


def test_a_large_preconditioner_is_factored_in_parts(monkeypatch):
    """LAPACK's Cholesky crashes on some 15,000 rows, so the limit is lowered here."""
    x = np.random.default_rng(0).standard_normal((150, 4))
    matrix, solver = wl.Rbf(1)(x), wl.ConjugateGradient(tol=1e-10, rank=75)
    whole = wl.solve(matrix, x[:, 0], ridge=0.1, solver=solver)
    sizes, cholesky = [], np.linalg.cholesky
    monkeypatch.setattr("widelimit.solvers.conjugate_gradient._LARGEST_FACTORIZATION", 20)
    monkeypatch.setattr(np.linalg, "cholesky", lambda part: sizes.append(len(part)) or cholesky(part))
    parted = wl.solve(matrix, x[:, 0], ridge=0.1, solver=solver)
    assert sorted(sizes) == [18, 19, 19, 19]
    np.testing.assert_allclose(parted.history[:8], whole.history[:8], rtol=1e-6)
    np.testing.assert_allclose(parted.coef, np.linalg.solve(matrix + 0.1 * np.eye(150), x[:, 0]), atol=1e-7)
