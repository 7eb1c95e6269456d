"""The command that repeats the published tables."""

import json
import shutil

import numpy as np
import pytest
import reproduce
from published import page, rows
from sklearn.datasets import load_digits
from sklearn.model_selection import LeaveOneOut, cross_val_score

import widelimit as wl


def test_the_manuals_tables_are_those_of_its_results():
    results = reproduce.read_json(reproduce.RESULTS, [])
    assert reproduce.PAGE.read_text(encoding="utf-8") == page.with_tables(reproduce.PAGE, results)


def test_rows_are_the_librarys_results_and_are_not_run_twice(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(rows, "MOST_STEPS", 16)
    x, y = load_digits().images[:400, ..., None], load_digits().target[:400]
    np.savez("digits.npz", x_train=x[:300], y_train=y[:300], x_test=x[300:], y_test=y[300:])
    command = "--cifar digits.npz --train 40 --test 30 --features 256 --rows exact5 flips-boosting small5 wide10"
    reproduce.main(command.split())
    first = json.loads((tmp_path / "build/published.json").read_text())
    reproduce.main(f"{command} --rows exact5 --repeats 2".split())
    *again, last = json.loads((tmp_path / "build/published.json").read_text())
    assert again == first
    assert len(list(tmp_path.glob("build/published/*/manifest.json"))) == 8  # choosing the steps needs no other
    assert [result["row"] for result in first] == command.split()[-4:]

    train, test = wl.subsample(y[:300], 40, seed=1), 300 + wl.subsample(y[300:], 30, seed=1)
    model = wl.KernelClassifier(wl.Kernel(wl.myrtle(5), kind="nngp"), preprocess=wl.ZCA().fit(x[:300]))
    assert last["accuracy"] == model.fit(x[train], y[train]).score(x[test], y[test])
    gram, fixed = (
        model.kernel(model.preprocess.transform(x[train])),
        wl.KernelClassifier("precomputed", ridge=model.ridge_),
    )
    assert last["leave_one_out"] == pytest.approx(cross_val_score(fixed, gram, y[train], cv=LeaveOneOut()).mean())
    assert f"| Exact Myrtle5 | {50 * (first[0]['accuracy'] + last['accuracy']):.1f} ± " in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_boosting_stops_early_on_noise_and_late_on_signal(monkeypatch):
    monkeypatch.setattr(rows, "MOST_STEPS", 32)
    x, y = load_digits().data[:400], load_digits().target[:400]
    gram = wl.gram(wl.Rbf(30), x)
    assert rows.validated_steps(gram, y, seed=0) == 32
    assert rows.validated_steps(gram, np.random.default_rng(0).permutation(y), seed=0) == rows.BLOCKS


@pytest.mark.parametrize(("test", "error"), [(100, 5.0), (10, 8.5)])
def test_draws_that_share_test_images_do_not_count_them_twice(test, error):
    """Four draws of 10 from 100 hold 34.4 different images on average, and √(0.25 / 34.4) is 8.5%."""
    draw = {"row": "exact5", "train": 40, "test": test, "test_split": 100, "features": None, "accuracy": 0.5}
    assert f"| 50.0 ± {error} |" in page.tables([draw | {"detail": "", "seconds": 1}] * 4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--repeats 0", "--repeats must be at least 1"),
        ("--results .", "not a file of results"),
        ("", "with --cifar"),
        (f"--cifar noise.npz --results {reproduce.RESULTS.name}", "other images or labels"),
    ],
)
def test_mistakes_are_named(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(reproduce.RESULTS, tmp_path)
    x, y = np.random.default_rng(0).random((20, 4, 4, 1)), np.arange(20) % 2
    np.savez("noise.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    with pytest.raises(SystemExit):
        reproduce.main(flags.split())
    assert message in capsys.readouterr().err
