"""How a message names an argument: as Python does, unless the caller is a program with another way to give it."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

Spelling: TypeAlias = Callable[[str, object], str]


def _in_python(name: str, value: object) -> str:
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, str) else "" if value is None else repr(value)
    return f"{name}={text}"


_spellings: list[Spelling] = [_in_python]  # not a ContextVar, since side threads write messages too


def argument(name: str, value: object = None) -> str:
    """What the reader of a message must type. Call it as the message is written, never on import.

    >>> print(argument("size"), argument("engine", "cpu"), argument("patches", True))
    size= engine="cpu" patches=True
    """
    return _spellings[-1](name, value)


@contextmanager
def arguments_spelled(spelling: Spelling) -> Iterator[None]:
    _spellings.append(spelling)
    try:
        yield
    finally:
        _spellings.pop()
