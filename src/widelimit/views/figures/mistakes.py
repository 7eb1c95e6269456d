"""The worst mistakes as one figure. The report lays the same ones out in HTML, which can wrap on a phone."""

from numpy.typing import ArrayLike
from sklearn.pipeline import Pipeline

from widelimit._util.checks import whole_number
from widelimit._util.extras import require_extra
from widelimit._util.progress import Progress
from widelimit.data.request import Inputs
from widelimit.views import theme
from widelimit.views.evaluation import Model, evaluate
from widelimit.views.worst import Mistake, Neighbour, worst_mistakes

_MARGIN = {"l": 4, "r": 4, "t": 28, "b": 4}
_CAUSES, _SIMILAR = ("training samples that caused it", "share"), ("most similar training samples", "similarity")


def mistakes(
    model: Model | Pipeline, x: Inputs, y: ArrayLike, *, count: int = 8, progress: Progress = None
) -> "theme.Figure":
    """A fitted model's `count` worst mistakes on (x, y), each with the training samples that caused it.

    Those have the largest shares of the `influence` towards the wrong answer. Where that is not to be had, they are
    the most similar ones, and the figure says so. For classes, the worst are the most confident.

    Args:
        model: A fitted regressor or classifier, or a pipeline that ends in one.
        x: n samples, as the model's `predict` takes them.
        y: Their classes or numbers, of shape (n,), or (n, targets).
        count: The most mistakes to show.
        progress: True for a progress bar, or a function of (done, total).

    Returns:
        A Plotly figure: pictures for images, and otherwise a table. Its samples and training rows count from 0.

    Examples:
        >>> import widelimit as wl
        >>> model = wl.KernelClassifier(wl.Rbf(1.0), ridge=0.1).fit([[0], [1], [4], [5]], ["a", "a", "b", "b"])
        >>> table = wl.plot.mistakes(model, [[0.5], [4.5]], ["a", "a"]).data[0]
        >>> table.cells.values[0], table.cells.values[1]
        (['sample 1'], ['a'])
    """
    require_extra("plot", "plotly")
    count = whole_number("count", count)
    worst, why_no_influence = worst_mistakes(evaluate(model, x, y, progress), count, progress)
    if not worst:
        return theme.figure([], note="No mistakes", height=80)
    return (_gallery if worst[0].picture else _table)(worst, *(_SIMILAR if why_no_influence else _CAUSES))


def _gallery(worst: list[Mistake], heading: str, measure: str) -> "theme.Figure":
    images, captions, short = [], [], _short_targets(worst, 16)
    for row, mistake in enumerate(worst):
        verdict = f"<b>true {short[mistake.truth]}<br>predicted {short[mistake.predicted]}</b>"
        others = [(other.picture, "<br>".join(_about(other, measure, short))) for other in mistake.neighbours]
        for column, (picture, caption) in enumerate([(mistake.picture, verdict), *others]):
            place = {"x": column, "xref": "x", "yref": "y", "xanchor": "center", "yanchor": "top"}
            images.append({"source": picture, "y": row, "sizex": 0.9, "sizey": 0.65, **place})
            captions.append({"text": caption, "y": row + 0.66, "showarrow": False, "font": {"size": 11}, **place})
    columns = 1 + max(len(mistake.neighbours) for mistake in worst)
    return theme.figure(
        [],
        theme.HIDDEN | {"range": [-0.6, columns - 0.5]},
        theme.HIDDEN | {"range": [len(worst), 0]},
        f"Each mistake, and the {heading}",
        images=images,
        annotations=captions,
        height=40 + 140 * len(worst),
        margin=_MARGIN,
    )


def _table(worst: list[Mistake], heading: str, measure: str) -> "theme.Figure":
    header = ["sample", "true", "predicted", heading]
    short = _short_targets(worst, 30)
    rows = [
        [
            theme.literal(mistake.sample if mistake.target is None else f"{mistake.sample}, {mistake.target}"),
            short[mistake.truth],
            short[mistake.predicted] + (f" ({mistake.confidence})" if mistake.confidence else ""),
            "<br>".join(
                f"{theme.literal(other.place)}: {', '.join(_about(other, measure, short))}"
                for other in mistake.neighbours
            ),
        ]
        for mistake in worst
    ]
    style = {"align": "left", "fill": {"color": "white"}, "line": {"color": "#dde2e8"}}
    trace: theme.Trace = {
        "type": "table",
        "columnwidth": [1, 1, 1.5, 2.5],
        "header": {"values": [f"<b>{name}</b>" for name in header], **style},
        "cells": {"values": [list(cells) for cells in zip(*rows, strict=True)], **style},
    }
    return theme.figure([trace], height=80 + 68 * len(worst), margin=_MARGIN)


def _short_targets(worst: list[Mistake], most: int) -> dict[str, str]:
    own = [text for mistake in worst for text in (mistake.truth, mistake.predicted)]
    return theme.short_literals(own + [other.target for mistake in worst for other in mistake.neighbours], most)


def _about(neighbour: Neighbour, measure: str, short: dict[str, str]) -> list[str]:
    return [*([] if neighbour.target is None else [short[neighbour.target]]), f"{measure} {neighbour.score}"]
