"""`widelimit fit`."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

import widelimit as wl
from widelimit._util.atomic import check_writable
from widelimit._util.checks import real_array
from widelimit._util.errors import WidelimitError
from widelimit.cli.choices import inferred_task, model_settings
from widelimit.cli.estimates import estimate_fit
from widelimit.cli.output import Outcome, say, score_text
from widelimit.cli.settings import Placement, Recipe
from widelimit.data.reading import read_request
from widelimit.data.request import Data, Request, listed


def read_labelled(request: Request) -> Data:
    data = read_request(request)
    if data.y is None:
        if data.files:
            raise request.problem("its pictures have no classes. Put them in one folder for each class.")
        if hasattr(data.x, "columns"):
            raise request.problem(f"name a column that has values with --target. It has: {listed(data.x.columns)}.")
        raise request.problem("it has no targets. Name their column or array with --target, or choose another --split.")
    if data.y.dtype.kind != "U":
        real_array(f"The target in {request.path}", data.y)
    return data


def check_output(output: Path, *inputs: Path) -> None:
    check_writable(output)
    refuse_overwriting("-o", output, *inputs)


def refuse_overwriting(flag: str, output: Path, *inputs: Path) -> None:
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise WidelimitError(f"{flag} {output} would overwrite an input of this command. Choose another name.")


def run_fit(request: Request, output: Path | None, recipe: Recipe, placement: Placement) -> Outcome:
    settings = model_settings(recipe, placement)
    if output:
        check_output(output, request.path, *(Path(name) for name in (recipe.net, request.target) if name))
    elif not placement.dry_run:
        raise WidelimitError("Say where to save the model, with -o MODEL.")
    shrink = wl.AutoRegressor(**settings)._recipe.convolves
    kind = {"regress": "number", "classify": "class"}.get(recipe.task or "")
    data = read_labelled(replace(request, size=settings["size"], shrink=shrink, keep=recipe.keep, target_kind=kind))
    assert data.y is not None
    if isinstance(data.x, pd.DataFrame) and any(data.x.index.names):
        say("--keep COLUMN uses a column of the index.")
    task, reason = (recipe.task, "") if recipe.task else inferred_task(data.y)
    say(f"Task: {task}, since {reason}. --task overrides that." if reason else f"Task: {task}.")
    if recipe.flips and task == "regress":
        raise WidelimitError("--flips is for classifying images. Leave it out.")
    y = data.y.ravel() if task == "classify" and data.y[0].size == 1 else data.y
    model = wl.AutoClassifier(flips=recipe.flips, **settings) if task == "classify" else wl.AutoRegressor(**settings)
    if placement.dry_run or not output:
        plan = model._plan(data.x, y)
        return estimate_fit(plan.estimator, plan.x, plan.y, len(plan.chosen), plan.searches)

    model.fit(data.x, y, progress=True)
    model.target_name_, model.conventions_ = data.target, tuple(data.conventions)
    model.data_name_ = request.path.resolve().name
    if data.rows is not None:
        model.training_rows_ = data.rows[model.training_rows_]
    wl.save(model, output)
    count, solver = min(len(y), recipe.limit or len(y)), type(model.solver_).__name__
    text = f"Saved {output}: {count:,} samples, ridge {model.ridge_:.3g}, {solver} (residual {model.residual_:.1e})."
    lines = [text, f"Held-out estimate. {score_text(model.held_out_)}"] if model.held_out_ else [text]
    figures = {"n": count, "task": task, "kernel": model.kernel_name_, "held_out": model.held_out_}
    figures |= {"ridge": model.ridge_, "solver": solver, "residual": model.residual_, "converged": model.converged_}
    return Outcome(lines, {**figures, "model": str(output)})
