"""The commands and their flags. Each imports its work only when it runs, so that --help is instant."""

import gc
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from widelimit import __version__
from widelimit.cli.flags import Distilling, Limit, Placement, Reading, Recipe
from widelimit.cli.output import Outcome, run_command

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Data = Annotated[Path, Argument(metavar="DATA", help="A table (CSV, Excel, Parquet), a folder of images, or arrays.")]
Model = Annotated[Path, Argument(metavar="MODEL", help="A model file from 'widelimit fit'.")]
Target = Annotated[str | None, Option(metavar="COLUMN", help="The column or array to predict.")]
MovedBackbone = Annotated[
    str | None,
    Option(metavar="NAME|DIR", help="Where the model's backbone is now, if it has moved."),
]
AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
_GROUPS = (Recipe, Distilling, Reading, Placement)
_FORMATS = "A .csv, .tsv, .xlsx or .parquet. Default: CSV on standard output."


def _command(run: Callable[..., Outcome | None]) -> None:
    """Register a command. Typer has no groups of flags, so a parameter that is one of ours stands for its fields."""
    own = inspect.signature(run).parameters
    groups = {name: part.annotation for name, part in own.items() if part.annotation in _GROUPS}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    def with_groups(**flags: object) -> None:
        made = {name: group(**{key: flags.pop(key) for key in members[name]}) for name, group in groups.items()}
        run_command(lambda: run(**flags, **made), as_json=bool(flags.get("as_json")))

    flat = (flag for name, part in own.items() for flag in members.get(name, {name: part}).values())
    signature = inspect.Signature([flag.replace(kind=flag.KEYWORD_ONLY) for flag in flat])
    with_groups.__signature__ = signature  # type: ignore[attr-defined]
    app.command(run.__name__, help=run.__doc__)(with_groups)


@contextmanager
def _lasting() -> Iterator[None]:
    """For imports. The garbage collector would look through all that they make many times, and again at exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"widelimit {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Fit and use models with the exact kernels of infinitely wide neural networks."""


@_command
def demo(as_json: AsJson = False) -> Outcome:
    """Classify scikit-learn's handwritten digits with an exact Myrtle kernel. Needs no download."""
    from widelimit.cli.demo import run_demo

    return run_demo()


@_command
def fit(
    data: Data,
    output: Annotated[Path | None, Option("--output", "-o", metavar="MODEL", help="The model file to write.")] = None,
    target: Target = None,
    *,
    recipe: Recipe,
    reading: Reading,
    placement: Placement,
    as_json: AsJson = False,
) -> Outcome:
    """Fit a model to DATA and save it."""
    from widelimit.cli.fitting import run_fit

    return run_fit(reading.request(data, target), output, recipe, placement)


@_command
def evaluate(
    model: Model,
    data: Data,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Also write a page with plots and the worst mistakes.")
    ] = None,
    limit: Limit = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="The seed of --limit.")] = 0,
    target: Target = None,
    backbone: MovedBackbone = None,
    *,
    reading: Reading,
    placement: Placement,
    as_json: AsJson = False,
) -> Outcome:
    """Score MODEL on labelled DATA."""
    from widelimit.cli.predicting import run_evaluate

    return run_evaluate(model, reading.request(data, target), limit, seed, placement, report, backbone)


@_command
def predict(
    model: Model,
    data: Data,
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help=_FORMATS)] = None,
    plain: Annotated[bool, Option("--plain", help="Leave out the probabilities or deviations.")] = False,
    interval: Annotated[
        float | None, Option(metavar="SHARE", help="Add low and high, which hold this share of new values, as 0.9.")
    ] = None,
    backbone: MovedBackbone = None,
    *,
    reading: Reading,
    placement: Placement,
) -> Outcome | None:
    """Write MODEL's predictions for DATA, with probabilities or standard deviations."""
    with _lasting():
        from widelimit.cli.predicting import run_predict

    return run_predict(model, reading.request(data), output, plain, interval, placement, backbone)


@_command
def audit(
    data: Data,
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help=_FORMATS)] = None,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Also write a page that shows the suspects and the duplicates.")
    ] = None,
    target: Target = None,
    *,
    recipe: Recipe,
    reading: Reading,
    placement: Placement,
    as_json: AsJson = False,
) -> Outcome | None:
    """List DATA's samples, with those whose labels are most likely wrong first, and mark the duplicates."""
    from widelimit.cli.auditing import run_audit

    return run_audit(reading.request(data, target), output, report, recipe, placement, as_json=as_json)


@_command
def distill(
    data: Data,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE.npz", help="Their model and picture go beside it.")],
    target: Target = None,
    *,
    flags: Distilling,
    reading: Reading,
    as_json: AsJson = False,
) -> Outcome:
    """Make a few synthetic samples that stand in for DATA. A stopped run continues when it is repeated."""
    from widelimit.cli.distilling import run_distill

    return run_distill(reading.request(data, target), output, flags)


@_command
def info(model: Model, as_json: AsJson = False) -> Outcome:
    """Say what MODEL is."""
    from widelimit.cli.info import run_info

    return run_info(model)


@_command
def explore(
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="On 127.0.0.1. 0 takes any free one.")] = 8050,
) -> None:
    """Serve interactive pages about kernels, on this machine only."""
    from widelimit.cli.exploring import run_explore

    run_explore(port)


def main() -> None:
    app(prog_name="widelimit")
