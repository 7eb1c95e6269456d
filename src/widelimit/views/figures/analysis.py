"""What `spectrum`, `propagation` and `select` found."""

import textwrap
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.extmath import randomized_svd

from widelimit._util.checks import Array, of_one_shape, real_number, samples, whole_number
from widelimit._util.errors import AccuracyError, WidelimitError
from widelimit._util.rows import dense
from widelimit.analysis.depth import Propagation
from widelimit.analysis.selection import row_numbers
from widelimit.analysis.spectra import Spectrum
from widelimit.views import theme
from widelimit.views.figures.arguments import named
from widelimit.views.figures.convergence import logarithmic

Result = TypeVar("Result")

_PANEL_HEIGHT, _PANEL_GAP = 190, 0.06
_CURVE_POINTS, _MOST_NUMBERED, _NOTE_WIDTH = 30, 20, 90


class _Panel(NamedTuple):
    title: str
    lines: list[tuple[Array, Array]]  # one for each result
    logarithmic: bool = True  # if its values span a few decades


def spectrum(spectra: Spectrum | Mapping[str, Spectrum], *, ridge: float = 0.0) -> "theme.Figure":
    """The eigenvalues of a kernel matrix, from the largest down to those that rounding hides.

    With targets, also the share of ‖y‖² along the first n eigenvectors, and the learning curve.

    Args:
        spectra: What `wl.spectrum` returns, or a dictionary of such by name.
        ridge: That of the learning curve.

    Returns:
        A Plotly figure, with three panels if every spectrum has targets, and else with one.

    Examples:
        >>> import widelimit as wl
        >>> figure = wl.plot.spectrum(wl.spectrum([[2.0, 1.0], [1.0, 2.0]]))
        >>> figure.data[0].y.round(6).tolist()
        [3.0, 1.0]
    """
    given, ridge = _results("spectra", spectra, Spectrum, "spectrum"), real_number("ridge", ridge, minimum=0)
    found = given.values()
    ranks = [np.arange(1.0, 1 + np.count_nonzero(one.values > one._noise)) for one in found]
    panels = [_Panel("n-th eigenvalue", [(n, one.values[: len(n)]) for n, one in zip(ranks, found, strict=True)])]
    if all(one._has_targets for one in found):
        shares = [(n, one._explained[: len(n)]) for n, one in zip(ranks, found, strict=True)]
        panels.append(_Panel("share of y in first n", shares, logarithmic=False))
        panels.append(_Panel("MSE from n samples", [_learning_curve(one, ridge) for one in found]))
    x_axis = theme.axis("n", **logarithmic(np.array([1.0, max(one.size for one in found)])))
    return _stacked(list(given), panels, x_axis)


def _learning_curve(found: Spectrum, ridge: float) -> tuple[Array, Array]:
    """Up to half of the samples, beyond which the prediction is poor, or as far as Lanczos can tell."""
    sizes, errors = np.unique(np.geomspace(1, max(1, found.size // 2), _CURVE_POINTS).round()), list[float]()
    with suppress(AccuracyError):
        for size in sizes[sizes < found.size]:
            errors.append(float(found.learning_curve(size, ridge)))
    return sizes[: len(errors)], np.array(errors)


def propagation(results: Propagation | Mapping[str, Propagation]) -> "theme.Figure":
    """The variance, the correlation and the gradient's gain after each layer with weights.

    Args:
        results: What `wl.propagation` returns, or a dictionary of such by name.

    Returns:
        A Plotly figure of three panels. A single result has its advice on top.

    Examples:
        Each linear layer multiplies the variance by `w_std`².

        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(8, w_std=2.0, b_std=0.0), wl.Dense(1, w_std=2.0, b_std=0.0))
        >>> wl.plot.propagation(wl.propagation(net)).data[0].y.round(6).tolist()
        [1.0, 4.0, 16.0]
    """
    given = _results("results", results, Propagation, "propagation")
    found, panels = list(given.values()), []
    for name in ("variance", "correlation", "gradient_gain"):
        lines = [(one._landmarks, getattr(one, name)[one._landmarks]) for one in found]
        panels.append(_Panel(name.replace("_", " "), lines, logarithmic=name != "correlation"))
    note = "<br>".join(textwrap.wrap(found[0].advice, _NOTE_WIDTH)) if len(found) == 1 else None
    figure = _stacked([f"{name}: {one.verdict}" for name, one in given.items()], panels, theme.axis("layer"), note)
    for trace, one in zip(figure.data, found * len(panels), strict=True):
        trace.text = [theme.literal(one.layers[at]) for at in one._landmarks]
    return figure


def _results(name: str, given: Result | Mapping[str, Result], kind: type, maker: str) -> Mapping[str, Result]:
    results = named(name, given, maker)
    if wrong := [type(one).__name__ for one in results.values() if not isinstance(one, kind)]:
        raise WidelimitError(f"{name} must be what wl.{maker} returns, or a dictionary of such, not a {wrong[0]}.")
    return results


def _stacked(names: list[str], panels: list[_Panel], x_axis: theme.Settings, note: str | None = None) -> "theme.Figure":
    traces: list[theme.Trace] = []
    axes, height = [], (1 + _PANEL_GAP) / len(panels)
    for row, panel in enumerate(panels):
        for number, (name, (x, y)) in enumerate(zip(names, panel.lines, strict=True)):
            place = {"yaxis": f"y{row + 1}", "legendgroup": str(number), "showlegend": not row and len(names) > 1}
            traces.append(theme.line(theme.literal(name), x, y, theme.numbered_style(number), **place))
        values = np.concatenate([[0.0], *(y[np.isfinite(y)] for _, y in panel.lines)])
        decades = logarithmic(values)
        scale = decades if panel.logarithmic and decades["dtick"] else {"rangemode": "tozero"}
        top = 1 - row * height
        axes.append(theme.axis(panel.title, domain=[max(top - height + _PANEL_GAP, 0), top], **scale))
    others = {f"yaxis{number}": axis for number, axis in enumerate(axes[1:], 2)}
    x_axis = {**x_axis, "anchor": f"y{len(panels)}"}
    figure = theme.figure(traces, x_axis, axes[0], note, height=120 + _PANEL_HEIGHT * len(panels), **others)
    return figure.update_layout(margin_t=56) if note else figure


def selection(
    pool: ArrayLike, chosen: ArrayLike, *, known: ArrayLike | None = None, most: int = 2000
) -> "theme.Figure":
    """The samples that `wl.select` chose, among the others. The first 20 are numbered in their order.

    Samples of more than two values are drawn along the pool's first two principal components.

    Args:
        pool: Samples of one shape, as an array of shape (n, ...).
        chosen: Row numbers of `pool`, as `wl.select` returns them.
        known: The samples that had labels already, or their row numbers, as given to `wl.select`.
        most: How many of the pool are drawn, at random with a fixed seed.

    Returns:
        A Plotly figure.

    Examples:
        >>> import widelimit as wl
        >>> pool = [[0.0], [1.0], [2.0], [3.0], [4.0]]
        >>> figure = wl.plot.selection(pool, wl.select(wl.Rbf(2.0), pool, 2, known=[0]), known=[0])
        >>> {trace.name: trace.x.tolist() for trace in figure.data[1:]}
        {'known': [0.0], 'chosen': [4.0, 2.0]}
    """
    x, most = of_one_shape("pool", samples("pool", pool), "This figure"), whole_number("most", most)
    if (picks := row_numbers("chosen", chosen, len(x))) is None or not len(picks):
        raise WidelimitError("chosen must hold row numbers of the pool, as select returns them.")
    shown = np.sort(np.random.default_rng(0).choice(len(x), min(most, len(x)), replace=False))
    rows = {"pool": shown, "known": row_numbers("known", known, len(x)), "chosen": picks}
    groups = {name: samples(name, known) if at is None else x[at] for name, at in rows.items() if at is None or len(at)}
    if "known" in groups and groups["known"].shape[1:] != x.shape[1:]:
        raise WidelimitError(f"known must have samples of shape {x.shape[1:]}, not {groups['known'].shape[1:]}.")
    flat = {name: np.asarray(dense(one, "This figure"), float).reshape(len(one), -1) for name, one in groups.items()}
    width, mean = flat["pool"].shape[1], flat["pool"].mean(axis=0)
    if width > 2:
        axes = randomized_svd(flat["pool"] - mean, 2, random_state=0)[2]
        flat = {name: (values - mean) @ axes.T for name, values in flat.items()}
    styles = {
        "pool": {"color": theme.GREY, "size": 4, "opacity": 0.4},
        "known": {"color": theme.BLUE, "size": 8, "symbol": "square"},
        "chosen": {"color": theme.VERMILION, "size": 10, "symbol": "diamond", "line": {"color": "white", "width": 1}},
    }
    traces = []
    for level, (name, values) in enumerate(flat.items()):
        up = values[:, 1] if values.shape[1] > 1 else np.full(len(values), level)
        hover = {} if (at := rows[name]) is None else {"customdata": at, "hovertemplate": "row %{customdata}"}
        traces.append(theme.points(name, values[:, 0], up, styles[name], **hover))
    numbers = [str(number) if number <= _MOST_NUMBERED else "" for number in range(1, len(picks) + 1)]
    traces[-1] |= {"mode": "markers+text", "text": numbers, "textposition": "top center", "cliponaxis": False}
    title = "principal component" if width > 2 else "value"
    return theme.figure(traces, theme.axis(f"{title} 1"), theme.axis(f"{title} 2") if width > 1 else theme.HIDDEN)
