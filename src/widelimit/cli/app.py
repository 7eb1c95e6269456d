"""The commands and their flags. Each imports its work only when it runs, so that --help is instant."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from widelimit import __version__
from widelimit.cli.output import reporting
from widelimit.cli.settings import Placement, Recipe

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Data = Annotated[Path, Argument(metavar="DATA", help="A Parquet image set (a file or a folder) or an .npz file.")]
Model = Annotated[Path, Argument(metavar="MODEL", help="A model file from 'widelimit fit'.")]
Split = Annotated[str | None, Option(metavar="NAME", help="The split to read. Default: train to fit, otherwise test.")]
Target = Annotated[str | None, Option(metavar="COLUMN", help="The column or array to predict.")]
Limit = Annotated[int | None, Option(min=1, metavar="N", help="Use a seeded sample that keeps the classes' shares.")]
Seed = Annotated[int, Option(min=0, metavar="N", help="The seed of --limit.")]
Engine = Annotated[str, Option(metavar="auto|cpu|reference", help="What computes the kernel.")]
MemoryLimit = Annotated[str | None, Option(metavar="SIZE", help="Such as 2GB. Default: most of what is free.")]
Store = Annotated[Path | None, Option(metavar="DIR", help="Keep kernel entries here, to resume or reuse them.")]
DryRun = Annotated[bool, Option("--dry-run", help="Print the path and the expected time, memory and disk, and stop.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"widelimit {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Fit and use models with the exact kernels of infinitely wide neural networks."""


@app.command()
def demo(as_json: AsJson = False) -> None:
    """Classify scikit-learn's handwritten digits with an exact Myrtle kernel. Needs no download."""
    with reporting(as_json) as report:
        from widelimit.cli.demo import run_demo

        report(run_demo())


@app.command()
def fit(
    data: Data,
    output: Annotated[Path | None, Option("--output", "-o", metavar="MODEL", help="The model file to write.")] = None,
    target: Target = None,
    task: Annotated[str | None, Option(metavar="classify|regress", help="Default: inferred from the target.")] = None,
    limit: Limit = None,
    seed: Seed = 0,
    net: Annotated[
        str | None,
        Option(metavar="myrtle5|myrtle7|myrtle10|mlp|FILE.json", help="Default: myrtle5 for images, otherwise mlp."),
    ] = None,
    activation: Annotated[str | None, Option(metavar="NAME", help="A preset's activation. Default: relu.")] = None,
    kind: Annotated[str | None, Option(metavar="ntk|nngp", help="Default: nngp for Myrtle, otherwise ntk.")] = None,
    features: Annotated[
        int | None, Option(min=1, metavar="N", help="Estimate the NNGP from this many features of small networks.")
    ] = None,
    width: Annotated[int | None, Option(min=1, metavar="N", help="Their width, or the filters of --patches.")] = None,
    patches: Annotated[bool, Option("--patches", help="Use filters taken from the training images.")] = False,
    preprocess: Annotated[
        str, Option(metavar="auto|zca|standard|none", help="auto is zca for Myrtle, none for patches, else standard.")
    ] = "auto",
    ridge: Annotated[str, Option(metavar="auto|NUMBER", help="auto chooses it on the training data.")] = "auto",
    flips: Annotated[bool, Option("--flips", help="Also train on each image's mirror.")] = False,
    solver: Annotated[str | None, Option(metavar="cholesky|cg|boosting|flow", help="Default: by size.")] = None,
    time: Annotated[float | None, Option(metavar="T", help="When the flow stops. Default: inf.")] = None,
    block_size: Annotated[int | None, Option(min=1, metavar="M", help="The samples in a block of boosting.")] = None,
    split: Split = None,
    engine: Engine = "auto",
    store: Store = None,
    memory: MemoryLimit = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Fit a model to DATA and save it."""
    with reporting(as_json) as report:
        from widelimit.cli.fitting import run_fit
        from widelimit.data.request import Request

        recipe = Recipe(
            task, net, activation, kind, features, width, patches, preprocess, ridge, flips, solver, time, block_size
        )
        report(
            run_fit(
                Request(data, target, split), output, recipe, limit, seed, Placement(engine, memory, store, dry_run)
            )
        )


@app.command()
def evaluate(
    model: Model,
    data: Data,
    limit: Limit = None,
    seed: Seed = 0,
    target: Target = None,
    split: Split = None,
    engine: Engine = "auto",
    store: Store = None,
    memory: MemoryLimit = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Score MODEL on labelled DATA."""
    with reporting(as_json) as report:
        from widelimit.cli.predicting import run_evaluate
        from widelimit.data.request import Request

        report(
            run_evaluate(
                model, Request(data, target, split, "test"), limit, seed, Placement(engine, memory, store, dry_run)
            )
        )


@app.command()
def predict(
    model: Model,
    data: Data,
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Default: standard output.")] = None,
    split: Split = None,
    engine: Engine = "auto",
    store: Store = None,
    memory: MemoryLimit = None,
    dry_run: DryRun = False,
) -> None:
    """Write MODEL's predictions for DATA as CSV."""
    with reporting(as_json=False) as report:
        from widelimit.cli.predicting import run_predict
        from widelimit.data.request import Request

        request = Request(data, None, split, "test", labelled=False)
        if estimate := run_predict(model, request, output, Placement(engine, memory, store, dry_run)):
            report(estimate)


def main() -> None:
    app(prog_name="widelimit")
