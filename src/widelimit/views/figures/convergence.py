"""How a fit found its ridge and its coefficients."""

import math
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from sklearn.pipeline import Pipeline

from widelimit._util.arguments import argument
from widelimit._util.checks import Array, real_array, real_number
from widelimit._util.errors import WidelimitError
from widelimit.solvers.interface import Solution
from widelimit.views import theme
from widelimit.views.evaluation import Fitted, Model
from widelimit.views.figures.arguments import named, table

History: TypeAlias = Solution | ArrayLike

_MOST_MARKED_STEPS = 20
_MOST_STEPS_ON_A_PLAIN_AXIS = 200


def convergence(histories: History | Mapping[str, History], *, floor: float | None = None) -> "theme.Figure":
    """The relative residual after each step of a solver, on a logarithmic axis.

    Args:
        histories: A `Solution`, its `history` or a model's `history_` of shape (steps,), or rows of (step, residual)
            of shape (n, 2). Or a dictionary of such by name.
        floor: The least residual that any coefficients can reach, drawn as a dotted line.

    Returns:
        A Plotly figure.

    Examples:
        >>> import widelimit as wl
        >>> line = wl.plot.convergence({"halving": [0.5, 0.25, 0.125]}).data[0]
        >>> line.name, line.x.tolist(), line.y.tolist()
        ('halving', [1.0, 2.0, 3.0], [0.5, 0.25, 0.125])
    """
    given: Mapping[str, History] = named("histories", histories, "solver")
    runs = {name: _steps_and_residuals(str(name), run) for name, run in given.items()}
    steps, residuals = np.hstack(list(runs.values()))
    first, last = steps.min(), steps.max()
    mode = "lines+markers" if last < _MOST_MARKED_STEPS else "lines"
    traces = [
        theme.line(theme.literal(name), run[0], run[1], theme.numbered_style(number), mode=mode)
        for number, (name, run) in enumerate(runs.items())
    ]
    if floor is not None:
        level, style = real_number("floor", floor, positive=True), {"color": theme.INK, "dash": "dot", "width": 1.5}
        traces.append(theme.line("least possible", [first, last], [level, level], style))
    scale = logarithmic(steps) if last > _MOST_STEPS_ON_A_PLAIN_AXIS and first > 0 else {}
    y_axis = theme.axis("relative residual", **logarithmic(residuals))
    return theme.figure(traces, theme.axis("step", **scale), y_axis, showlegend=True)


def logarithmic(values: Array) -> dict[str, object]:
    """An axis with a few whole decades for ticks, where the values span some."""
    decades = np.ptp(np.log10(values[values > 0])) if values.max() > 0 else 0
    return {"type": "log", "exponentformat": "power", "dtick": math.ceil(decades / 6) if decades >= 2 else None}


def _steps_and_residuals(name: str, history: History) -> Array:
    values = real_array(f"The history of {name}", history.history if isinstance(history, Solution) else history)
    if values.ndim == 1:
        return np.stack([np.arange(1.0, len(values) + 1), values])
    return table(f"The history of {name}", values, (None, 2)).T


def ridge_search(model: Model | Pipeline) -> "theme.Figure":
    """The held-out error at each ridge that a model tried, and the ridge that it chose.

    Args:
        model: An estimator that was fitted with `ridge="auto"`, or a pipeline that ends in one.

    Returns:
        A Plotly figure.

    Examples:
        >>> import widelimit as wl
        >>> model = wl.KernelRegressor(wl.Rbf(0.5), ridge="auto").fit(*wl.datasets.noisy_sine())
        >>> errors, chosen = wl.plot.ridge_search(model).data
        >>> bool(chosen.y[0] == errors.y.min())
        True
    """
    fitted = Fitted.of(model)
    estimator = fitted.estimator
    if estimator.ridge_search_ is None:
        raise WidelimitError(
            f"This model has no record of a search for its ridge. Fit it with {argument('ridge', 'auto')}."
        )
    ridges, errors = estimator.ridge_search_.T
    chosen = np.argmin(np.abs(ridges - estimator.ridge_))
    traces = [
        theme.line(fitted.search_method, ridges, errors, theme.numbered_style(0)),
        theme.points(
            f"chosen: {ridges[chosen]:.3g}",
            ridges[[chosen]],
            errors[[chosen]],
            {"color": theme.VERMILION, "size": 12, "symbol": "diamond"},
        ),
    ]
    return theme.figure(traces, theme.axis("ridge λ", **logarithmic(ridges)), theme.axis("RMSE of the outputs"))
