"""The type of each column of text. Messages name a row by the frame's index, such as "line 7"."""

import datetime as dt
import logging
import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeAlias

import numpy as np
import pandas as pd

from widelimit._util.arguments import argument
from widelimit._util.checks import Array
from widelimit._util.errors import WidelimitError
from widelimit.data.request import UNKNOWN, Conventions
from widelimit.data.tables.spellings import (
    TRUTHS,
    UNREADABLE,
    Readings,
    as_date,
    as_number,
    as_period,
    category_key,
    cell_text,
    is_missing,
)

_Readings: TypeAlias = Readings[float | dt.datetime]

_log = logging.getLogger(__name__)
_CODE = re.compile(r"0\d+|\d{16,}")  # as a number, it would lose digits
_NEARLY_ALL, _FEW_VALUES = 0.8, 10
_OPTIONS = {"number": (".", ","), "date": ("dmy", "mdy")}


def kind_of(column: pd.Series) -> str:
    """One of "number", "date" and "category"."""
    return {"i": "number", "u": "number", "f": "number", "m": "number", "M": "date"}.get(column.dtype.kind, "category")


def place(column: pd.Series, at: int) -> str:
    return f"{column.index.name or 'row'} {column.index[at]}"


def distinct_texts(column: pd.Series) -> tuple[Array, list[str]]:
    """Each row's place in a list of different texts."""
    try:
        codes, values = pd.factorize(column, use_na_sentinel=False)
    except (TypeError, NotImplementedError):
        raise WidelimitError(
            f"The column '{column.name}' holds lists or records. Give each value its own column, or leave it out."
        ) from None
    merged, texts = pd.factorize(np.array([cell_text(value) for value in values.tolist()], object))
    return merged[codes], texts.tolist()


class _Column:
    def __init__(self, cells: pd.Series, kind: str | None, dates_given: str | None) -> None:
        self._cells, (self._codes, self._texts) = cells, distinct_texts(cells)
        self._present = np.array([not is_missing(text) for text in self._texts], bool)
        self._readings: list[_Readings] = []
        readers: dict[str, Callable[[str], _Readings]] = {
            "number": as_number,
            "date": partial(as_date, year_first=dates_given == "ymd"),
        }
        self._inferred = kind in (None, "class")
        fitting = (name for name, read in readers.items() if kind in (None, name) and self._is(name, read))
        self.kind = next(fitting, "category")
        self._readings *= self.kind != "category"
        if kind is None and self.kind == "category":
            self._warn_of_hidden_numbers()
        elif kind is None and self.kind == "date":
            if not dates_given:
                self._check_year_is_last()
            self._warn_of_short_years()
        self.evidence = {
            option
            for side, option in enumerate(_OPTIONS.get(self.kind, ()))
            if any(pair[side] is not None and pair[1 - side] is None for pair in self._readings)
        }

    def _cell(self, number: int) -> str:
        where = place(self._cells, int(np.argmax(self._codes == number)))
        return f"{self._texts[number]!r:.60} in {where} of the column '{self._cells.name}'"

    def _is(self, kind: str, read: Callable[[str], _Readings]) -> bool:
        self._readings = [read(text) for text in self._texts]
        readable = np.array([pair != UNREADABLE for pair in self._readings], bool)
        if not len(strays := np.flatnonzero(self._present & ~readable)):
            if not self._inferred:
                return True
            codes = kind == "number" and any(map(_CODE.fullmatch, self._texts))
            return bool(readable.any()) and not (codes and all(np.char.isdigit(np.array(self._texts)[readable])))
        if not self._inferred:
            raise WidelimitError(f"{self._cell(strays[0])} is not a {kind}. Correct it, or leave the cell empty.")
        share = readable[self._codes].sum() / self._present[self._codes].sum()
        # A few whole numbers beside a word, as in 1, 2, 3, "more", are categories.
        varied = readable.sum() > _FEW_VALUES or not all(np.char.isdigit(np.array(self._texts)[readable]))
        if share >= _NEARLY_ALL and varied:
            raise WidelimitError(
                f"{self._cell(strays[0])} is not a {kind}, though most of that column is. Correct it, leave the cell "
                f"empty, or pass {argument('categorical', self._cells.name)}."
            )
        return False

    def _warn_of_hidden_numbers(self) -> None:
        numeric = [bool(re.match(r"\W{0,2}\d", text)) and not _CODE.fullmatch(text) for text in self._texts]
        if sum(numeric) > max(_FEW_VALUES, len(numeric) / 2):
            strays = (at for at, text in enumerate(self._texts) if self._present[at] and as_number(text) == UNREADABLE)
            if (stray := next(strays, None)) is not None:
                message = "%s is no number or date, so that column counts as categories. Correct it if it is neither."
                _log.warning(message, self._cell(stray))

    def _dates(self) -> dict[int, dt.datetime]:
        either = (one or other for one, other in self._readings)
        return {at: date for at, date in enumerate(either) if isinstance(date, dt.datetime)}

    def _check_year_is_last(self) -> None:
        """24-01-15 and 24-02-20 lie closer together with the year first."""
        texts = [text for text, present in zip(self._texts, self._present, strict=True) if present]
        if not all(re.match(r"\d\d\D\d\d?\D\d\d?(?!\d)", text) for text in texts):
            return
        others = [date for text in texts if (date := as_date(text, year_first=True)[0])]
        usual = self._dates().values()
        if len(others) == len(texts) and max(others) - min(others) < max(usual) - min(usual):
            cell = self._cell(int(np.argmax(self._present)))
            orders = " or ".join(argument("dates", order) for order in ("ymd", *_OPTIONS["date"]))
            raise WidelimitError(f"{cell} may begin with its year. Say with {orders}")

    def _warn_of_short_years(self) -> None:
        short = {at: date.year for at, date in self._dates().items() if not re.search(r"\d{4}", self._texts[at])}
        if not short:
            return
        last = max(short, key=short.__getitem__)
        if short[last] >= 2040 and min(short.values()) < 1960:
            _log.warning("Reading %s in %d. If that is wrong, write years in full.", self._cell(last), short[last])
        elif all(2001 <= year <= 2031 and as_period(self._texts[at]) for at, year in short.items()):
            months = {self._texts[at][:3].lower() for at in short}  # fewer than the years, if those are days
            say = _log.warning if len(months) < len(set(short.values())) else _log.info
            say("Reading %s as a month of %d. If it is a day, add the year.", self._cell(last), short[last])

    def _side(self, given: str | None, nearby: set[str], usual: str | None, points: bool) -> int:
        """Which of its two readings an ambiguous cell gets."""
        unsure = [at for at, (one, other) in enumerate(self._readings) if None not in (one, other) and one != other]
        options = _OPTIONS[self.kind]
        expected = given if given in options else min(self.evidence, default=None)
        # People mix decimal marks as they type. Mixed orders of day and month mean that some dates were misread.
        if self.evidence - {expected} and (self.kind == "date" or (unsure and expected not in self.evidence)):
            contrary = next(
                at
                for at, pair in enumerate(self._readings)
                if pair.count(None) == 1 and pair[options.index(str(expected))] is None
            )
            raise WidelimitError(
                f"{self._cell(contrary)} is not written as '{expected}', which you or its column say. Correct it."
            )
        if not unsure:
            return 0
        plain = {"."} if points and self.kind == "number" and all("." in self._texts[at] for at in unsure) else set()
        hints = {given} & set(options) or self.evidence or (nearby or {usual} & set(options)) | plain
        if hints == {usual} and not (given or self.evidence or nearby or plain):
            _log.info("Reading %s with '%s', as in the training data.", self._cell(unsure[0]), usual)
        if len(hints) != 1:
            one, other = (str(value).removesuffix(" 00:00:00") for value in self._readings[unsure[0]])
            ways = (argument("dates", way) if self.kind == "date" else argument("decimal", way) for way in options)
            raise WidelimitError(
                f"{self._cell(unsure[0])} could be {one} or {other}. Say which with {' or '.join(ways)}"
            )
        return options.index(next(iter(hints)))

    def values(self, given: str | None, nearby: set[str], usual: str | None, points: bool) -> Array:
        if self.kind == "category":
            texts = self._unified() if self._inferred else self._texts
            return np.array([text or None for text in texts], object)[self._codes]
        side = self._side(given, nearby, usual, points)
        values = [pair[1 - side] if pair[side] is None else pair[side] for pair in self._readings]
        return np.array(values, float if self.kind == "number" else "datetime64[us]")[self._codes]

    def _unified(self) -> list[str]:
        """Each category in its commonest spelling. Case matters in short codes, such as the genotypes AA and Aa."""
        spellings = [category_key(text) for text in self._texts]
        meanings = {TRUTHS.get(key) for key, present in zip(spellings, self._present, strict=True) if present}
        keys: list[str | bool]
        if meanings == {True, False} and len(set(spellings) & set("tfyn")) <= 2:
            keys = [TRUTHS.get(key, key) for key in spellings]
        else:
            keys = [
                key if len(key) > 2 or key == "no" else text for key, text in zip(spellings, self._texts, strict=True)
            ]
        commonest: dict[str | bool, str] = {}
        for at in np.argsort(-np.bincount(self._codes), kind="stable"):
            commonest.setdefault(keys[at], self._texts[at])
        if rare := [at for at, key in enumerate(keys) if commonest[key] != self._texts[at]]:
            _log.warning("Taking %s as another spelling of %r.", self._cell(rare[0]), commonest[keys[rare[0]]])
        return [commonest[key] for key in keys]


def typed(
    frame: pd.DataFrame,
    kinds: Mapping[str, str],
    given: Conventions = UNKNOWN,
    usual: Conventions = UNKNOWN,
    *,
    points: bool = True,
) -> tuple[pd.DataFrame, Conventions]:
    """The frame with its text read as numbers, dates or categories, and the conventions that it showed.

    `kinds` settles some columns. An ambiguous cell follows `given`, its column, the other columns or `usual`, in that
    order. With `points`, 1.234 is itself a clue for a decimal point. The kind "class" is categories, in one spelling.
    """

    def needs_reading(name: str, cells: pd.Series) -> bool:
        if kinds.get(name) == "unused":
            return False
        if name in kinds:
            return kinds[name] != kind_of(cells) or cells.dtype == object
        return cells.dtype.kind in "OUS" and not isinstance(cells.dtype, pd.CategoricalDtype)

    result = dict(frame.items())
    for name in (name for name, cells in result.items() if cells.dtype.kind == "b" and kinds.get(name) == "number"):
        result[name] = result[name].astype(float)
    columns = {
        name: _Column(cells, kinds.get(name), given.date or usual.date)
        for name, cells in result.items()
        if needs_reading(name, cells)
    }
    shown = {kind: set().union(*(c.evidence for c in columns.values() if c.kind == kind)) for kind in _OPTIONS}
    stated, customary = given._asdict(), usual._asdict()
    for name, column in columns.items():
        kind = column.kind
        values = column.values(stated.get(kind), shown.get(kind, set()), customary.get(kind), points)
        result[name] = pd.Series(values, frame.index, values.dtype)
    found = (stated[kind] or (min(seen) if len(seen) == 1 else None) for kind, seen in shown.items())
    return pd.DataFrame(result, copy=False), Conventions(*found)


def check_finite(column: pd.Series, values: Array) -> None:
    if (huge := np.abs(values) > 1e100).any():
        value = values[at := int(np.argmax(huge))]
        raise WidelimitError(
            f"The column '{column.name}' has {'infinity' if math.isinf(value) else value} in {place(column, at)}. "
            "Numbers must be below 1e100 in size. Correct it, or leave the cell empty."
        )
