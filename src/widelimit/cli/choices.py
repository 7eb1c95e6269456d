"""From the flags to an unfitted model."""

import re
from pathlib import Path
from typing import Any

import numpy as np

import widelimit as wl
from widelimit._util.checks import Array, one_of, real_number
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import budget
from widelimit.auto.recipes import PRESETS
from widelimit.cli.output import say
from widelimit.cli.settings import Placement, Recipe
from widelimit.cluster.connection import cluster_of
from widelimit.data.images.shaping import Size, checked_size
from widelimit.matrices.store import store_root
from widelimit.networks.layers import Layer

_ACTIVATIONS = {
    type(activation).__name__.lower(): activation
    for activation in (
        *(wl.Relu(), wl.LeakyRelu(0.01), wl.Abs(), wl.Erf(), wl.Gelu(), wl.Tanh()),
        *(wl.Sin(), wl.Cos(), wl.Rff(), wl.NormalizedRff(), wl.Identity()),
    )
}
_MOST_NUMERIC_CLASSES = 20


def model_settings(recipe: Recipe, placement: Placement) -> dict[str, Any]:
    """An automatic estimator's. Every flag is checked here, so that a typing mistake does not wait for the data."""
    if recipe.task is not None:
        one_of("--task", recipe.task, ("classify", "regress"))
    check_placement(placement)
    name = re.sub("[-_]", "", recipe.activation or "").lower()
    settings = {
        "net": _network(recipe),
        "activation": _ACTIVATIONS[one_of("--activation", name, _ACTIVATIONS)] if recipe.activation else None,
        "size": _size(recipe.size),
        "ridge": _ridge(recipe.ridge),
        "solver": _solver(recipe),
    }
    settings |= {
        key: getattr(recipe, key)
        for key in ("kind", "features", "width", "patches", "preprocess", "keep", "limit", "seed")
    }
    settings |= {"engine": placement.engine, **placement.settings}
    wl.AutoRegressor(**settings)._check_settings()
    return settings


def inferred_task(y: Array) -> tuple[str, str]:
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


def _solver(recipe: Recipe) -> Any:
    """--time and --block-size each imply their solver."""
    name = recipe.solver
    for flag, value, owner in (("--time", recipe.time, "flow"), ("--block-size", recipe.block_size, "boosting")):
        if value is not None:
            if name not in (None, owner):
                raise WidelimitError(f"{flag} is a setting of --solver {owner}, not of {name}. Leave one out.")
            name = owner
    if name is None:
        return None
    flow = wl.GradientFlow() if recipe.time is None else wl.GradientFlow(recipe.time)
    solvers = {
        "cholesky": wl.Cholesky(),
        "cg": wl.ConjugateGradient(),
        "boosting": wl.Boosting(recipe.block_size),
        "flow": flow,
    }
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


def _network(recipe: Recipe) -> str | Layer | None:
    if recipe.net is None or recipe.net.lower() in PRESETS:
        return recipe.net and recipe.net.lower()
    if not (path := Path(recipe.net)).is_file():
        raise WidelimitError(f"--net must be one of {', '.join(PRESETS)} or a JSON file, and '{path}' is neither.")
    return wl.from_json(path.read_bytes())
