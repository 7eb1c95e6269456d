"""Predictions beside the truth."""

import numpy as np
from numpy.typing import ArrayLike

from widelimit._util.checks import Array, whole_number
from widelimit._util.errors import WidelimitError
from widelimit.views import theme
from widelimit.views.evaluation import Label, class_numbers
from widelimit.views.figures.arguments import column

DEVIATIONS_IN_95_PERCENT = 1.959964


def confusion(truth: ArrayLike, predicted: ArrayLike, *, most: int = 20) -> "theme.Figure":
    """The number of samples of each true class (rows) that got each prediction. Colours are shares of the true class.

    Of more than `most` classes, it shows those that are most often confused.

    >>> confusion(["cat", "cat", "dog"], ["cat", "dog", "dog"]).data[0].z.tolist()
    [[0.5, 0.5], [0.0, 1.0]]
    """
    guesses, names = class_numbers("predicted", predicted, [])
    answers, names = class_numbers("truth", truth, names)
    if len(guesses) != len(answers):
        raise WidelimitError(f"truth has {len(answers):,} samples and predicted has {len(guesses):,}.")
    return numbered_confusion(answers, guesses, names, whole_number("most", most, minimum=2))


def numbered_confusion(truth: Array, predicted: Array, names: list[Label], most: int) -> "theme.Figure":
    """`truth` and `predicted` are positions in `names`."""
    present = np.union1d(truth, predicted)
    shown = present if len(present) <= most else _most_confused(truth, predicted, most)
    shown = np.array(sorted(shown, key=lambda number: (isinstance(names[number], str), names[number])))
    counts = np.array([np.bincount(predicted[truth == number], minlength=len(names))[shown] for number in shown])
    totals = np.bincount(truth, minlength=len(names))[shown]
    labels = [theme.literal(names[number]) for number in shown]
    trace = {
        "type": "heatmap",
        "z": counts / np.maximum(totals, 1)[:, None],
        "zmin": 0,
        "zmax": 1,
        "text": [[str(count or "") for count in row] for row in counts],
        "texttemplate": "%{text}",
        "hovertext": [
            [
                f"true: {true}<br>predicted: {guess}<br>{count:,} of {total:,}"
                for guess, count in zip(labels, row, strict=True)
            ]
            for true, row, total in zip(labels, counts, totals, strict=True)
        ],
        "hoverinfo": "text",
        "colorscale": theme.LIGHT_BLUES,
        "textfont": {"color": "black"},
        "colorbar": theme.colour_bar("share of the true class", tickformat=".0%"),
    }
    # The cells stand at numbers, or Plotly would take some names for dates and merge names that are shortened alike.
    ticks = {"tickvals": np.arange(len(shown)), "ticktext": [theme.literal(names[number], 14) for number in shown]}
    ticks |= {"showgrid": False, "constrain": "domain", "tickfont": {"size": 13 if len(shown) <= 12 else 10}}
    which = f"{len(shown)} most confused" if np.any(truth != predicted) else f"first {len(shown)}"
    note = f"The {which} of {len(present):,} classes" if len(shown) < len(present) else None
    x_axis = theme.axis("predicted class", autotickangles=[0, 90], **ticks)
    return theme.figure([trace], x_axis, theme.axis("true class", autorange="reversed", **ticks), note)


def _most_confused(truth: Array, predicted: Array, most: int) -> Array:
    """The classes of the commonest mistakes, and then any others."""
    pairs, counts = np.unique(np.column_stack([truth, predicted]), axis=0, return_counts=True)
    order = np.argsort(-counts * (pairs[:, 0] != pairs[:, 1]), kind="stable")
    return np.array(list(dict.fromkeys(pairs[order].ravel().tolist()))[:most])


def predicted_against_true(
    truth: ArrayLike, predicted: ArrayLike, std: ArrayLike | None = None, *, name: str = "value", most: int = 1000
) -> "theme.Figure":
    """One target's predictions against its true values. With `std`, each has its 95% interval, ± 1.96 std.

    `name` is the target's. Of more than `most` samples, it shows a seeded sample.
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
    x_axis, y_axis = (theme.axis(f"{word} {theme.literal(name, 30)}") for word in ("true", "predicted"))
    return theme.figure([samples, exact], x_axis, y_axis, note)
