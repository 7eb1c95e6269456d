"""What a page of the explorer consists of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from widelimit.views import theme


@dataclass(frozen=True)
class Slider:
    name: str  # of the argument of `draw`
    label: str
    values: Sequence[float]
    start: float


@dataclass(frozen=True)
class Choice:
    name: str
    label: str
    values: Mapping[str, object]  # what `draw` gets, by what the reader sees. The first is the start.


class Drawing(NamedTuple):
    figures: list["theme.Figure"]
    finding: str  # a few sentences with the numbers that the figures show


class Unfinished(NamedTuple):
    """Slow work is done a little in each call of `draw`, so that it shows progress and stops when the reader leaves."""

    work: str
    done: int
    total: int


@dataclass(frozen=True)
class Page:
    path: str
    tab: str
    title: str
    text: str
    formulas: list[str]  # in TeX, each short enough for a phone
    controls: list[Slider | Choice]
    headings: list[str]  # one for each figure
    draw: Callable[..., Drawing | Unfinished]
    needs_torch: bool = False
