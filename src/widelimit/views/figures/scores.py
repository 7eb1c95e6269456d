"""Predictions beside the truth."""

import numpy as np
from numpy.typing import ArrayLike

from widelimit._util.checks import Array, whole_number
from widelimit._util.errors import WidelimitError
from widelimit.views import theme
from widelimit.views.classes import others_text
from widelimit.views.coverage import DEVIATIONS_IN_95_PERCENT
from widelimit.views.evaluation import Label, class_numbers, sorted_classes
from widelimit.views.figures.arguments import column

MOST_WITH_COUNTS = 40  # classes. The cells of more are too narrow for a number, and their columns for a name
_LONGEST_CLASS, LONGEST_TARGET = 24, 28


def confusion(truth: ArrayLike, predicted: ArrayLike, *, most: int = 20) -> "theme.Figure":
    """The number of samples of each true class (rows) that got each prediction. Colours are shares of the true class.

    Args:
        truth: Each sample's class, of shape (n,).
        predicted: Its predicted class, of shape (n,).
        most: Of more classes than this, those that are most often confused are shown. The rest share a last row and
            column, so that each row still adds up to its class's count.

    Returns:
        A Plotly figure. With more than 40 rows, the columns have the rows' numbers, and the counts show on hovering.

    Examples:
        >>> import widelimit as wl
        >>> wl.plot.confusion(["cat", "cat", "dog"], ["cat", "dog", "dog"]).data[0].z.tolist()
        [[0.5, 0.5], [0.0, 1.0]]
    """
    guesses, names = class_numbers("predicted", predicted, [])
    answers, names = class_numbers("truth", truth, names)
    if len(guesses) != len(answers):
        raise WidelimitError(f"truth has {len(answers):,} samples and predicted has {len(guesses):,}.")
    return numbered_confusion(answers, guesses, names, list(map(str, names)), whole_number("most", most, minimum=2))


def numbered_confusion(
    truth: Array, predicted: Array, classes: list[Label], texts: list[str], most: int
) -> "theme.Figure":
    """`truth` and `predicted` are positions in `classes`, which are written as `texts`."""
    present = np.union1d(truth, predicted)
    shown = sorted_classes(present if len(present) <= most else _most_confused(truth, predicted, most), classes)
    names, note = [texts[number] for number in shown], None
    if rest := len(present) - len(shown):
        which = f"{len(shown)} most confused" if np.any(truth != predicted) else f"first {len(shown)}"
        names, note = [*names, others_text(rest)], f"The {which} of {len(present):,} classes"
    cells, counts = np.full(len(classes), len(shown)), np.zeros((len(names), len(names)), int)
    cells[shown] = np.arange(len(shown))
    np.add.at(counts, (cells[truth], cells[predicted]), 1)
    short = theme.short_literals([*(texts[number] for number in present), *names], _LONGEST_CLASS)
    return theme.figure([_heatmap(counts, names)], *_class_axes([short[name] for name in names]), note)


def _heatmap(counts: Array, names: list[str]) -> theme.Trace:
    short, totals, roomy = theme.short_literals(names, 80), counts.sum(axis=1), len(names) <= MOST_WITH_COUNTS
    return {
        "type": "heatmap",
        "z": counts / np.maximum(totals, 1)[:, None],
        "zmin": 0,
        "zmax": 1,
        "text": [[str(count or "") for count in row] for row in counts],
        "texttemplate": "%{text}" if roomy else "",
        "hovertext": [
            [
                f"true: {short[true]}<br>predicted: {short[guess]}<br>{count:,} of {total:,}" if count or roomy else ""
                for guess, count in zip(names, row, strict=True)
            ]
            for true, row, total in zip(names, counts, totals, strict=True)
        ],
        "hoverinfo": "text",
        # With no count in it, a cell of one rare mistake must not look empty.
        "colorscale": theme.LIGHT_BLUES if roomy else [[0, "white"], [1e-6, "#c4def0"], [1, "#00436b"]],
        "textfont": {"color": "black"},
        "colorbar": theme.colour_bar("share of the true class", tickformat=".0%"),
    }


def _class_axes(labels: list[str]) -> tuple[theme.Settings, theme.Settings]:
    """The cells stand at numbers, or Plotly would take some names for dates."""
    rows = columns = {"tickvals": np.arange(len(labels)), "ticktext": labels}
    if len(labels) > MOST_WITH_COUNTS:
        numbers = np.arange(5, len(labels) + 1, 5)
        columns = {"tickvals": numbers - 1, "ticktext": [f"#{number}" for number in numbers], "ticks": "outside"}
        rows = rows | {"ticktext": [f"{label} #{number}" for number, label in enumerate(labels, 1)]}
    style = {"showgrid": False, "constrain": "domain", "tickfont": {"size": 13 if len(labels) <= 12 else 12}}
    x_axis = theme.axis("predicted class", autotickangles=[0, 90], **columns, **style)
    return x_axis, theme.axis("true class", autorange="reversed", **rows, **style)


def _most_confused(truth: Array, predicted: Array, most: int) -> Array:
    """The classes of the commonest mistakes, and then any others."""
    pairs, counts = np.unique(np.column_stack([truth, predicted]), axis=0, return_counts=True)
    order = np.argsort(-counts * (pairs[:, 0] != pairs[:, 1]), kind="stable")
    return np.array(list(dict.fromkeys(pairs[order].ravel().tolist()))[:most])


def predicted_against_true(
    truth: ArrayLike, predicted: ArrayLike, std: ArrayLike | None = None, *, name: str = "value", most: int = 1000
) -> "theme.Figure":
    """One target's predictions against its true values. With `std`, each has its 95% interval, ± 1.96 std.

    Args:
        truth: The true values, of shape (n,) or (n, 1).
        predicted: The predictions, of that shape.
        std: Their standard deviations, of that shape.
        name: The target's, for the axes.
        most: Of more samples than this, a seeded sample is shown.

    Returns:
        A Plotly figure, with a dashed line where predictions would be exact.

    Examples:
        >>> import widelimit as wl
        >>> figure = wl.plot.predicted_against_true([1, 2], [1.1, 1.8], std=[0.1, 1], name="price")
        >>> figure.data[0].error_y.array.round(3).tolist(), figure.layout.xaxis.title.text
        ([0.196, 1.96], 'true price')
    """
    true = column("truth", truth)
    mean = column("predicted", predicted, len(true))
    rows = np.sort(np.random.default_rng(0).permutation(len(true))[: whole_number("most", most)])
    size, opacity = (5, 0.55) if len(rows) <= 300 else (4, 0.3)
    style = {"color": theme.BLUE, "size": size}
    hover = "sample %{customdata}<br>true: %{x:.5g}<br>predicted: %{y:.5g}<extra></extra>"
    samples = theme.points("prediction", true[rows], mean[rows], style, customdata=rows, hovertemplate=hover)
    if std is not None:
        deviations = column("std", std, len(true))
        if deviations.min() < 0:
            raise WidelimitError(f"std must be at least 0, but it holds {deviations.min():.3g}.")
        bars = {"array": DEVIATIONS_IN_95_PERCENT * deviations[rows], "width": 0, "thickness": 1}
        samples |= {"name": "prediction, 95% interval", "error_y": bars | {"color": f"rgba(0, 114, 178, {opacity})"}}
    spanned = true if np.ptp(true) else np.append(true, mean)
    ends = [spanned.min(), spanned.max()]
    exact = theme.line("exact", ends, ends, {"color": theme.VERMILION, "dash": "dash", "width": 1.5}, hoverinfo="skip")
    note = f"A random {len(rows):,} of {len(true):,} samples" if len(rows) < len(true) else None
    x_axis, y_axis = (
        theme.axis(f"{word} {theme.short_literals([name], LONGEST_TARGET)[str(name)]}")
        for word in ("true", "predicted")
    )
    return theme.figure([samples, exact], x_axis, y_axis, note)
