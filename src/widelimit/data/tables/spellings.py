"""What the text of one cell can mean. Numbers and dates have two conventions each, and so a reading under each."""

import datetime as dt
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeAlias, TypeVar

import numpy as np
import pandas as pd
from dateutil import parser

Value = TypeVar("Value", bound=float | dt.datetime)
Readings: TypeAlias = tuple[Value | None, Value | None]  # None where a convention does not allow the text
UNREADABLE = (None, None)

_MISSING = {"na", "n/a", "n.a.", "n.d.", "nd", "nan", "nat", "<na>", "null", "none", "missing"}
_MISSING |= {"", "\\n", "?", ".", "-", "--", "–", "—"}
_MISSING |= {"#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#null!", "#name?"}
_STAND_IN = re.compile(r"[<>≤≥][^<>]+|bdl|lo[dq]|trace|unknown|pending|refused|error|tb[acd]", re.IGNORECASE)
NO_VALUE = "<no value in "  # begins the text of a workbook's cell that lacks one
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
_MAY_GROUP = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")  # its point might group thousands
_SIMPLE_NUMBER = re.compile(r"-?[0-9]{1,15}(\.([0-9]{1,2}|[0-9]{4,}))?")
_CLOCK = re.compile(r"(\d{1,3}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(?: ?([ap])m)?", re.IGNORECASE)
_SECONDS = r"([0-5]\d(?:\.\d+)?)"
_DURATIONS = (  # sign, days, hours, minutes and seconds
    re.compile(rf"(-?)()(\d{{1,6}}):([0-5]\d):{_SECONDS}"),
    re.compile(rf"()(-?\d{{1,9}}) days?,? \+?(\d\d?):([0-5]\d):{_SECONDS}"),  # as Python and pandas write one
    re.compile(r"(-?)P(?:(\d{1,9})D)?T(?=\d)(?:(\d{1,9})H)?(?:(\d{1,9})M)?(?:(\d{1,9}(?:\.\d+)?)S)?"),  # ISO, in .ods
)
_NARROW = {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)}  # ASCII, as East Asian keyboards type it
_TYPOGRAPHY = str.maketrans("−–’\u00a0\u202f\u2009", "--'   ") | _NARROW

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
_YEAR = r"(?P<year>(?:1[5-9]|2[01])\d\d)"  # others are likelier to be a code's digits
_PERIODS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"{_YEAR}[-/M](?P<month>0[1-9]|1[0-2])",
        rf"(?P<month>0[1-9]|1[0-2])[-/]{_YEAR}",
        rf"(?P<month>[1-9])/{_YEAR}",
        rf"{_YEAR}[ ./-]*(?P<name>{_MONTH})",
        rf"(?P<name>{_MONTH})(?:-| ?['’])(?P<year>\d\d)",
        rf"{_YEAR}[ -]?Q(?P<quarter>[1-4])",
        rf"Q(?P<quarter>[1-4])[ /-]{_YEAR}",
    )
]
_LAST_SHORT_YEAR = 49  # of this century


def is_missing(text: str) -> bool:
    return text.lower() in _MISSING


def is_stand_in(text: str) -> bool:
    """Whether it is what people write for a number that they could not get, such as <LOD."""
    return bool(_STAND_IN.fullmatch(text))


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
    return f"{text}0" if _MAY_GROUP.fullmatch(text) else text


def unpadded(text: str) -> str:
    """Without the 0 that `cell_text` adds, which the user never wrote."""
    return text[:-1] if text.endswith("0") and _MAY_GROUP.fullmatch(text[:-1]) else text


def as_number(text: str) -> Readings[float]:
    """With a decimal point, and with a decimal comma. A time of day or a duration is its hours."""
    if match := _SIMPLE_NUMBER.fullmatch(text):
        return float(text), None if match[1] else float(text)
    text = text.translate(_TYPOGRAPHY)
    if clock := _CLOCK.fullmatch(text):
        hours = int(clock[1]) % 12 + 12 * (clock[4].lower() == "p") if clock[4] else int(clock[1])
        return (hours + int(clock[2]) / 60 + float(clock[3] or 0) / 3600,) * 2
    if (":" in text or "P" in text) and (duration := _first_match(_DURATIONS, text)):
        days, whole, minutes, seconds = (float(part or 0) for part in duration.groups()[1:])
        return ((-1 if duration[1] else 1) * (24 * days + whole + minutes / 60 + seconds / 3600),) * 2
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


def as_date(text: str, year_first: bool = False) -> Readings[dt.datetime]:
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
    return (as_period(text),) * 2


def as_period(text: str) -> dt.datetime | None:
    """The first day of a month or a quarter."""
    if not (match := _first_match(_PERIODS, text)):
        return None
    parts = match.groupdict()
    if "name" in parts:
        name = parts["name"][:3].lower()
        return _date(parts["year"], _MONTHS.index(name) + 1, 1, None) if name in _MONTHS else None
    return _date(parts["year"], parts.get("month") or 3 * int(parts["quarter"]) - 2, 1, None)


def _first_match(patterns: Iterable[re.Pattern[str]], text: str) -> re.Match[str] | None:
    return next(filter(None, (pattern.fullmatch(text) for pattern in patterns)), None)


def is_value(text: str) -> bool:
    return as_number(text) != UNREADABLE or as_date(text) != UNREADABLE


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
    return " ".join(unicodedata.normalize("NFC", text).translate(_NARROW).split()).casefold()


def category_key(text: str) -> str:
    """What the spellings of one name share. Only a word loses its full stop."""
    return re.sub(r"(?<=[^\W\d]{3})\.$", "", caseless(text))


def _meaning(text: str) -> object:
    key = category_key(text)
    if is_missing(key) or key in TRUTHS:
        return TRUTHS.get(key)
    numbers = {number for number in as_number(text) if number is not None and -1e15 < number < 1e15}
    values = numbers or set(as_date(text)) - {None}
    return values.pop() if len(values) == 1 else key


def positions(texts: Iterable[str], known: Sequence[str], key: Callable[[str], object] = _meaning) -> list[int]:
    """Where each text is in `known`, as it is or else in another spelling that only one of them has, or -1."""
    exact, loose = {text: at for at, text in enumerate(known)}, dict[object, int]()
    for at, spelling in enumerate(map(key, known)):
        loose[spelling] = -1 if spelling in loose else at
    return [exact[text] if text in exact else loose.get(key(text), -1) for text in texts]
