"""Stored matrices of small networks, to which more features are added."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
from architectures import relative_error
from peaks import with_peak

import widelimit as wl
from widelimit.matrices import growing
from widelimit.matrices.store import MatrixFolder
from widelimit.planning import placement

RNG = np.random.default_rng(0)
X, NEW, Y = RNG.standard_normal((60, 4, 4, 1)), RNG.standard_normal((9, 4, 4, 1)), np.arange(60) % 3


def small(features):
    return wl.SmallNetworks(wl.pyramid(5), features)


def assert_right(gram, kernel, rows=X, columns=X):
    assert relative_error(np.asarray(gram), kernel(rows, columns)) < kernel.precision


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def computed(monkeypatch):
    """It gives the values of features that were computed since it was last asked."""
    counts, columns = [], wl.SmallNetworks._columns

    def counting(kernel, x, block, memory):
        counts.append(len(x) * (block.stop - block.start))
        return columns(kernel, x, block, memory)

    monkeypatch.setattr(wl.SmallNetworks, "_columns", counting)
    return lambda: sum(counts.pop() for _ in range(len(counts)))


@pytest.mark.parametrize("factor", [None, 3])
def test_only_the_new_features_are_computed_and_the_store_keeps_its_size(factor, tmp_path, computed):
    had, sizes = 0, set()
    for features in (100, 3001, 8000, 8000):
        kernel = factor * small(features) if factor else small(features)
        train, test = wl.gram(kernel, X, store=tmp_path), wl.gram(kernel, NEW, X, store=tmp_path)
        computed()
        train.compute(test)
        assert computed() == (len(X) + len(NEW)) * (features - had)
        assert_right(train, kernel), assert_right(test, kernel, NEW)
        had, sizes = features, sizes | {size(tmp_path)}
    assert len(sizes) == 1


def test_a_model_is_extended_and_saving_it_takes_one_more_pass(tmp_path, computed):
    model = wl.KernelClassifier(small(1000), preprocess=wl.Standardize(), store=tmp_path / "store")
    model.fit(X, Y).predict(NEW)
    before = size(tmp_path)
    computed()
    model.set_params(kernel__n_features=3000).fit(X, Y)
    assert computed() == len(X) * 2000
    outputs = model.decision_function(NEW)
    assert computed() == (len(X) + len(NEW)) * 2000
    wl.save(model, tmp_path / "m.wl"), wl.save(model, tmp_path / "m.wl")
    assert computed() == len(X) * 3000
    loaded = wl.load(tmp_path / "m.wl").set_params(store=tmp_path / "store").decision_function(NEW)
    assert computed() == len(NEW) * 3000
    assert size(tmp_path / "store") == before
    fresh = wl.KernelClassifier(small(3000), preprocess=wl.Standardize()).fit(X, Y).decision_function(NEW)
    assert max(relative_error(outputs, fresh), relative_error(loaded, fresh)) < 1e-4


@pytest.mark.filterwarnings("ignore::widelimit.SingularMatrixWarning")
def test_the_store_and_saving_change_no_prediction_even_at_a_small_ridge(tmp_path):
    x, new = np.linspace(-2, 2, 100)[:, None], RNG.uniform(-2, 2, (9, 1))
    kernel, y = wl.SmallNetworks(wl.Serial(wl.Dense(16, b_std=1), wl.Erf()), 500), RNG.standard_normal(100)
    stored, plain = (wl.KernelRegressor(kernel, ridge=1e-4, store=at).fit(x, y) for at in (tmp_path, None))
    means, (_, errors) = stored.predict(new), stored.predict(new, return_std=True, noise=False)
    np.testing.assert_allclose(errors, plain.predict(new, return_std=True, noise=False)[1], rtol=0.02)
    np.testing.assert_array_equal(stored.most_similar(new, 1)[0], plain.most_similar(new, 1)[0])
    wl.save(stored, tmp_path / "m.wl")
    np.testing.assert_allclose(stored.predict(new, return_std=True, noise=False), [means, errors], atol=1e-7)


def test_a_process_that_is_always_behind_another_still_finishes(tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "_SHORTEST_STEP", 1)
    kernel, add = small(12_000), growing._Pass._add
    ahead = growing._Pass([wl.gram(kernel, X[:9], store=tmp_path)._keeper])
    steps = iter(ahead._steps)

    def overtaken(own, step, advance):
        for other in itertools.islice(steps, bool(own._due(step))):
            add(ahead, other, lambda work: None)
        add(own, step, advance)

    add(ahead, next(steps), lambda work: None)
    monkeypatch.setattr(growing._Pass, "_add", overtaken)
    assert_right(wl.gram(kernel, X[:9], store=tmp_path), kernel, X[:9], X[:9])


def test_a_disk_that_damages_every_tile_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(MatrixFolder, "_checksum", lambda *arguments: RNG.bytes(16))
    with pytest.raises(wl.ResourceError, match="Check the disk"):
        wl.gram(small(8), X[:2], store=tmp_path).compute()


@pytest.mark.parametrize("method", ["write", "drop"])
@pytest.mark.parametrize("survived", [0, 4, 22])
def test_after_a_crash_nothing_is_added_twice(method, survived, tmp_path, monkeypatch, computed):
    wl.gram(small(1000), X, store=tmp_path).compute()
    before, calls, real = size(tmp_path), iter(range(survived)), getattr(MatrixFolder, method)

    def crashing(*arguments, **options):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        real(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(MatrixFolder, method, crashing)
        with pytest.raises(KeyboardInterrupt):
            wl.gram(small(7000), X, store=tmp_path).compute()
    computed()
    # Other steps than before, since the goal is another.
    gram = wl.gram(small(7500), X, store=tmp_path).compute()
    # The matrix has 15 tiles, and the first step ends at 4,096 features.
    assert computed() <= len(X) * (7500 - (4096 if survived > 15 else 1000))
    assert_right(gram, small(7500))
    assert size(tmp_path) <= before + 8 * 12**2 + 32  # at most the tile that was not dropped


def test_fewer_features_leave_the_larger_matrix_alone(tmp_path, computed):
    early = wl.gram(small(300), X, store=tmp_path).compute()
    wl.gram(small(900), X, store=tmp_path).compute()
    assert_right(early, small(300))
    computed()
    late = wl.gram(small(900), X, store=tmp_path).compute()
    assert computed() == 0
    assert_right(late, small(900))


@pytest.mark.parametrize("features", [300, 5000])
def test_a_damaged_or_renamed_tile_is_computed_again(features, tmp_path, caplog):
    wl.gram(small(300), X, store=tmp_path).compute()
    first, second, *_ = sorted(tmp_path.glob("*/*.tile"))
    first.write_bytes(first.read_bytes()[:-1] + b"x")
    second.rename(second.with_name(second.name.replace("_300.", "_200.")))
    assert_right(wl.gram(small(features), X, store=tmp_path), small(features))
    assert caplog.text.count("is damaged") == 2


def test_other_kernels_and_samples_do_not_share_a_matrix(tmp_path):
    wl.gram(small(100), X, store=tmp_path).compute()
    others = [wl.SmallNetworks(wl.pyramid(5), 200, seed=1), wl.SmallNetworks(wl.pyramid(7), 200), 2 * small(200)]
    grams = [wl.gram(kernel, X, store=tmp_path) for kernel in [*others, wl.Composed(small(200), wl.Rff())]]
    wl.gram(small(200), -X, store=tmp_path).compute(*grams)
    for gram in grams:
        assert_right(gram, gram._source.kernel)
    with pytest.raises(wl.WidelimitError, match="other matrices"):
        grams[0].compute(True)


def test_memory_does_not_grow_with_the_features(tmp_path):
    def peak(features, **options):
        gram = wl.gram(wl.SmallNetworks(wl.Dense(64), features), X[:, 0, :, 0], store=tmp_path, **options)
        return with_peak(lambda: gram.compute(progress=lambda *report: reports.append(report)))[1]

    wl.SmallNetworks(wl.Dense(64), 64)(X[:, 0, :, 0])  # compiles
    reports = []
    assert peak(5000, memory="1.2MB") < 1.2e6
    assert reports == sorted(reports)
    assert reports[-1][0] == reports[-1][1]
    assert peak(13_000) * 1.3 > peak(140_000)


def test_a_stored_matrix_of_this_format_is_extended(tmp_path, computed):
    """The fixture is that of `small(8)`."""
    x = np.sin(np.arange(32.0)).reshape(2, 4, 4, 1).round(3)
    shutil.copytree(Path(__file__).parent / "fixtures" / "growing_store_v1", tmp_path / "store")
    gram = wl.gram(small(24), x, store=tmp_path / "store").compute()
    assert computed() == 2 * 16
    assert_right(gram, small(24), x, x)
