"""The library names Python's arguments, and the command line its flags."""

import ast
import inspect
import logging
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import typer.main
from typer.testing import CliRunner

import widelimit as wl
from widelimit.cli.app import app
from widelimit.cli.output import flag

SOURCE = Path(wl.__file__).parent
TREES = {path.relative_to(SOURCE): ast.parse(path.read_text("utf-8")) for path in SOURCE.rglob("*.py")}
COMMANDS = typer.main.get_command(app)
FLAGS = {name for command in (COMMANDS, *COMMANDS.commands.values()) for one in command.params for name in one.opts}
ARGUMENTS = {*inspect.signature(wl.read).parameters, *wl.AutoClassifier().get_params()}
A_FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*")


def texts(*, in_cli):
    """Each piece of text in the source, other than a docstring, with its place."""
    for path, tree in TREES.items():
        docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        for node in ast.walk(tree) if (path.parts[0] == "cli") == in_cli else ():
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                yield f"{path}:{node.lineno}", node.value


def calls_of_argument(tree):
    return {node for node in ast.walk(tree) if isinstance(node, ast.Call) and ast.unparse(node.func) == "argument"}


def test_the_library_spells_out_no_flag_and_no_argument_that_has_one():
    spelled = re.compile(rf"{A_FLAG.pattern}|[a-z] ({'|'.join(ARGUMENTS)})=")
    assert [(place, text) for place, text in texts(in_cli=False) if spelled.search(text)] == []


def test_each_argument_that_a_message_names_exists_in_python_and_as_a_flag():
    names = set()
    for path, tree in TREES.items():
        calls = calls_of_argument(tree)
        names |= {ast.literal_eval(call.args[0]) for call in calls}
        deferred = (calls_of_argument(node) for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
        assert calls == set().union(*deferred), f"{path} spells an argument on import, before its reader is known."
    assert {"header", "size"} <= names <= ARGUMENTS
    assert set(map(flag, names)) <= FLAGS


def test_each_flag_that_the_command_line_names_exists():
    assert {"--target"} <= {name for _, text in texts(in_cli=True) for name in A_FLAG.findall(text)} <= FLAGS


def fit(*flags):
    return CliRunner().invoke(app, ["fit", "t.csv", "--net", "mlp", "--engine", "reference", "-o", "m.wl", *flags])


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("text", "in_python", "typed"),
    [
        ("a,y\n01/02/2024,1.5\n03/04/2024,2.5\n", 'dates="dmy"', "--dates dmy"),
        ("a;y\n1,234;1\n5,678;2\n", 'decimal=","', "--decimal ,"),
        ("a,y\n1,é\n2,è\n", 'encoding="cp1252"', "--encoding cp1252"),
        (
            "it's --size or size=,y\n" + "1.5,1\n2.5,2\n" * 5 + "<0.1,1\n",
            '''of the column 'it's --size or size=' .* categorical="it's --size or size="''',
            "--categorical 'it'\"'\"'s --size or size='",
        ),
    ],
)
def test_an_errors_remedy_works_as_it_is_shown(text, in_python, typed):
    Path("t.csv").write_text(text, "cp1252")
    refused = fit()
    assert refused.exit_code == 2
    assert typed in refused.stderr
    assert fit(*shlex.split(typed)).exit_code == 0
    with pytest.raises(wl.FileFormatError, match=in_python):  # after a command, in the same process
        wl.read("t.csv")


def test_a_note_names_the_argument_and_leaves_a_users_names_alone(caplog):
    frame = pd.DataFrame({"a": np.linspace(0, 1, 12), "keep= --keep": list("abcdefghijkl"), "y": np.arange(12) / 7})
    frame.to_csv("t.csv", index=False)
    note = "Dropping keep= --keep: row identifiers or free text. Name one with {} to keep it."
    assert note.format("--keep") in fit().stderr
    with caplog.at_level(logging.WARNING, "widelimit"):
        wl.AutoRegressor(net="mlp", engine="reference").fit(*wl.read("t.csv"))
    assert note.format("keep=") in caplog.messages
