"""Progress reports: a callback of (done, total), or a bar with the time remaining."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from widelimit._util.errors import WidelimitError

Callback: TypeAlias = Callable[[int, int], object]
Progress: TypeAlias = bool | Callback | None
Advance: TypeAlias = Callable[[int], None]


@contextmanager
def tracked(progress: Progress, total: int, label: str = "Kernel") -> Iterator[Advance]:
    """Yield a function that adds finished units of work and reports the sum."""
    if progress is True:
        with _bar(label) as show, tracked(show, total) as advance:
            yield advance
        return
    if progress and not callable(progress):
        raise WidelimitError(f"progress must be True, False or a function of (done, total), not {progress!r}.")
    done = 0

    def add(amount: int) -> None:
        nonlocal done
        done += amount
        if progress and (amount or not done):
            progress(done, total)

    add(0)
    yield add


def forwarding(advance: Advance, units: int) -> Callback:
    """A callback for one part of a larger job. By the time the part is done, it has advanced the job by `units`."""
    counted = 0

    def report(done: int, total: int) -> None:
        nonlocal counted
        reached = max(counted, units * done // total)
        advance(reached - counted)
        counted = reached

    return report


@contextmanager
def _bar(label: str) -> Iterator[Callback]:
    from rich import progress as rich
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        rich.TextColumn(label),
        rich.BarColumn(),
        rich.TaskProgressColumn(),
        rich.TimeElapsedColumn(),
        rich.TextColumn("elapsed,"),
        rich.TimeRemainingColumn(),
        rich.TextColumn("remaining"),
    )
    with rich.Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=None)
        last_line = bar.get_time()

        def show(done: int, total: int) -> None:
            nonlocal last_line
            bar.update(task, completed=done, total=total)
            # A log file cannot be redrawn, so it gets a new line now and then.
            if not (console.is_terminal or console.is_jupyter) and bar.get_time() - last_line > 20:
                console.print(bar.get_renderable())
                last_line = bar.get_time()

        yield show
