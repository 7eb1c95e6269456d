"""What images get when nothing is named: patch features or the exact kernel."""

import logging
from functools import partial

import numpy as np
import pytest

import widelimit as wl
from widelimit._util import extras
from widelimit.auto import recipes

RANDOM = np.random.default_rng(0)
SHAPES = RANDOM.random((20, 12, 12, 1))


@pytest.fixture
def _few_filters(monkeypatch):
    def narrow(make, *sizes, **settings):
        return make(*sizes, **settings | {"width": 32, "features": 256})

    monkeypatch.setattr(recipes, "patch_kernel", partial(narrow, recipes.patch_kernel))


def drawn(count, mirrors_differ):
    """Noisy shapes that face either way. Their class is the shape and, as with b and d, perhaps the way too."""
    shapes, mirrored = np.arange(count) % len(SHAPES), RANDOM.random(count) < 0.5
    x = np.where(mirrored[:, None, None, None], SHAPES[shapes, :, ::-1], SHAPES[shapes])
    return x + 0.1 * RANDOM.standard_normal(x.shape), shapes % 4 + 4 * mirrored * mirrors_differ


@pytest.mark.usefixtures("_few_filters")
@pytest.mark.parametrize("flips", [False, True])
def test_mirrors_are_used_only_when_asked_for(flips):
    model = wl.AutoClassifier(flips=flips).fit(*drawn(120, not flips))
    assert model.flips_ == ("folded" if flips else "none")
    assert model.score(*drawn(100, not flips)) > 0.85


@pytest.mark.parametrize(
    ("shape", "settings", "installed", "said"),
    [
        ((30, 12, 12, 3), {}, True, "Kernel: patch features"),
        ((30, 12, 12, 3), {}, True, "flips=True gains a little"),
        ((29, 12, 12, 3), {}, True, "Kernel: myrtle5"),
        ((30, 11, 16, 3), {}, True, "Kernel: myrtle5"),
        ((30, 12, 12, 5), {}, True, "Kernel: myrtle5"),
        ((30, 12, 12, 3), {"preprocess": "zca"}, True, "Kernel: myrtle5"),
        ((30, 12, 12, 3), {"engine": "cpu"}, True, "Kernel: myrtle5"),
        ((30, 12, 12, 3), {"memory": "5MB"}, True, "of memory, patch features would do better.\nKernel: myrtle5"),
        ((30, 12, 12, 3), {}, False, 'pip install ".[torch]"\nKernel: myrtle5'),
    ],
)
def test_the_choice_and_what_would_do_better(shape, settings, installed, said, caplog, monkeypatch):
    if not installed:
        monkeypatch.setattr(extras.util, "find_spec", lambda name: None)
    monkeypatch.setattr(logging.getLogger("widelimit"), "handlers", [])
    with caplog.at_level(logging.INFO, "widelimit"):
        wl.AutoClassifier(**settings)._prepared(RANDOM.random(shape), np.arange(shape[0]) % 2)
    assert said in "\n".join(caplog.messages)
