"""`widelimit fit`."""

from pathlib import Path

import numpy as np

import widelimit as wl
from widelimit.cli.choices import Choices
from widelimit.cli.estimates import estimate_fit
from widelimit.cli.output import Outcome, say
from widelimit.cli.settings import Placement, Recipe
from widelimit.core.atomic import check_writable
from widelimit.core.checks import Array, real_array, samples
from widelimit.core.errors import WidelimitError
from widelimit.data.reading import read_request
from widelimit.data.request import Request
from widelimit.models.estimators import class_labels


def read_labelled(request: Request) -> tuple[Array, Array]:
    x, y = read_request(request)
    if y is None:
        raise request.problem("it has no targets. Name their column or array with --target, or choose another --split.")
    if y.dtype.kind != "U":
        real_array(f"The target in {request.path}", y)
    return x, y


def check_output(output: Path, *inputs: Path) -> None:
    check_writable(output)
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise WidelimitError(f"-o {output} would overwrite an input of this command. Choose another name.")


def run_fit(
    request: Request, output: Path | None, recipe: Recipe, limit: int | None, seed: int, placement: Placement
) -> Outcome:
    choices = Choices(recipe, placement)
    if output:
        check_output(output, request.path, Path(recipe.net or request.path))
    elif not placement.dry_run:
        raise WidelimitError("Say where to save the model, with -o MODEL.")
    x, y = read_labelled(request)
    x, classify = samples(str(request.path), choices.shaped(x)), choices.classifies(y)
    chosen = wl.subsample(y, limit, seed=seed, stratify=classify) if limit else np.arange(len(y))
    say(f"Using {len(chosen):,} of {len(x):,} samples of shape {x.shape[1:]}.")
    model = choices.model(x, len(chosen), classify)
    y = class_labels(y.ravel() if y[0].size == 1 else y) if classify else real_array("The target of a regression", y)
    if placement.dry_run or not output:
        return estimate_fit(model, x, len(chosen))

    if len(chosen) < len(x):
        if model.preprocess is not None:  # on the whole split, since it needs no labels and no kernel
            say(f"Fitting the preprocessing to all {len(x):,} samples.")
            model.preprocess.fit(np.concatenate([x, x[:, :, ::-1]]) if recipe.flips else x)
        x, y = x[chosen], y[chosen]
    model.fit(x, y, progress=True)
    model.target_name_ = request.target
    wl.save(model, output)
    solver = type(model.solver_).__name__
    text = f"Saved {output}: {len(x):,} samples, ridge {model.ridge_:.3g}, {solver} (residual {model.residual_:.1e})."
    figures = {"n": len(x), "ridge": model.ridge_, "solver": solver, "residual": model.residual_}
    return Outcome(text, {**figures, "converged": model.converged_, "model": str(output)})
