"""Programs are written against these signatures. Lines may be added to the snapshot, and never changed."""

import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

import widelimit as wl
from widelimit.cli.app import app

ROOT = Path(__file__).parent.parent


def signature(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def interface():
    for name in wl.__all__:
        value = getattr(wl, name)
        if inspect.ismodule(value):
            yield from (f"{name}.{member}{signature(getattr(value, member))}" for member in value.__all__)
            continue
        if inspect.isclass(value) and issubclass(value, Exception):
            yield f"{name} < {value.__base__.__name__}"
            continue
        yield name + signature(value.__init__ if inspect.isclass(value) and value is not wl.Gram else value)
        owners = [kind for kind in getattr(value, "__mro__", ()) if kind.__module__.startswith("widelimit")]
        members = {member for kind in owners for member in vars(kind) if member == "__call__" or member[0] != "_"}
        fields = {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
        for member in sorted(members - fields):
            found = getattr(value, member)
            if not re.fullmatch(r"set_\w+_request", member):  # scikit-learn writes these
                yield f"{name}.{member}{signature(found) if callable(found) else ''}"
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"widelimit {name} {' '.join(option.opts)} = {option.default!r}" for option in command.params)


def test_signatures_match_the_snapshot():
    assert list(interface()) == (ROOT / "tests/fixtures/public_interface.txt").read_text().splitlines()


@pytest.mark.parametrize("program", ["import widelimit", "import widelimit.cli.app"])
def test_importing_loads_no_heavy_library(program):
    command = [sys.executable, "-c", f"{program}; import sys; print(*sys.modules)"]
    loaded = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    assert not loaded & {"numpy", "scipy", "sklearn", "llvmlite", "pyarrow", "torch"}


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_the_manuals_examples_run_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    for link, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
        target = page.parent / link if link else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"`(\w+)`", (ROOT / "docs/reference.md").read_text(encoding="utf-8"))
    assert set(listed) - {"ValueError"} == set(wl.__all__)
