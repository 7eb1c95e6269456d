"""Results go to standard output; messages, warnings and errors to standard error."""

import io
import json
import logging
import os
import re
import shlex
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from widelimit._util.arguments import arguments_spelled
from widelimit._util.errors import WidelimitError

if TYPE_CHECKING:
    from widelimit.estimators.scores import Score

# Control characters, line separators, what reorders a line's text, and a file name's undecodable bytes.
_NOT_TEXT = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_WORDS = {"Standardize": "standard"}  # for the objects that the library's messages recommend


class Outcome(NamedTuple):
    lines: list[str]  # not one text, since a line break in a user's name must not start a line
    figures: Mapping[str, object]


def as_text(text: str, kept: str = "") -> str:
    """With whatever a terminal would obey written as in Python's strings, except for the characters in `kept`."""
    return _NOT_TEXT.sub(lambda found: found[0] if found[0] in kept else ascii(found[0])[1:-1], text)


def flag(name: str, value: object = None) -> str:
    """One of the library's arguments, as it is typed in a shell."""
    option = "--scheduler" if name == "client" else f"--{name.replace('_', '-')}"
    if value is None or value is True:
        return option
    return f"{option} {shlex.quote(_WORDS.get(type(value).__name__, str(value)))}"


def say(message: str) -> None:
    print(as_text(message), file=sys.stderr, flush=True)


class _Saying(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a closed terminal must not end a fit
            say(record.getMessage())


def format_seconds(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.1f} s"


def score_text(score: "Score") -> str:
    from widelimit.estimators.scores import accuracy_text  # only here, so that --help is instant

    if "accuracy" in score:
        figures = f"Accuracy: {accuracy_text(score)}"
    else:
        error = score.get("standard_error")  # a model file of version 1 has none
        figures = f"RMSE: {score['rmse']:.4g}" + ("" if error is None else f" ± {float(f'{error:.2g}'):.4g}")
        figures += "" if score["r2"] is None else f", R²: {score['r2']:.4f}"
    return f"{figures} on {score['n']:,} samples"


def run_command(work: Callable[[], Outcome | None], *, as_json: bool) -> None:
    """Print a command's outcome, and turn a user's mistake into one message."""
    start = time.perf_counter()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe may have a narrow encoding, which a class's name would break
        sys.stdout.reconfigure(encoding="utf-8")
    library = logging.getLogger("widelimit")
    library.setLevel(logging.INFO)
    library.handlers = [_Saying()]
    try:
        with warnings.catch_warnings(), arguments_spelled(flag):
            warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}")
            outcome = work()
        seconds = time.perf_counter() - start
        if outcome and as_json:
            print(json.dumps({**outcome.figures, "seconds": round(seconds, 3)}))
        elif outcome:
            print(*map(as_text, outcome.lines), sep="\n", flush=True)
            say(f"Done in {format_seconds(seconds)}.")
    except BrokenPipeError:
        raise  # as in `widelimit predict ... | head`; Typer exits quietly
    except (WidelimitError, OSError) as error:
        say(f"Error: {error}")
        raise SystemExit(2) from None
    except MemoryError:
        say("Error: the machine ran out of memory. Use --limit, or a smaller --memory.")
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        say("Stopped.")
        os._exit(130)  # a normal exit would wait for any LAPACK call that is still running in a side thread
