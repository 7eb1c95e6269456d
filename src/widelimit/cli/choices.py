"""From the flags and the data to an unfitted model."""

from pathlib import Path
from typing import Any

import numpy as np

import widelimit as wl
from widelimit.cli.output import say
from widelimit.cli.settings import Placement, Recipe
from widelimit.core.checks import Array, one_of, real_number
from widelimit.core.errors import WidelimitError
from widelimit.core.memory import budget
from widelimit.matrices.store import store_root
from widelimit.models.recipes import PRESETS, SMALLEST_IMAGE, KernelRecipe
from widelimit.networks.layers import Layer

_ACTIVATIONS = {
    type(activation).__name__.lower(): activation
    for activation in (
        *(wl.Relu(), wl.LeakyRelu(0.01), wl.Abs(), wl.Erf(), wl.Gelu(), wl.Tanh()),
        *(wl.Sin(), wl.Cos(), wl.Rff(), wl.NormalizedRff(), wl.Identity()),
    )
}
_STEPS: dict[str, Any] = {"zca": wl.ZCA, "standard": wl.Standardize, "none": lambda: None}
_MOST_NUMERIC_CLASSES = 20


class Choices:
    """Checks every flag when it is made, so that a typing mistake does not wait for the data."""

    def __init__(self, recipe: Recipe, placement: Placement) -> None:
        self._recipe, self._placement = recipe, placement
        for flag, value, allowed in (
            ("--task", recipe.task, ("classify", "regress")),
            ("--kind", recipe.kind, ("ntk", "nngp")),
            ("--preprocess", recipe.preprocess, ("auto", *_STEPS)),
        ):
            if value is not None:
                one_of(flag, value, allowed)
        name = (recipe.activation or "relu").lower().replace("-", "").replace("_", "")
        activation = _ACTIVATIONS[one_of("--activation", name, _ACTIVATIONS)] if recipe.activation else None
        self._ridge, self._solver = _ridge(recipe.ridge), _solver(recipe)
        self._preset = recipe.net.lower() if recipe.net and recipe.net.lower() in PRESETS else None
        self._own_net = _read_network(recipe) if recipe.net is not None and not self._preset else None
        net = self._own_net or self._preset
        self._kernels = KernelRecipe(
            net, activation, recipe.kind, recipe.features, recipe.width, recipe.patches, placement.engine
        )
        check_placement(placement)

    def shaped(self, x: Array) -> Array:
        """Presets take (n, height, width) as grey images, and any data takes (n,) as one column."""
        if x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] > 4:
            say(f"Warning: channels come last, so these images have {x.shape[3]}. If not, use x.transpose(0, 2, 3, 1).")
        grey = x.ndim == 3 and not self._own_net and self._preset != "mlp" and min(x.shape[1:]) >= SMALLEST_IMAGE
        return x[..., None] if grey or x.ndim == 1 else x

    def classifies(self, y: Array) -> bool:
        if self._recipe.task:
            return self._recipe.task == "classify"
        if y.dtype.kind not in "iuf":
            return True
        if y[0].size > 1 or np.any(y != np.round(y)):
            return False
        # Whole numbers are classes if they are few, or number the classes without a gap and repeat.
        values = np.unique(y)
        numbered = values[0] in (0, 1) and values[-1] - values[0] + 1 == len(values) and len(y) >= 5 * len(values)
        return len(values) <= min(_MOST_NUMERIC_CLASSES, max(2, len(y) // 2)) or bool(numbered and y.dtype.kind != "f")

    def model(self, x: Array, count: int, classify: bool) -> Any:
        recipe = self._recipe
        kernel, name, step, reason = self._kernels.choose(x.shape[1:], count, recipe.flips)
        step = step if recipe.preprocess == "auto" else recipe.preprocess
        if reason:
            say(f"{reason} --net asks for an exact kernel, and --limit for fewer samples.")
        say(f"Task: {'classify' if classify else 'regress'}. Kernel: {name}. Preprocessing: {step}.")
        settings = {"ridge": self._ridge, "solver": self._solver, "preprocess": _STEPS[step]()}
        settings |= {"store": self._placement.store, "memory": self._placement.memory}
        if recipe.flips and not (classify and x.ndim == 4):
            raise WidelimitError("--flips is for classifying images. Leave it out.")
        return (
            wl.KernelClassifier(kernel, flips=recipe.flips, **settings)
            if classify
            else wl.KernelRegressor(kernel, **settings)
        )


def check_placement(placement: Placement) -> None:
    wl.Kernel(wl.Serial(), engine=placement.engine)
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


def _read_network(recipe: Recipe) -> Layer:
    path = Path(recipe.net or "")
    if not path.is_file():
        raise WidelimitError(
            f"--net must be one of {', '.join(PRESETS)} or a JSON file, and '{recipe.net}' is neither."
        )
    if recipe.activation:
        raise WidelimitError(f"--activation applies to the presets only. Set the activations in {path}.")
    return wl.from_json(path.read_bytes())
