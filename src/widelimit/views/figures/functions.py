"""Functions of one variable, over their training data."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from widelimit._util.checks import Array
from widelimit._util.errors import WidelimitError
from widelimit.analysis.dynamics import Dynamics
from widelimit.function_space import realization
from widelimit.views import theme
from widelimit.views.figures.arguments import column, named

Curve: TypeAlias = BaseEstimator | Callable[..., Any]

_GRID_POINTS = 201


def curves(models: Curve | Mapping[str, Curve], x: ArrayLike, y: ArrayLike) -> "theme.Figure":
    """Functions of one variable, over their data and a little beyond.

    Args:
        models: A fitted regressor, a PyTorch module or a function of an (m, 1) array, or a dictionary of such by name.
        x: The data's inputs, of shape (n,) or (n, 1).
        y: Their targets, of shape (n,) or (n, 1).

    Returns:
        A Plotly figure.

    Examples:
        >>> import numpy as np
        >>> import widelimit as wl
        >>> x, y = wl.datasets.noisy_sine()
        >>> models = {"fit": wl.KernelRegressor(wl.Rbf(0.5)).fit(x, y), "truth": lambda x: np.sin(2 * x)}
        >>> [trace.name for trace in wl.plot.curves(models, x, y).data]
        ['fit', 'truth', 'data']
    """
    grid, data = _grid_and_data(x, y)
    lines = [
        theme.line(theme.literal(name), grid, _values(str(name), model, grid), theme.numbered_style(number))
        for number, (name, model) in enumerate(named("models", models, "model").items())
    ]
    return _over(grid, [*lines, data])


def training(
    dynamics: Dynamics, x: ArrayLike, y: ArrayLike, time: float = math.inf, *, networks: Sequence[Curve] = ()
) -> "theme.Figure":
    """The mean of infinitely wide networks after training, in a band of two standard deviations, over their data.

    Args:
        dynamics: A `Dynamics` with one input and one output.
        x: Its training inputs, of shape (n,) or (n, 1).
        y: Their targets, of shape (n,) or (n, 1).
        time: One time of training, as `Dynamics.predict` takes it. The default is the end.
        networks: Drawn on top. Each is a model that `curves` takes, such as a module that was really trained.

    Returns:
        A Plotly figure.

    Examples:
        At the end of training, the mean passes through the data.

        >>> import numpy as np
        >>> import widelimit as wl
        >>> x, y = [[-1.0], [0.0], [1.0]], [1.0, 3.0, 2.0]
        >>> band, mean, data = wl.plot.training(wl.Dynamics(wl.mlp(1, b_std=1.0), x, y), x, y).data
        >>> float(np.interp(0.0, mean.x, mean.y).round(2))
        3.0
    """
    if not isinstance(dynamics, Dynamics):
        raise WidelimitError(f"dynamics must be a Dynamics, not {dynamics!r:.80}.")
    if np.ndim(time):
        raise WidelimitError("time must be one number. Make a figure for each time.")
    if callable(networks) or not isinstance(networks, Sequence):
        raise WidelimitError(f"networks must be a list, not a {type(networks).__name__}.")
    grid, data = _grid_and_data(x, y)
    prediction = dynamics.predict(grid[:, None], time)
    mean, std = column("The prediction", prediction.mean), prediction.std.ravel()
    outline = np.concatenate([grid, grid[::-1]]), np.concatenate([mean + 2 * std, (mean - 2 * std)[::-1]])
    band = theme.line("± 2 std", *outline, {"width": 0}, fill="toself", fillcolor=theme.BAND, hoverinfo="skip")
    finite = [
        theme.line(
            "trained networks",
            grid,
            _values(f"networks[{number}]", network, grid),
            {"color": theme.VERMILION, "width": 1.2},
            legendgroup="networks",
            showlegend=number == 0,
        )
        for number, network in enumerate(networks)
    ]
    return _over(grid, [band, *finite, theme.line("predicted mean", grid, mean, theme.numbered_style(0)), data])


def plotted_grid(x: Array) -> Array:
    """Where functions are drawn: over the data, and a little beyond."""
    margin = np.ptp(x) / 10 or 1
    return np.linspace(x.min() - margin, x.max() + margin, _GRID_POINTS)


def _grid_and_data(x: ArrayLike, y: ArrayLike) -> tuple[Array, theme.Trace]:
    inputs = column("x", x)
    data = theme.points("data", inputs, column("y", y, len(inputs)), {"color": theme.INK, "size": 7})
    return plotted_grid(inputs), data


def _values(name: str, model: Curve, grid: Array) -> Array:
    function = realization(model) if hasattr(model, "named_parameters") else getattr(model, "predict", model)
    if not callable(function):
        raise WidelimitError(f"{name} must be a fitted regressor, a module or a function, not {model!r:.80}.")
    return column(f"The output of {name}", function(grid[:, None]), len(grid))


def _over(grid: Array, traces: list[theme.Trace]) -> "theme.Figure":
    return theme.figure(traces, theme.axis("x", range=[grid[0], grid[-1]]), theme.axis("y"))
