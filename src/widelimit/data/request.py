"""What a reader is asked for and returns, and the rules for splits and targets that all readers share."""

import re
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self, TypeAlias

import numpy as np

from widelimit._util.arguments import argument
from widelimit._util.checks import Array, one_of, whole_number
from widelimit._util.errors import FileFormatError, WidelimitError, explained
from widelimit._util.memory import budget, require
from widelimit._util.names import shortened

if TYPE_CHECKING:
    import pandas as pd

Inputs: TypeAlias = "Array | pd.DataFrame"

SPLIT_WORDS = "training|train|testing|test|validation|valid|val|dev"
SPLIT = re.compile(rf"(?<![a-z])({SPLIT_WORDS})(?![a-z])")
SHARD = re.compile(r"(.+)-(\d{5})-of-(\d{5})")
TARGET_NAMES = ("y", "label", "labels", "target", "targets", "class")


def split_name(word: str) -> str:
    return word.lower().removesuffix("ing")


def split_of(path: Path) -> str | None:
    matches = (SPLIT.search(name.lower()) for name in (path.stem, path.parent.name))
    if word := next((match[1] for match in matches if match), None):
        return split_name(word)
    return shard[1] if (shard := SHARD.match(path.stem.lower())) else None


def listed(names: Collection[object], most: int = 30) -> str:
    short = shortened(first := list(names)[:most], 60)
    shown = ", ".join(short[str(name)] for name in first) or "none"
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


class Conventions(NamedTuple):
    """How a table's numbers and dates are written. None is unknown."""

    number: str | None = None
    date: str | None = None


UNKNOWN = Conventions()


class Data(NamedTuple):
    x: Inputs
    y: Array | None
    target: str | None = None  # its name, if other files of this kind would use the same
    files: list[str] | None = None  # of each sample
    conventions: Conventions = UNKNOWN
    rows: Array | None = None  # each sample's place among a table's rows, some of which may have been skipped
    lines: Array | None = None  # where each begins in a text file, or its row in a sheet, counting from 1
    cells: "pd.DataFrame | None" = None  # on request, all the samples' columns as the table's file spells them
    originals: "Inputs | None" = None  # a folder's `Pictures`, at their own sizes
    unit: str | None = None  # what `places` are: "line", "row" of a sheet, or "file". With None they count from 0

    @property
    def places(self) -> Array:
        """By which a user finds the samples: their files or lines, or else their positions from 0."""
        if self.files:
            return np.array(self.files, object)
        return next((known for known in (self.lines, self.rows) if known is not None), np.arange(len(self.x)))

    @property
    def target_texts(self) -> Array | None:
        """The targets as the file spells them, if it is text and `cells` were asked for."""
        return None if self.cells is None or self.lines is None else self.cells[self.target].to_numpy(str)


@dataclass(frozen=True)
class Request:
    path: Path
    target: str | None = None
    split: str | None = None
    usual_split: str = "train"
    labelled: bool = True  # False skips the targets, so that they cannot stop a prediction
    # Images
    size: tuple[int, int] | None = None
    shrink: bool = False  # those too large for an exact kernel
    lazily: bool = False  # encoded pictures come as `Pictures`, which decodes them only as they are used
    # Tables
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    dates: str | None = None
    header: int | None = None
    sheet: str | None = None
    categorical: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()  # as columns, though the file calls them its index
    groups: str | None = None  # a column whose values are names, if the table has it
    spelled: bool = False  # keep the cells' text too, which takes many times the memory of their values
    # What a fitted model knows of its tables
    kinds: Mapping[str, str] = field(default_factory=dict)
    input_names: tuple[str, ...] = ()
    target_kind: str | None = None  # a column's kind, or "class" for any values that name classes
    classes: tuple[str, ...] | None = None
    usual_conventions: Conventions = UNKNOWN

    def __post_init__(self) -> None:
        if self.decimal is not None:
            one_of(argument("decimal"), self.decimal, (".", ","))
        if self.dates is not None:
            one_of(argument("dates"), self.dates, ("dmy", "mdy", "ymd"))
        if self.header is not None:
            whole_number(argument("header"), self.header, minimum=0)
        if self.delimiter in ("tab", "\\t", "space"):
            object.__setattr__(self, "delimiter", " " if self.delimiter == "space" else "\t")
        if self.delimiter is not None and (len(str(self.delimiter)) != 1 or self.delimiter in "\"'\r\n"):
            raise WidelimitError(
                f"{argument('delimiter')} must be one character, such as ';', tab or space, not {self.delimiter!r}."
            )

    def at(self, path: Path) -> Self:
        return replace(self, path=path)

    def require_memory(self, size: int, remedy: str) -> None:
        require(size, budget(None), f"Reading {self.path}", remedy)

    def problem(self, cause: str) -> FileFormatError:
        return FileFormatError(f"{self.path}: {cause}")

    def explained(self, cause: str, remedy: str, *errors: type[Exception]) -> AbstractContextManager[None]:
        return explained(f"{self.path}: {cause}", remedy, *errors)

    def choose_split(self, available: Collection[str]) -> str | None:
        """None if the data has no splits."""
        if not available and self.split is None:
            return None
        wanted = split_name(self.split or self.usual_split)
        if wanted not in available:
            remedy = (
                f"Choose one of {', '.join(sorted(available))} with" if available else "It has no splits: leave out"
            )
            raise self.problem(f"there is no split called '{wanted}'. {remedy} {argument('split')}.")
        return wanted

    def find(self, wanted: str, names: Collection[str], role: str) -> str:
        """The name as the file spells it."""
        alike = [name for name in names if name.casefold().split() == wanted.casefold().split()]
        if wanted not in names and len(alike) != 1:
            raise self.problem(f"there is no {role} called '{wanted}'. It has: {listed(names)}.")
        return wanted if wanted in names else alike[0]

    def choose_target(self, names: Collection[str], declared: Collection[str] = ()) -> str | None:
        """The target's name among `names`. None if there is nothing it could be."""
        if not self.labelled:
            return None
        if self.target is not None:
            return self.find(self.target, names, "target")
        candidates = [name for name in names if name.lower() in TARGET_NAMES] or list(declared)
        if len(candidates) > 1:
            raise self.problem(f"the target could be {' or '.join(candidates)}. Say which with {argument('target')}.")
        return candidates[0] if candidates else None
