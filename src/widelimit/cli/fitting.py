"""`widelimit fit`: from the flags to a saved model."""

import re
from dataclasses import MISSING, fields, replace
from pathlib import Path

import numpy as np
import pandas as pd

import widelimit as wl
from widelimit._util.atomic import check_writable
from widelimit._util.checks import Array, one_of, real_array, real_number
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import budget
from widelimit._util.names import shortened
from widelimit.auto.base import AutoModel
from widelimit.auto.forecast import forecast_fit
from widelimit.auto.recipes import PRESET_NAMES, is_preset
from widelimit.cli.commands import changed_flags, command_line, engine_flag, reading_flags
from widelimit.cli.estimates import dry_run
from widelimit.cli.flags import Placement, Recipe
from widelimit.cli.hints import suggest_backbone
from widelimit.cli.holding_out import ignored_columns, taken_out, with_their_columns
from widelimit.cli.output import Outcome, say, score_text
from widelimit.cluster.connection import cluster_of
from widelimit.data.images.shaping import Size, checked_size
from widelimit.data.reading import read_request
from widelimit.data.request import Data, Request, listed
from widelimit.estimators.factor_cache import FactorCache
from widelimit.matrices.store import store_root
from widelimit.networks.activations import Activation
from widelimit.networks.layers import Layer
from widelimit.networks.serialization import LAYER_TYPES
from widelimit.planning.fit import LARGEST_RIDGE_SEARCH
from widelimit.solvers.system import Solver

_PASSED_ON = ("kind", "features", "width", "patches", "backbone", "preprocess", "limit", "seed")
_READER_BYTES, _BYTES_PER_CELL, _FILE_COPIES = 4_000_000, 140, 6  # measured on narrow and wide tables, rounded up
_MOST_NUMERIC_CLASSES = 20
_MOST_SHARES, _SMALLEST_SHARE = 8, 0.01
_MOST_TARGET_TEXTS = 100_000  # they stand in a model file's header, which every prediction reads


def run_fit(request: Request, output: Path | None, recipe: Recipe, placement: Placement) -> Outcome:
    model = unfitted_model(recipe, placement)
    if output:
        check_output(output, *input_files(request, recipe))
    elif not placement.dry_run:
        raise WidelimitError("Say where to save the model, with -o MODEL.")
    model, data, y = read_for(model, replace(request, spelled=True), recipe)
    texts, data = None if model._classifies else data.target_texts, data._replace(cells=None)
    data, groups, order = taken_out(request, recipe, data)
    suggest_backbone("fit", request, output or Path("model.wl"), recipe, data)
    if placement.dry_run or not output:
        return dry_fit(model, request, data, y, groups, order)

    model.fit(data.x, y, groups=groups, order=order, progress=True)
    flags = reading_flags(request) | changed_flags(recipe) | engine_flag(placement.engine)
    name_source(model, request, recipe, data, command_line("fit", [request.path], flags, output))
    _name_samples(model, data, texts)
    model.estimator_._add_weights(progress=True)
    shares = model._ranked_importances() if model._may_search else {}  # they could outlast a fit with no search
    wl.save(model, output)
    task = "classify" if model._classifies else "regress"
    if task == "regress":  # after saving, so that Ctrl-C loses nothing
        model.estimator_._fill_cache(progress=True)
    count, solver = min(len(y), recipe.limit or len(y)), type(model.solver_).__name__
    text = f"Saved {output}: {count:,} samples, ridge {model.ridge_:.3g}, {solver} (residual {model.residual_:.1e})."
    held = f", on {model._dependence}" * bool(model._dependence)
    lines = [text, f"Held-out estimate{held}. {score_text(model.held_out_)}"] if model.held_out_ else [text]
    if model.held_out_ and count > LARGEST_RIDGE_SEARCH and model.estimator_.solved_rows_ is None:
        say(f"The estimate is for a model of at most {LARGEST_RIDGE_SEARCH:,} samples. This one usually does better.")
    short = shortened(shares, 40)
    if shown := [f"{short[name]} {share:.0%}" for name, share in shares.items() if share >= _SMALLEST_SHARE]:
        lines.insert(1, f"Importance: {listed(shown, _MOST_SHARES)}.")
    figures = {"n": count, "task": task, "kernel": model.kernel_name_, "held_out": model.held_out_}
    figures |= {"ridge": model.ridge_, "solver": solver, "residual": model.residual_, "converged": model.converged_}
    return Outcome(lines, {**figures, "importances": shares or None, "model": str(output)})


def dry_fit(model: AutoModel, request: Request, data: Data, y: Array, groups: object, order: object) -> Outcome:
    forecast = forecast_fit(model._prepared(data.x, y, None, groups, order))
    return dry_run(forecast._replace(memory_bytes=max(forecast.memory_bytes, _reading_bytes(request.path, data))))


def read_for(model: AutoModel, request: Request, recipe: Recipe) -> tuple[AutoModel, Data, Array]:
    """A model with these settings that suits the task, the data, and its targets."""
    kind = {"regress": "number", "classify": "class"}.get(recipe.task or "")
    request = replace(request, ignore=tuple(recipe.ignore or ()), categorical=tuple(recipe.categorical or ()))
    request = replace(request, size=model.size, shrink=model._recipe.convolves, keep=model.keep, target_kind=kind)
    data, y = read_labelled(with_their_columns(replace(request, lazily=model.backbone is not None), recipe))
    if isinstance(data.x, pd.DataFrame) and any(data.x.index.names):
        say("--keep COLUMN uses a column of the index.")
    task, reason = (recipe.task, "") if recipe.task else _inferred_task(y)
    say(f"Task: {task}, since {reason}. --task overrides that." if reason else f"Task: {task}.")
    if task == "classify":
        model = wl.AutoClassifier(flips=recipe.flips, augment=recipe.augment, **model.get_params(deep=False))
        y = y.ravel() if y[0].size == 1 else y
    elif recipe.flips or recipe.augment:
        raise WidelimitError(f"--{'flips' if recipe.flips else 'augment'} is for classifying images. Leave it out.")
    return model, data, y


def name_source(model: AutoModel, request: Request, recipe: Recipe, data: Data, command: str) -> None:
    model.target_name_, model.conventions_ = data.target, tuple(data.conventions)
    model.data_name_, model.command_, model.ignored_ = request.path.resolve().name, command, ignored_columns(recipe)


def _name_samples(model: AutoModel, data: Data, target_texts: Array | None) -> None:
    """As the user's file does, for reports."""
    rows = model.training_rows_
    assert rows is not None
    if data.unit:
        model.training_places_, model.place_unit_ = data.places[rows], data.unit
    if target_texts is not None and len(rows) <= _MOST_TARGET_TEXTS:
        model.target_texts_ = target_texts[rows].astype(object)
    if data.rows is not None:
        model.training_rows_ = data.rows[rows]


def _reading_bytes(path: Path, data: Data) -> int:
    """Each cell of a text file or a workbook is a Python object for a while. A row costs about two more."""
    if not isinstance(data.x, pd.DataFrame) or not path.is_file() or path.suffix in (".parquet", ".pq"):
        return 0
    return _READER_BYTES + _BYTES_PER_CELL * (data.x.size + 2 * len(data.x)) + _FILE_COPIES * path.stat().st_size


def read_labelled(request: Request) -> tuple[Data, Array]:
    """The data, and its targets."""
    data = read_request(request)
    if data.y is None:
        if data.files:
            raise request.problem("its pictures have no classes. Put them in one folder for each class.")
        if isinstance(data.x, pd.DataFrame):
            raise request.problem(f"name a column that has values with --target. It has: {listed(data.x.columns)}.")
        raise request.problem("it has no targets. Name their column or array with --target, or choose another --split.")
    if data.y.dtype.kind != "U":
        real_array(f"The target in {request.path}", data.y)
    return data, data.y


def input_files(request: Request, recipe: Recipe) -> list[Path]:
    return [request.path, *(Path(name) for name in (recipe.net, request.target) if name)]


def check_output(output: Path, *inputs: Path) -> None:
    check_writable(output)
    refuse_overwriting("-o", output, *inputs)


def refuse_overwriting(flag: str, output: Path, *inputs: Path) -> None:
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise WidelimitError(f"{flag} {output} would overwrite an input of this command. Choose another name.")


def unfitted_model(recipe: Recipe, placement: Placement) -> AutoModel:
    """Every flag is checked here, so that a typing mistake does not wait for the data."""
    if recipe.task is not None:
        one_of("--task", recipe.task, ("classify", "regress"))
    check_placement(placement)
    model = wl.AutoRegressor(
        net=_network(recipe.net),
        activation=_activation(recipe.activation) if recipe.activation else None,
        size=_size(recipe.size),
        ridge=_ridge(recipe.ridge),
        solver=_solver(recipe),
        keep=tuple(recipe.keep or ()),
        engine=placement.engine,
    )
    model.set_params(**{name: vars(recipe)[name] for name in _PASSED_ON}, **placement.settings)._check_settings()
    model._factor_cache = factor_cache(placement)
    return model


def _inferred_task(y: Array) -> tuple[str, str]:
    """The task, and why."""
    if y.dtype.kind not in "iuf":
        return "classify", "the target is not numbers"
    if y[0].size > 1 or np.any(y != np.round(y)):
        return "regress", "the target is numbers"
    values, counts = np.unique(y, return_counts=True)
    numbered = values[0] in (0, 1) and values[-1] - values[0] + 1 == len(values)
    few = len(values) <= min(_MOST_NUMERIC_CLASSES, max(2, len(y) // (2 if numbered else 5)))
    # Many classes are of similar size, where counts of something thin out.
    balanced = numbered and y.dtype.kind != "f" and counts.min() >= max(3, counts.max() / 5)
    return "classify" if few or balanced else "regress", f"the target has {len(values):,} different whole numbers"


def check_placement(placement: Placement) -> None:
    kernel = wl.Kernel(wl.Serial(), engine=placement.engine)
    if not cluster_of(placement.scheduler, placement.memory):  # the workers may have a card where this machine has none
        kernel.path(1)
    elif placement.dry_run:
        say("These figures are for this machine alone. A cluster's workers share the kernel's time and memory.")
    budget(placement.memory)
    if placement.store is not None:
        store_root(placement.store)


def factor_cache(placement: Placement) -> FactorCache | None:
    return None if placement.no_cache else FactorCache()


def _activation(name: str) -> Activation:
    """Every activation that needs no setting has a name here, with nothing to register."""
    named = {
        title.lower(): kind()
        for title, kind in LAYER_TYPES.items()
        if issubclass(kind, Activation) and all(field.default is not MISSING for field in fields(kind) if field.init)
    }
    named["leakyrelu"] = wl.LeakyRelu(0.01)
    return named[one_of("--activation", re.sub("[-_]", "", name).lower(), named)]


def _solver(recipe: Recipe) -> Solver | None:
    """--time and --block-size each imply their solver."""
    name = recipe.solver
    for flag, value, owner in (("--time", recipe.time, "flow"), ("--block-size", recipe.block_size, "boosting")):
        if value is not None:
            if name not in (None, owner):
                raise WidelimitError(f"{flag} is a setting of --solver {owner}, not of {name}. Leave one out.")
            name = owner
    if name is None:
        return None
    solvers = {"cholesky": wl.Cholesky(), "cg": wl.ConjugateGradient(), "boosting": wl.Boosting(recipe.block_size)}
    solvers["flow"] = wl.GradientFlow() if recipe.time is None else wl.GradientFlow(recipe.time)
    return solvers[one_of("--solver", name, solvers)]


def _ridge(text: str) -> float | str:
    try:
        return text if text == "auto" else real_number("--ridge", float(text), minimum=0)
    except ValueError:
        raise WidelimitError(f"--ridge must be auto or a number of at least 0, such as 1e-3, not {text!r}.") from None


def _size(text: str | None) -> Size | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d{1,9})(?:[xX×](\d{1,9}))?", text)):
        raise WidelimitError(f"--size must be a side, such as 32, or height x width, such as 24x32, not {text!r}.")
    return checked_size((int(match[1]), int(match[2] or match[1])))


def _network(name: str | None) -> str | Layer | None:
    if name is None or is_preset(name.lower()):
        return name and name.lower()
    if not (path := Path(name)).is_file():
        raise WidelimitError(f"--net must be one of {PRESET_NAMES} or a JSON file, and '{path}' is neither.")
    return wl.from_json(path.read_bytes())
