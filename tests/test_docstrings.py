"""The reference is generated from the docstrings, so each must be complete. pytest runs their examples as doctests."""

import inspect
import re

import pytest

import widelimit as wl

RESULTS = {"Gram", "Prediction", "Propagation", "Solution", "Spectrum"}  # users do not call these classes


def public():
    for name in wl.__all__:
        if inspect.ismodule(value := getattr(wl, name)):
            yield from ((f"{name}.{member}", getattr(value, member)) for member in value.__all__)
        else:
            yield name, value


def methods(kind):
    for name, member in inspect.getmembers(kind, callable) if inspect.isclass(kind) else ():
        ours = str(getattr(member, "__module__", "")).startswith("widelimit")
        if ours and (name == "__call__" or not name.startswith("_")):
            yield member


def undescribed(value):
    section = re.search(r"^Args:\n((?: .*\n|\n)*)", f"{inspect.getdoc(value)}\n", re.MULTILINE)
    described = re.findall(r"^    \*{0,2}(\w+): \S", section[1] if section else "", re.MULTILINE)
    return set(inspect.signature(value).parameters).difference(described, ["self"])


NAMES = dict(public())


@pytest.mark.parametrize("name", NAMES)
def test_a_public_name_gives_its_arguments_and_an_example(name):
    value = NAMES[name]
    assert re.search(r"^Examples:\n    (.*\n)*? *>>> ", inspect.cleandoc(value.__doc__ or ""), re.MULTILINE)
    if name not in RESULTS and not (inspect.isclass(value) and issubclass(value, Exception)):
        assert not undescribed(value)
    assert not {method.__qualname__: names for method in methods(value) if (names := undescribed(method))}
    assert not [method.__qualname__ for method in methods(value) if not inspect.getdoc(method)]
