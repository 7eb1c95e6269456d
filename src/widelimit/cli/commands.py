"""A command as it is typed in a shell, for a user to repeat."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path

from widelimit.cli.flags import Distilling, Reading, Recipe
from widelimit.cli.output import flag
from widelimit.data.request import Request


def command_line(name: str, paths: Sequence[Path], flags: Mapping[str, object], output: Path | None = None) -> str:
    """A flag whose value is None is left out, and one with a list is repeated."""
    words = ["widelimit", name, *(f"./{path}" if str(path).startswith("-") else str(path) for path in paths)]
    each = ((key, one) for key, value in flags.items() for one in (value if isinstance(value, list) else [value]))
    options = [flag(key, value) for key, value in each if value is not None]
    return " ".join([shlex.join([*words, *(["-o", str(output)] if output else [])]), *options])


def reading_flags(request: Request) -> dict[str, object]:
    flags = {name: vars(request)[name] for name in ("target", *(field.name for field in fields(Reading)))}
    return flags | ({"delimiter": "tab"} if request.delimiter == "\t" else {})


def changed_flags(group: Recipe | Distilling) -> dict[str, object]:
    return {field.name: value for field in fields(group) if (value := vars(group)[field.name]) != field.default}


def engine_flag(engine: str) -> dict[str, object]:
    """Of where the work ran, only the engine can change a digit. A scheduler's address may even hold a password."""
    return {} if engine == "auto" else {"engine": engine}
