"""Results go to standard output; messages, warnings and errors to standard error."""

import io
import json
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from widelimit.core.errors import WidelimitError


class Outcome(NamedTuple):
    text: str
    figures: dict[str, Any]


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def format_seconds(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.1f} s"


def score_text(score: dict[str, Any]) -> str:
    from widelimit.models.scores import accuracy_text  # only here, so that --help is instant

    if "accuracy" in score:
        figures = f"Accuracy: {accuracy_text(score)}"
    else:
        figures = f"RMSE: {score['rmse']:.4g}" + ("" if score["r2"] is None else f", R²: {score['r2']:.4f}")
    return f"{figures} on {score['n']:,} samples"


@contextmanager
def reporting(as_json: bool) -> Iterator[Callable[[Outcome], None]]:
    """Run a command: yield the function that prints its outcome, and turn a user's mistake into one message."""
    start = time.perf_counter()

    def report(outcome: Outcome) -> None:
        seconds = time.perf_counter() - start
        if as_json:
            print(json.dumps({**outcome.figures, "seconds": round(seconds, 3)}))
        else:
            print(outcome.text, flush=True)
            say(f"Done in {format_seconds(seconds)}.")

    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe may have a narrow encoding, which a class's name would break
        sys.stdout.reconfigure(encoding="utf-8")
    library = logging.getLogger("widelimit")
    library.setLevel(logging.INFO)
    library.handlers = [logging.StreamHandler(sys.stderr)]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}")
            yield report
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
