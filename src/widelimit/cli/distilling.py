"""`widelimit distill`: from the flags to the samples, their model and their picture."""

from dataclasses import fields, replace
from pathlib import Path

import numpy as np

import widelimit as wl
from widelimit._util.atomic import replacing
from widelimit._util.checks import real_number
from widelimit._util.errors import WidelimitError
from widelimit._util.extras import require_extra
from widelimit.auto.distilled import fit_distilled
from widelimit.cli.commands import changed_flags, command_line, reading_flags
from widelimit.cli.fitting import check_output, input_files, name_source, read_for, unfitted_model
from widelimit.cli.flags import Distilling, Placement, Recipe
from widelimit.cli.output import Outcome, say, score_text
from widelimit.data.request import Request
from widelimit.views.sheets import are_pictures, sheet


def run_distill(request: Request, output: Path, flags: Distilling) -> Outcome:
    if (flags.per_class is None) == (flags.samples is None):
        raise WidelimitError("Say how many samples to make: --per-class N for classes, or --samples N for values.")
    if output.suffix.lower() != ".npz":
        raise WidelimitError(f"-o must name a .npz file, not {output}.")
    ridge, rate = real_number("--ridge", flags.ridge, minimum=0), real_number("--rate", flags.rate, positive=True)
    shared = {field.name: vars(flags)[field.name] for field in fields(Recipe) if field.name in vars(flags)}
    recipe = replace(Recipe(**shared), ridge=repr(ridge))
    model = unfitted_model(recipe, Placement(engine=flags.engine, memory=flags.memory, no_cache=True))
    saved, picture, checkpoint = (output.with_name(f"{output.name}.{end}") for end in ("wl", "png", "checkpoint"))
    for path in (output, saved, picture, checkpoint):
        check_output(path, *input_files(request, recipe))
    require_extra("torch", "torch")

    model, data, y = read_for(model, request, recipe)
    if not (count := flags.per_class if model._classifies else flags.samples):
        wanted, other = ("--per-class", "regress") if model._classifies else ("--samples", "classify")
        raise WidelimitError(f"This task takes {wanted} N. Use that, or --task {other}.")
    try:
        options = {"batch": flags.batch, "rate": rate, "checkpoint": checkpoint, "progress": True}
        found = fit_distilled(model, data.x, y, count, flags.steps, **options)
    except KeyboardInterrupt:
        if checkpoint.exists():
            say(f"The same command continues from {checkpoint}.")
        raise

    command = command_line("distill", [request.path], reading_flags(request) | changed_flags(flags), output)
    name_source(model, request, recipe, data, command)
    more = {"classes": model.classes_.astype(y.dtype)} if model._classifies else {"intercept": model.intercept_}
    with replacing(output) as temporary, temporary.open("wb") as file:
        np.savez(file, x=found.x, y=found.y, **more)
    wl.save(model, saved)
    files = {"samples": str(output), "model": str(saved), "picture": None}
    lines = [f"Saved {output}: {len(found.x):,} samples.", f"Saved {saved}: their model, for evaluate and predict."]
    if are_pictures(found.x.shape[1:]):
        with replacing(picture) as temporary:
            sheet(found.x, len(model.classes_) if model._classifies else None).save(temporary, "PNG")
        files["picture"] = str(picture)
        lines.append(f"Saved {picture}: their picture.")
    checkpoint.unlink(missing_ok=True)
    assert model.held_out_
    task = "classify" if model._classifies else "regress"
    figures = {"n": len(found.x), "task": task, "kernel": model.kernel_name_, "held_out": model.held_out_}
    return Outcome(
        [*lines, f"Held-out estimate. {score_text(model.held_out_)}"],
        {**figures, "ridge": ridge, "steps": found.steps, **files},
    )
