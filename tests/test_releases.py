"""The two promises: a program written against a release keeps working, and what the release stored still opens."""

import ast
import json
import pickle
import re
import shutil
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import releases
from releases import RECORDS, TRAIN
from sklearn.base import clone

import widelimit as wl

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")

FOLDERS = sorted(RECORDS.iterdir())
EXPECTED = {folder: json.loads((folder / "expected.json").read_text()) for folder in FOLDERS}
# Public names, members and flags that no record has yet.
NEW_ACTIVATIONS = """ABRelu Activation Elu Exp Gabor Gaussian Hermite Monomial Polynomial RectifiedMonomial Sigmoid
    Sign Silu Softplus"""
OLD_ACTIVATIONS = "Abs Cos Elementwise Erf Gelu Identity LeakyRelu NormalizedRff Relu Rff Sin Tanh"
NEW_NAMES = """Aggregate Attention Concat ConvLocal ConvTranspose Dropout Embedding GaussianPool GlobalSumPool Graph
    Positions Pretrained Product Resize Select SmallNetworks Sum SumPool from_torch gnn ntk_product pyramid taylor
    transformer wide_resnet"""
NEW_ANALYSIS = """Propagation Spectrum Spectrum.alignment Spectrum.centred_alignment Spectrum.effective_dimension
    Spectrum.learning_curve critical_w_std plot.propagation plot.selection plot.spectrum propagation select spectrum"""
NEW_TRACING = "GradientFeatures attribute"
NEW_DISTILLING = "convnet distill plot.distilled"
NEW_MEMBERS = {
    "Composed EmpiricalKernel Linear PatchFeatures RandomFeatures Rbf SmallNetworks": "torch",
    "Kernel": "spatial",
    "GradientFeatures": "__call__ diag fingerprint n_features precision seed settings torch transform",
    "Pretrained": "__call__ diag fingerprint precision settings torch transform",
    "AutoRegressor KernelRegressor": "predict_interval",
    "SmallNetworks": "__call__ diag fingerprint precision transform",
    "Composed EmpiricalKernel Kernel Linear PatchFeatures RandomFeatures Rbf SmallNetworks": "settings",
    "KernelRegressor": "sample",
    "AutoClassifier AutoRegressor KernelClassifier KernelRegressor": "influence",
    "Concat Product Sum": "parameter_count with_width",
    f"{NEW_ACTIVATIONS} {OLD_ACTIVATIONS}": "expectations value",
}
NEW_FLAGS = [f"widelimit {command} --no-cache" for command in ("fit", "evaluate", "predict")]
NEW_FLAGS += ["widelimit predict --interval", "widelimit fit --group", "widelimit fit --order"]
NEW_FLAGS += ["widelimit fit --augment", *(f"widelimit {name} --backbone" for name in ("fit", "evaluate", "predict"))]
NEW_FLAGS += [flag for flag, _ in releases.flags() if flag.startswith(("widelimit distill ", "widelimit audit "))]
UNRELEASED = {
    *NEW_NAMES.split(),
    *NEW_ACTIVATIONS.split(),
    *NEW_ANALYSIS.split(),
    *NEW_DISTILLING.split(),
    *NEW_TRACING.split(),
    *NEW_FLAGS,
} | {f"{owner}.{name}" for owners, names in NEW_MEMBERS.items() for owner in owners.split() for name in names.split()}


def each(pattern):
    paths = sorted(RECORDS.glob(f"*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(RECORDS)))


def opened(path):
    if path.suffix == ".pickle":
        return pickle.loads(path.read_bytes())
    return wl.load(path) if path.suffix == ".wl" else wl.from_json(path.read_text())


def assert_holds(found, expected):
    """`found` may have further keys. Features and pooled kernels are computed in float32."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(found[key], value)
    elif np.asarray(expected).dtype == float and np.size(expected):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * np.abs(expected).max(), strict=True)
    else:
        assert found == expected


def accepts_every_call(old, new):
    """Of two signatures: the arguments keep their names, places and defaults, and any new one is optional."""

    def parsed(text):
        found = ast.parse(f"def f{text}: ...").body[0].args
        positional = found.posonlyargs + found.args
        defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
        named = {a.arg: d and ast.unparse(d) for a, d in zip(positional + found.kwonlyargs, defaults, strict=True)}
        return [a.arg for a in positional], named, bool(found.vararg), bool(found.kwarg), len(found.posonlyargs)

    (order, named, args, kwargs, unnamed), (order2, named2, args2, kwargs2, unnamed2) = parsed(old), parsed(new)
    return (
        (args2 and order2 == order if args else order2[: len(order)] == order)
        and kwargs2 >= kwargs
        and unnamed2 <= unnamed
        and all(name in named2 and default in (None, named2[name]) for name, default in named.items())
        and all(default is not None for name, default in named2.items() if name not in named)
    )


def test_the_comparison_of_signatures():
    old = "(x, y=1, *, seed=0)"
    for new in (old, "(x, y=1, z=2, *, more=3, seed=0)", "(x=0, y=1, seed=0)"):
        assert accepts_every_call(old, new)
    for new in ("x, y=2, *, seed=0", "x, *, y=1, seed=0", "x, y=1", "a, y=1, seed=0", "x, y=1, *, seed=0, z", "x, y"):
        assert not accepts_every_call(old, f"({new})")


@each("interface.txt")
def test_names_signatures_and_flags_only_gain_options(path):
    flags, lines = dict(releases.flags()), path.read_text().splitlines()
    for line in lines:
        if line.startswith("widelimit "):
            flag, default = line.split(" = ")
            assert repr(flags.pop(flag).default) == default, line
        elif " < " in line:
            name, base = line.split(" < ")
            assert base in [kind.__name__ for kind in getattr(wl, name).__mro__], line
        else:
            name, old = re.fullmatch(r"([\w.]+)(.*)", line).groups()
            new = releases.signature(attrgetter(name)(wl))
            assert name.partition(".")[0] in wl.__all__
            assert accepts_every_call(old, new) if old else not new, f"{line} became {new}"
    commands = {line.split()[1] for line in lines if line.startswith("widelimit ")}
    assert not [flag for flag, option in flags.items() if option.required and flag.split()[1] in commands]


def test_nothing_becomes_public_by_accident():
    def names(lines):
        return {re.split(r"\(| [<=] ", line)[0] for line in lines}

    released = names(line for folder in FOLDERS for line in (folder / "interface.txt").read_text().splitlines())
    assert names(releases.interface()) - released == UNRELEASED


# By their text, so that a program runs once while a release and today's manual share it.
PROGRAMS = {code: name for name, code in releases.programs(Path(__file__).parent.parent).items()} | {
    path.read_text(encoding="utf-8"): f"{path.parents[1].name}/{path.stem}" for path in RECORDS.glob("*/programs/*")
}


@pytest.mark.parametrize("code", sorted(PROGRAMS, key=PROGRAMS.get), ids=PROGRAMS.get)
def test_the_examples_of_today_and_of_each_release_run(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code, {"__name__": "__main__"})


@each("networks/*")
def test_a_network_opens(path):
    net, built = opened(path), releases.NETWORKS[path.stem]
    assert (net, hash(net), repr(net)) == (built, hash(built), repr(built))
    assert wl.from_json(wl.to_json(net)) == built


@each("kernels/*")
def test_a_kernel_opens_and_keeps_its_values_and_its_fingerprint(path):
    (make, x), expected = releases.KERNELS[path.stem], EXPECTED[path.parents[1]]["kernels"][path.stem]
    kernel, built = opened(path), make()
    assert (repr(kernel), kernel.precision) == (repr(built), built.precision)
    for either in (kernel, built):
        assert_holds(either(x[:2], x[1:3]), expected["values"])
        assert_holds(either.diag(x[1:2])[0], expected["values"][1][0])
        assert "fingerprint" not in expected or either.fingerprint == expected["fingerprint"]


@each("models/*")
def test_a_model_opens_whole(path, tmp_path):
    name, model, expected = path.stem, opened(path), EXPECTED[path.parents[1]]
    assert_holds(releases.results(name, model), expected["models"][name])
    assert set(releases.fitted_attributes(model)) >= set(expected["attributes"][name])
    assert repr(clone(model)) == repr(releases.MODELS[name][0]())
    if hasattr(model, "most_similar") and name != "precomputed":
        assert model.most_similar(releases.MODELS[name][1][:2], 3)[0].shape == (2, 3)
    if name not in releases.ONLY_PICKLED:
        wl.save(model, tmp_path / "again.wl")
        assert_holds(releases.results(name, wl.load(tmp_path / "again.wl")), expected["models"][name])


@each("models/*.pickle")
def test_a_model_fits_again_and_explicit_arguments_keep_their_numbers(path):
    name, expected = path.stem, EXPECTED[path.parents[1]]
    _, x, y = releases.MODELS[name]
    model = opened(path).fit(x[TRAIN], None if y is None else y[TRAIN])
    assert set(releases.fitted_attributes(model)) >= set(expected["attributes"][name])
    found = releases.results(name, model)
    if name in releases.EXPLICIT:  # the probabilities' scale is an automatic choice
        assert_holds(found, {key: value for key, value in expected["models"][name].items() if key != "predict_proba"})


@each("store.tar.xz")
@pytest.mark.parametrize("name", releases.STORED)
def test_a_store_is_found_and_nothing_is_written_again(path, name, tmp_path):
    def files():
        return {file: (file.stat().st_ino, file.stat().st_mtime_ns) for file in store.rglob("*") if file.is_file()}

    if name == "empirical" and EXPECTED[path.parent]["tools"]["versions"] != releases.TOOLS:
        pytest.skip("a module is known by its bytecode, which differs with the versions of Python and PyTorch")
    shutil.unpack_archive(path, store := tmp_path / "store")
    before, expected = files(), EXPECTED[path.parent]["models"][name]
    found = releases.results(name, releases.fitted(name, store=store))
    assert_holds(found, {key: value for key, value in expected.items() if key != "predict_proba"})
    assert files() == before


@each("commands")
def test_commands_run_and_print_what_they_did(path, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(path, tmp_path / "work"))
    releases.write_command_inputs()
    for command, expected in EXPECTED[path.parent]["printed"].items():
        found = releases.printed_by(command)
        if expected.get("standard_error") == 0:  # a wrong result: no score is certain
            assert found["standard_error"] > 0
            found["standard_error"] = 0.0
        assert_holds(found, expected)
        assert "--json" in command or list(found)[: len(expected)] == list(expected)
    for command, keys in EXPECTED[path.parent]["keys"].items():
        assert set(releases.printed_by(command)) >= set(keys)
