"""What the text of one cell can mean. Numbers and dates have two conventions each, and so a reading under each."""

import datetime as dt
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from dateutil import parser

Readings: TypeAlias = tuple[Any, Any]  # None where a convention does not allow the text
UNREADABLE: Readings = (None, None)

_MISSING = {
    "",
    "na",
    "n/a",
    "n.a.",
    "n.d.",
    "nd",
    "nan",
    "nat",
    "<na>",
    "null",
    "none",
    "missing",
    "\\n",
    "?",
    ".",
    "-",
    "--",
    "–",
    "—",
}
_MISSING |= {"#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#null!", "#name?"}
TRUTHS = dict.fromkeys(("true", "t", "yes", "y"), True) | dict.fromkeys(("false", "f", "no", "n"), False)

_CURRENCY = r"(?:(?:US|R)?[$€£¥₹]|EUR|USD|GBP|CHF)"
_AMOUNT = re.compile(
    rf"([+-]?)(?:{_CURRENCY} ?)?([+-]?)([0-9.,][0-9.,' ]*?)([eE][+-]?[0-9]+)? ?(?:(%)|{_CURRENCY})?(-?)"
)
_DIGITS = {
    mark: re.compile(
        rf"(\d+|[1-9]\d{{0,2}}([{other}' ]\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}}(?!,))([{mark}]\d*)?|[{mark}]\d+"
    )
    for mark, other in (".,", ",.")
}
_SIMPLE_NUMBER = re.compile(r"-?[0-9]{1,15}(\.([0-9]{1,2}|[0-9]{4,}))?")
_CLOCK = re.compile(r"(\d{1,3}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(?: ?([ap])m)?", re.IGNORECASE)
_TYPOGRAPHY = str.maketrans("−–’\u00a0\u202f\u2009", "--'   ")

_TIME = r"(?:(?:T|,? +)(\d{1,2}:\d.*))?"
_NUMERIC_DATE = re.compile(rf"(\d{{1,2}}|\d{{4}})([./-]) ?(\d{{1,2}})\2 ?(\d{{4}}|\d{{1,2}}){_TIME}")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = r"(jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sept?|oct|nov|dec|\w+ber)"
_DAY, _GAP = r"(\d{1,2})(?:st|nd|rd|th)?", r"[ ,./-]*"
_NAMED_DATE = re.compile(
    rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)\w*,? )?"
    rf"(?:{_DAY}{_GAP})?{_MONTH}{_GAP}(?:{_DAY}[ ,./-]+)?(\d{{4}}|\d\d){_TIME}",
    re.IGNORECASE,
)
_YEAR_AND_MONTH = re.compile(r"((?:19|20)\d\d)-(0[1-9]|1[0-2])")
_LAST_SHORT_YEAR = 49  # of this century


def is_missing(text: str) -> bool:
    return text.lower() in _MISSING


def cell_text(value: object) -> str:
    """A spreadsheet's or data frame's value as text that has one reading."""
    if isinstance(value, str):
        return value.strip()
    if value is None or value is pd.NA or value != value:
        return ""
    if isinstance(value, dt.date | dt.time):
        return value.isoformat()
    if isinstance(value, dt.timedelta):
        value = value.total_seconds() / 3600
    if isinstance(value, float | np.floating) and value.is_integer() and abs(float(value)) < 1e15:
        return str(int(value))
    text = str(value)
    return f"{text}0" if re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text) else text  # or the point might group thousands


def as_number(text: str) -> Readings:
    """With a decimal point, and with a decimal comma. A time of day is its hours."""
    if match := _SIMPLE_NUMBER.fullmatch(text):
        return float(text), None if match[1] else float(text)
    text = text.translate(_TYPOGRAPHY)
    if clock := _CLOCK.fullmatch(text):
        hours = int(clock[1]) % 12 + 12 * (clock[4].lower() == "p") if clock[4] else int(clock[1])
        return (hours + int(clock[2]) / 60 + float(clock[3] or 0) / 3600,) * 2
    text = re.sub(rf"^({_CURRENCY}) ?\(", r"(\1", re.sub(rf"^{_CURRENCY} *-$", "0", text))  # Excel's accounting format
    bracketed = text[:1] + text[-1:] == "()"  # an accountant's minus
    if len(text) > 400 or not (match := _AMOUNT.fullmatch(text[1:-1] if bracketed else text)):
        return UNREADABLE
    before, after, digits, exponent, percent, trailing = match.groups("")
    if len(sign := before + after + trailing + "-" * bracketed) > 1:
        return UNREADABLE

    def reading(mark: str) -> float | None:
        plain = re.sub(rf"[^0-9{mark}]", "", digits)
        if not _DIGITS[mark].fullmatch(digits) or (exponent and plain != digits):
            return None
        return float(f"{sign}{plain.replace(mark, '.')}e{int(exponent[1:] or 0) - 2 * bool(percent)}")

    return reading("."), reading(",")


def as_date(text: str, year_first: bool = False) -> Readings:
    """With the day first, and with the month first."""
    if match := _NUMERIC_DATE.fullmatch(text):
        first, _, second, third, time = match.groups()
        if len(first) == 4 or (year_first and len(third) < 4):
            return (_date(first, second, third, time),) * 2
        return _date(third, second, first, time), _date(third, first, second, time)
    if (match := _NAMED_DATE.fullmatch(text)) and match[2][:3].lower() in _MONTHS:
        before, month, after, year, time = match.groups()
        if (before or after or len(year) == 4) and not (before and after):
            return (_date(year, _MONTHS.index(month[:3].lower()) + 1, before or after or 1, time),) * 2
    if match := _YEAR_AND_MONTH.fullmatch(text):
        return (_date(match[1], match[2], 1, None),) * 2
    return UNREADABLE


def _date(year: str, month: str | int, day: str | int, time: str | None) -> dt.datetime | None:
    century = 0 if len(year) == 4 else 2000 if int(year) <= _LAST_SHORT_YEAR else 1900
    with suppress(ValueError, OverflowError):
        date = dt.datetime(century + int(year), int(month), int(day))
        if time and re.fullmatch(r"\d\d:\d\d(:\d\d)?", time):  # twenty times as fast as the general parser
            date = dt.datetime.combine(date, dt.time.fromisoformat(time))
        elif time:
            time = re.sub(r"(GMT|UTC)(?=[+-])", "", time)  # or dateutil would reverse the sign, as POSIX does
            date = parser.parse(time, default=date, tzinfos=lambda name, offset: offset or 0)
            date = date.astimezone(dt.UTC).replace(tzinfo=None) if date.tzinfo else date
        return date if len(year) > 1 else None
    return None


def caseless(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split()).casefold()


def _meaning(text: str) -> object:
    key = caseless(text)
    if is_missing(key) or key in TRUTHS:
        return TRUTHS.get(key)
    numbers: set[float] = {number for number in as_number(text) if number is not None and -1e15 < number < 1e15}
    return numbers.pop() if len(numbers) == 1 else key


def positions(texts: Iterable[str], known: Sequence[str], key: Any = _meaning) -> list[int]:
    """Where each text is in `known`, as it is or else in another spelling that only one of them has, or -1."""
    exact, loose = {text: at for at, text in enumerate(known)}, dict[object, int]()
    for at, spelling in enumerate(map(key, known)):
        loose[spelling] = -1 if spelling in loose else at
    return [exact[text] if text in exact else loose.get(key(text), -1) for text in texts]
