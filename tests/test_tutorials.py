"""Each tutorial runs as written, prints what it shows, and bears out what it says."""

from types import SimpleNamespace

import numpy as np
import pytest
from tutorials import FOLDER, PAGES, agrees, follow

import widelimit as wl


def table(page):
    scores = [model.score(page.x[300:], page.y[300:]) for model in page.models.values()]
    assert abs(scores[0] - scores[1]) < 0.03
    assert np.mean(abs(page.found["prediction"] - page.truth) < 1.96 * page.found["std"]) > 0.9


def photos(page):
    assert 0.8 < wl.load("model.wl").score(page.x, page.y) < 1  # with no mistake, there would be nothing to look at


def network_to_training(page):
    assert 8 < page.errors[16] / page.errors[4096] < 32  # the root of the widths' ratio is 16
    assert np.mean(page.losses) == pytest.approx(page.dynamics.loss(page.steps), rel=0.2)
    band = page.dynamics.predict(page.grid, page.steps)
    outputs = np.array([module(page.grid)[:, 0].detach().numpy() for module in page.networks])
    assert np.mean(abs(outputs - band.mean) < 2 * band.std) > 0.9
    assert band.std.max() > 5 * np.median(page.dynamics.predict(page.x, page.steps).std)


def your_model(page):
    assert page.trained <= min(page.untrained, page.infinite)
    same_class = np.kron(np.eye(2), np.ones((40, 40))) == 1
    before, after = (cosines[same_class].mean() - cosines[~same_class].mean() for cosines in (page.before, page.after))
    assert before < 0.05 < 0.08 < after


def sequences_and_graphs(page):
    assert page.accuracies[1] < 0.6 < 0.95 < page.accuracies[4]
    assert page.accuracy > 0.9
    entries = page.kernel([page.ring, page.triangles])
    np.testing.assert_allclose(entries, entries[0, 0], rtol=1e-6)


def distillation(page):
    real, distilled = page.accuracy(page.x_real, page.y_real), page.accuracy(page.x_small, page.y_small)
    assert (real + page.everything) / 2 < distilled < page.everything
    assert wl.load("ten.npz.wl").score(page.digits.data, page.y) > 0.85


def tracing(page):
    assert set(np.argsort(-page.blame)[:3]) | set(np.argsort(-page.scores)[:3]) <= set(page.spoilt)
    others = np.arange(500) != page.blame.argmax()
    without = wl.KernelClassifier(page.kernel, ridge=0.01).fit(page.x_train[others], page.labels[others])
    [change] = page.model.decision_function(page.victim) - without.decision_function(page.victim)
    assert change[1] - change[7] == pytest.approx(page.blame.max(), rel=1e-3)


def three_limits(page):
    assert page.flows["time inf"].predict([[-1.0], [0.0]]) == pytest.approx([1, 2.5])
    assert all(solution.converged and len(solution.history) < 40 for solution in page.solutions.values())
    assert list(page.accuracies.values()) == sorted(page.accuracies.values())


@pytest.mark.parametrize("name", PAGES)
def test_a_tutorial_runs_prints_what_it_shows_and_bears_out_its_claims(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reading = follow(PAGES[name])
    assert reading.outputs
    for shown, printed in reading.outputs:
        assert agrees(shown, printed), f"The page shows\n{shown}but the code printed\n{printed}"
    assert reading.pictures
    assert all((FOLDER / file).stat().st_size < 60_000 for file in reading.pictures)
    globals()[name.replace("-", "_")](SimpleNamespace(**reading.variables))


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ("Row 317:  0.50, 90.0% ± 2.0\nand more", True),
        ("Row 317: 0.51, 88.3% ± 2.4", True),
        ("Row 318: 0.50, 90.0% ± 2.0", False),
        ("Row 317: 0.55, 90.0% ± 2.0", False),
        ("Row 317: -0.50, 90.0% ± 2.0", False),
        ("Row 317: 0.50, 84.0% ± 2.0", False),
        ("Row 317: 0.50, 90.0% ± 5.0", False),
        ("Line 317: 0.50, 90.0% ± 2.0", False),
    ],
)
def test_an_output_agrees_only_if_its_words_are_the_same_and_its_numbers_close(printed, expected):
    assert agrees("Row 317: 0.50, 90.0% ± 2.0\n...", printed) == expected
