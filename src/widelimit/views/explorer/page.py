"""What a page of the explorer consists of, and how it reads its settings from an address."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from widelimit.views import theme


@dataclass(frozen=True)
class Slider:
    name: str  # of the argument of `draw`, and in the address
    label: str
    values: Sequence[float]  # rising
    start: float

    @property
    def options(self) -> Mapping[str, object]:
        return {f"{value:g}": value for value in self.values}

    def option(self, text: str) -> str:
        """The nearest to a number in the range. Anything else gives the start, since an end can be a long job."""
        try:
            number = float(text.replace("−", "-"))
        except ValueError:
            number = self.start
        wanted = number if self.values[0] <= number <= self.values[-1] else self.start
        return f"{min(self.values, key=lambda value: abs(value - wanted)):g}"


@dataclass(frozen=True)
class Choice:
    name: str
    label: str
    options: Mapping[str, object]  # what `draw` gets, by what the reader sees. The first is the start.

    def option(self, text: str) -> str:
        return next((one for one in self.options if one.lower() == text.lower()), next(iter(self.options)))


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
    terms: Mapping[str, str] = field(default_factory=dict)  # explained under the figures
    needs_torch: bool = False

    def settings(self, query: Mapping[str, str]) -> list[tuple[Slider | Choice, str]]:
        """Each control with one of its own options, whatever the address says."""
        return [(control, control.option(query.get(control.name, ""))) for control in self.controls]
