"""Values on a grid: a matrix, or a loss over two parameters."""

import numpy as np
from numpy.typing import ArrayLike

from widelimit._util.checks import Array
from widelimit._util.errors import WidelimitError
from widelimit.views import theme
from widelimit.views.figures.arguments import column, table

_MOST_TICKS = 11
_LEVELS = 12


def matrix(
    values: ArrayLike,
    *,
    rows: str = "sample i",
    columns: str = "sample j",
    entries: str = "k(xᵢ, xⱼ)",
    text: ArrayLike | None = None,
    limits: tuple[float, float] | None = None,
) -> "theme.Figure":
    """A matrix as colours, with row 0 on top.

    Args:
        values: An array or a Gram of shape (n, m).
        rows: The title of the vertical axis.
        columns: The title of the horizontal axis.
        entries: The title of the colour scale.
        text: What is written in the cells, of shape (n, m).
        limits: The ends of the colour scale, by which two figures can share one.

    Returns:
        A Plotly figure.

    Examples:
        >>> import widelimit as wl
        >>> wl.plot.matrix(wl.Rbf(1.0)([[0.0], [1.0]]), limits=(0, 1)).data[0].z.round(3).tolist()
        [[1.0, 0.607], [0.607, 1.0]]
    """
    cells, (rows, columns, entries) = table("values", values), map(theme.literal, (rows, columns, entries))
    trace: theme.Trace = {
        "type": "heatmap",
        "z": cells,
        "colorscale": "Blues",
        "colorbar": theme.colour_bar(entries, nticks=4),
        "hovertemplate": f"{rows} = %{{y}}<br>{columns} = %{{x}}<br>{entries} = %{{z:.4g}}<extra></extra>",
    }
    if limits is not None:
        trace["zmin"], trace["zmax"] = column("limits", limits, 2)
    if text is not None:
        if np.shape(text) != cells.shape:
            raise WidelimitError(f"text must have the shape of values, {cells.shape}, not {np.shape(text)}.")
        written = [list(map(theme.literal, row)) for row in np.asarray(text, object)]
        trace |= {"text": written, "texttemplate": "%{text}"}
    y_axis = _index_axis(rows, len(cells)) | {"autorange": "reversed"}
    square = {"scaleanchor": "x"} if len(cells) == cells.shape[1] else {}
    return theme.figure([trace], _index_axis(columns, cells.shape[1]), y_axis | square)


def _index_axis(title: str, count: int) -> dict[str, object]:
    # Each label costs time in every redraw, and so does fitting the margins, which whole numbers do not need.
    ticks = {"dtick": 1} if count <= _MOST_TICKS else {"nticks": 5}
    return theme.axis(title, showgrid=False, constrain="domain", tickangle=0, automargin=False, **ticks)


def loss_surface(
    losses: ArrayLike,
    first: ArrayLike,
    second: ArrayLike,
    *,
    path: ArrayLike | None = None,
    saddle: ArrayLike | None = None,
    hessian: ArrayLike | None = None,
) -> "theme.Figure":
    """The contours of a loss over two parameters. They cover the lowest 60% or so of the grid.

    Args:
        losses: Of shape (len(second), len(first)), as `wl.function_space.loss_surface` returns them.
        first: The grid's values of θ₁, which runs across.
        second: The grid's values of θ₂, which runs up.
        path: A row (θ₁, θ₂) for each step of training. Its start is marked.
        saddle: A point (θ₁, θ₂) to mark.
        hessian: The (2, 2) matrix at `saddle`, whose eigenvectors are drawn through it.

    Returns:
        A Plotly figure.

    Examples:
        The loss (θ₁θ₂ − 1)² has a saddle at 0.

        >>> import numpy as np
        >>> import widelimit as wl
        >>> grid = np.linspace(-2, 2, 21)
        >>> losses = (np.outer(grid, grid) - 1) ** 2
        >>> figure = wl.plot.loss_surface(losses, grid, grid, saddle=(0, 0), hessian=[[0, -2], [-2, 0]])
        >>> [trace.name for trace in figure.data[1:]]
        ['curvature −2', 'curvature +2', 'saddle']
    """
    across, up = column("first", first), column("second", second)
    heights = table("losses", losses, (len(up), len(across)))
    traces: list[theme.Trace] = [
        {
            "type": "contour",
            "x": across,
            "y": up,
            "z": heights,
            "colorscale": theme.LIGHT_BLUES,
            "contours": _levels(heights),
            "line": {"width": 0.5, "color": "rgba(28, 37, 48, 0.3)"},
            "colorbar": theme.colour_bar("loss, cut off at the top"),
            "hovertemplate": "θ = (%{x:.3g}, %{y:.3g})<br>loss = %{z:.4g}<extra></extra>",
        }
    ]
    if saddle is not None:
        centre = column("saddle", saddle, 2)
        if hessian is not None:
            traces += _principal_directions(centre, table("hessian", hessian, (2, 2)), np.ptp(across) / 7)
        traces.append(theme.points("saddle", centre[:1], centre[1:], _marker(theme.INK, "x")))
    elif hessian is not None:
        raise WidelimitError("hessian needs the point at which it was taken. Give that as saddle=.")
    if path is not None:
        x, y = table("path", path, (None, 2)).T
        traces.append(theme.line("gradient descent", x, y, {"color": theme.VERMILION, "width": 3}))
        traces.append(theme.points("θ", x[:1], y[:1], _marker(theme.ORANGE, "circle") | {"size": 10}))
    x_axis, y_axis = (theme.axis(title, range=[grid.min(), grid.max()]) for title, grid in (("θ₁", across), ("θ₂", up)))
    if hessian is not None:  # its eigenvectors look perpendicular only at equal scales
        x_axis, y_axis = x_axis | {"constrain": "domain"}, y_axis | {"constrain": "domain", "scaleanchor": "x"}
    return theme.figure(traces, x_axis, y_axis)


def _levels(heights: Array) -> dict[str, float]:
    """Round levels up to about the median. Levels that reached the highest loss would step over the minima."""
    low, high = np.quantile(heights, [0, 0.6])
    if high == low:
        return {}
    size = float(f"{(high - low) / _LEVELS:.0e}")
    start = size * (np.floor(low / size) + 0.5)
    return {"start": start, "end": start + _LEVELS * size, "size": size}


def _marker(colour: str, symbol: str) -> dict[str, object]:
    return {"color": colour, "symbol": symbol, "size": 13, "line": {"color": "white", "width": 1.5}}


def _principal_directions(centre: Array, hessian: Array, reach: float) -> list[theme.Trace]:
    (values, vectors), ends = np.linalg.eigh(hessian), np.array([-reach, reach])
    return [
        theme.line(
            f"curvature {value:+.3g}".replace("-", "−"),
            centre[0] + vector[0] * ends,
            centre[1] + vector[1] * ends,
            {"color": theme.INK, "width": 1.5, "dash": dash},
        )
        for value, vector, dash in zip(values, vectors.T, ("dot", "solid"), strict=True)
    ]
