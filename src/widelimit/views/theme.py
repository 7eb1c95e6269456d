"""The look that all views share, and how they write numbers and users' text."""

import math
import re
from collections.abc import Iterable, Mapping
from importlib.resources import files
from typing import TYPE_CHECKING, TypeAlias

from numpy.typing import ArrayLike

from widelimit._util.extras import require_extra
from widelimit._util.names import shortened

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

Settings: TypeAlias = Mapping[str, object]  # of an axis, a line or a marker, in Plotly's words
Trace: TypeAlias = dict[str, object]

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
INK, GREY, BAND = "#1c2530", "#6b7683", "rgba(0, 114, 178, 0.18)"
FONT = "system-ui, -apple-system, 'Segoe UI', Roboto, 'Liberation Sans', sans-serif"
HIDDEN: dict[str, object] = {"visible": False}  # an axis
LIGHT_BLUES = [[0, "white"], [1, "#3d8fc4"]]  # a colour scale on which dark marks and text stay legible
CONFIG = {"showSendToCloud": False, "displaylogo": False, "responsive": True}

_COLOURS = (BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY)
_DASHES = ("solid", "dash", "dashdot", "dot", "longdash")
_AXIS = {
    "automargin": True,
    "gridcolor": "#e8ebef",
    "zeroline": False,
    "ticklabeloverflow": "allow",  # looking for labels to hide takes a tenth of a redraw
}
_LAYOUT = {
    "template": {},  # Plotly's own would be checked, sent and searched at every redraw
    "font": {"family": FONT, "size": 13, "color": INK},
    "margin": {"l": 56, "r": 16, "t": 28, "b": 48},
    "dragmode": False,  # or a finger on a plot could not scroll the page
    # A notebook shows a figure without our CONFIG, so the figure itself drops the button that uploads it.
    "modebar": {"remove": ["sendChartToCloud", "select2d", "lasso2d", "zoomIn2d", "zoomOut2d", "autoScale2d"]},
}
_LEGEND = {"orientation": "h", "x": 0, "xref": "container", "y": 0, "yref": "container", "yanchor": "bottom"}


def figure(
    traces: list[Trace], x_axis: Settings = HIDDEN, y_axis: Settings = HIDDEN, note: str | None = None, **layout: object
) -> "Figure":
    """`note` is a small title."""
    require_extra("plot", "plotly")
    from plotly.graph_objects import Figure

    if note:
        layout["title"] = {"text": note, "font": {"size": 12, "color": GREY}, "x": 0, "pad": {"l": 8}}
    return Figure(traces, _LAYOUT | {"xaxis": x_axis, "yaxis": y_axis, "legend": _LEGEND} | layout)


def axis(title: str, **settings: object) -> dict[str, object]:
    return {"title": {"text": title, "standoff": 6}, **_AXIS, **settings}


def colour_bar(title: str, **settings: object) -> dict[str, object]:
    return {"title": {"text": title, "side": "right"}, "thickness": 12, "outlinewidth": 0, "xpad": 4, **settings}


def line(name: str, x: ArrayLike, y: ArrayLike, style: Settings, **settings: object) -> Trace:
    return {"type": "scatter", "mode": "lines", "name": name, "x": x, "y": y, "line": style, **settings}


def points(name: str, x: ArrayLike, y: ArrayLike, style: Settings, **settings: object) -> Trace:
    return {"type": "scatter", "mode": "markers", "name": name, "x": x, "y": y, "marker": style, **settings}


def numbered_style(number: int) -> dict[str, object]:
    """Lines differ in their dashes too, so that colour is never the only clue."""
    return {"color": _COLOURS[number % len(_COLOURS)], "dash": _DASHES[number % len(_DASHES)], "width": 2.5}


def asset(name: str) -> str:
    return (files("widelimit.views") / "assets" / name).read_text("utf-8")


def literal(value: object) -> str:
    """Text in which Plotly finds no tag, entity, template or TeX."""
    return re.sub(r"[&<>%$]", lambda found: f"&#{ord(found[0])};", str(value))


def short_literals(names: Iterable[object], most: int) -> dict[str, str]:
    """By each name's text. Give all the names that a reader must tell apart."""
    return {name: literal(short) for name, short in shortened(names, most).items()}


def number_text(value: float, detail: float = 0) -> str:
    """Four digits, or as many more as it takes to show a difference of `detail` to two."""
    digits = math.ceil(math.log10(abs(value)) - math.log10(detail)) + 2 if value and detail else 0
    whole = len(f"{abs(value):.0f}")
    return f"{value:,.{min(max(4, digits, whole if whole < 13 else 0), 15)}g}".replace("-", "−")
