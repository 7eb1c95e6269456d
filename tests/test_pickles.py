"""Pickles of earlier commits still work, and new ones name public classes. test_releases.py has the models'."""

import doctest
import inspect
import io
import json
import pickle
import pkgutil
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import cloudpickle
import joblib
import numpy as np
import old_pickles
import pytest
import releases
import torch
from old_pickles import RECORDS, answer, public

import widelimit as wl
from widelimit import _aliases

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")

COMMITS = sorted(path.name.partition(".")[0] for path in RECORDS.iterdir())


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    @cache
    def unpacked(commit):
        shutil.unpack_archive(RECORDS / f"{commit}.tar.xz", folder := tmp_path_factory.mktemp(commit))
        return folder

    return unpacked


def assert_answers_as_it_did(folder, name, value):
    found, expected = answer(name, value), json.loads((folder / "answers.json").read_text())[name]
    if np.asarray(expected).dtype == float:  # features and pooled kernels are computed in float32
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
    else:
        assert found == expected


@pytest.mark.parametrize(
    ("commit", "name"), [(commit, name) for commit in COMMITS for name in old_pickles.held(commit)]
)
def test_an_old_pickle_answers_as_it_did(record, commit, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # one Gram has a store
    value = pickle.loads((record(commit) / f"{name}.pickle").read_bytes())
    again = pickle.loads(pickle.dumps(value))
    for either in (value, again):
        assert_answers_as_it_did(record(commit), name, either)


@pytest.mark.parametrize("commit", COMMITS)
def test_what_joblib_and_pytorch_pickled_still_works(record, commit):
    folder = record(commit)
    assert_answers_as_it_did(folder, "strays", joblib.load(folder / "strays.joblib"))
    assert_answers_as_it_did(folder, "twin", torch.load(folder / "twin.pt", weights_only=False))


@pytest.mark.parametrize("commit", COMMITS)
def test_each_public_class_and_function_is_found_where_it_was(record, commit):
    """If this fails, give the module that the error names a line in _aliases.py."""
    for name, value in pickle.loads((record(commit) / "public.pickle").read_bytes()).items():
        assert value is public(name)


@pytest.mark.parametrize("old", _aliases.MOVED)
def test_each_alias_leads_somewhere(old):
    assert pkgutil.resolve_name(f"widelimit.{old}")
    assert pkgutil.resolve_name(f"widelimit.{_aliases.MOVED[old]}".rstrip("."))


def names_in(data):
    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            if module.partition(".")[0] == "widelimit":
                names.add(f"{module}.{name}")
            return super().find_class(module, name)

    names = set()
    Recording(io.BytesIO(data)).load()
    return names


@pytest.mark.parametrize("dumps", [pickle.dumps, cloudpickle.dumps, pickle._dumps])  # joblib builds on the last
def test_each_public_class_and_function_is_pickled_by_its_public_name(dumps):
    for name in wl.__all__:
        if not inspect.ismodule(value := getattr(wl, name)):
            assert names_in(dumps(value)) == {f"widelimit.{name}"}


@pytest.mark.parametrize("name", sorted(releases.MODELS.keys() - releases.ONLY_PICKLED))
def test_a_model_that_can_be_saved_is_pickled_with_no_private_name(name):
    model = pickle.loads((releases.RECORDS / f"645e2c7/models/{name}.pickle").read_bytes())
    assert names_in(pickle.dumps(model)) <= {f"widelimit.{name}" for name in wl.__all__}


def test_an_old_pickle_may_be_the_first_to_import_the_package():
    program = "import pickle, sys; sys.stdout.buffer.write(pickle.dumps(pickle.load(sys.stdin.buffer)))"
    old = (releases.RECORDS / "645e2c7/kernels/random.pickle").read_bytes()
    new = subprocess.run([sys.executable, "-c", program], input=old, capture_output=True, check=True).stdout
    assert names_in(new) == {f"widelimit.{name}" for name in ("RandomFeatures", "Serial", "Dense", "Relu")}


def test_a_private_class_with_a_public_ones_name_stays_itself(monkeypatch):
    module = sys.modules[wl.Kernel.__module__]
    monkeypatch.setattr(module, "Gram", namesake := type("Gram", (), {"__module__": module.__name__}), raising=False)
    _aliases._adapt(module)
    assert pickle.loads(pickle.dumps(namesake)) is namesake


def test_a_public_class_still_shows_its_source_and_its_examples():
    assert "class Kernel(" in inspect.getsource(wl.Kernel)
    assert Path(inspect.getsourcefile(wl.Kernel)).name != "__init__.py"
    found = doctest.DocTestFinder().find(inspect.getmodule(wl.Kernel))
    assert any(test.examples for test in found if test.name.endswith(".Kernel"))
