"""Finding the header, the data and the notes among the rows of a CSV file or a worksheet."""

import logging
import math
import re
from collections import Counter
from functools import cache
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

import pandas as pd

from widelimit._util.arguments import argument
from widelimit.data.limits import MOST_COLUMNS, at_most
from widelimit.data.request import TARGET_NAMES, Request
from widelimit.data.tables.spellings import NO_VALUE, as_number, caseless, is_missing, is_stand_in, is_value

_log = logging.getLogger(__name__)
_ROWS_TO_JUDGE_BY, _ROWS_ABOVE, _LAST_ROWS, _FEWEST_SUMMED = 200, 30, 3, 5
_TOTAL = re.compile(r"(grand |sub[ -]?)?(total(s|es?)?|sum|summe|gesamt|overall)(?![a-z]).*")
_MEAN = re.compile(r"(average|mean)(?![a-z]).*")
_WORDS_IN_A_NAME = 4
_HEADING = re.compile(r"((foot)?notes?|sources?|references):?", re.IGNORECASE)
_NUMBERING = re.compile(r"\W?(\d\d?\W?|\w\W)|[*†‡]+")
_WORDING = re.compile(r"^[*†‡©#]|^\(?\w\) |[:=]( |$)")


class Row(NamedTuple):
    line: int
    cells: list[str]  # without surrounding spaces

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


def text_frame(request: Request, rows: list[Row], unit: str) -> pd.DataFrame:
    """The data as text, under the header's names. The index holds each row's number, and is named `unit`."""
    gaps = {row.line for above, row in pairwise(rows) if not above.filled}
    rows = [row for row in rows if row.filled]
    if not rows:
        raise request.problem("it is empty.")
    at_most(MOST_COLUMNS, max(len(row.cells) for row in rows), "columns", request.path, "Samples must be rows.")
    end, doubtful = _start_of_notes(rows, gaps, _place_of_target(request, rows))
    if notes := rows[end:]:
        rows, first = rows[:end], next(filter(None, notes[0].cells))
        if doubtful and not request.labelled:  # each sample is owed a prediction
            raise request.problem(
                f"{unit} {notes[0].line} ({first!r:.40}) could be a note or a sample. Remove it, or fill in its row."
            )
        _log.warning("Skipping %d %s(s) of notes, from %s %d (%.40r).", len(notes), unit, unit, notes[0].line, first)
    if request.header == 0:
        header, body = Row(0, [""] * len(rows[0].cells)), rows
    else:
        at = _find_header(request, rows, unit)
        header, body = rows[at], rows[at + 1 :]
        if at:
            _log.info("The header is in %s %d. What stands above it is skipped.", unit, header.line)
        if body and _holds_units(body[0], body[1:]):
            _log.warning("Skipping %s %d, which holds units and no values.", unit, body.pop(0).line)
    if not body:
        raise request.problem("it has a header and no rows of data.")
    _check_rows(request, header, body, unit)
    if len(body) > 1 and _is_proven_total(body[-1], body[:-1]):
        _log.warning("Skipping %s %d, which holds the columns' totals.", unit, body.pop().line)
    if len(header.cells) > 1 and (void := next((row for row in body if all(map(is_missing, row.cells))), None)):
        _log.warning("Every cell of %s %d is missing. Remove it if it is no sample.", unit, void.line)
    for number, row in enumerate(body):
        if number and _is_total(body, number):
            first = next(filter(None, row.cells))
            raise request.problem(f"{unit} {row.line} ({first!r:.40}) looks like a total. Remove it.")

    frame = pd.DataFrame([row.cells for row in body], pd.Index([row.line for row in body], name=unit), dtype=object)
    titles = [" ".join(cell.split()) for cell in header.cells]
    used = [at for at in frame.columns if at < len(titles) and (titles[at] or frame[at].any())]
    names = [titles[at] or f"column_{number}" for number, at in enumerate(used, 1)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise request.problem(
            f"the header in {unit} {header.line} names two columns '{twice[0]}'. Rename one. If that is not the "
            f"header, give its number with {argument('header')}, or {argument('header', 0)} for none."
        )
    return frame[used].set_axis(names, axis=1)


def _place_of_target(request: Request, rows: list[Row]) -> int | None:
    names = {caseless(request.target)} if request.target else set(TARGET_NAMES)
    headers = (row.cells for row in rows[:_ROWS_ABOVE] if row.filled > 1)
    return next((at for cells in headers for at, cell in enumerate(cells) if caseless(cell) in names), None)


def _find_header(request: Request, rows: list[Row], unit: str) -> int:
    if request.header:
        if request.header not in (lines := [row.line for row in rows]):
            raise request.problem(
                f"{argument('header')} names {unit} {request.header}, which is empty or beyond the end."
            )
        return lines.index(request.header)
    sample = rows[:_ROWS_TO_JUDGE_BY]
    usual, most = median_low(row.filled for row in sample[len(sample) // 2 :]), max(row.filled for row in sample)
    left = min(next(at for at, cell in enumerate(row.cells) if cell) for row in sample[len(sample) // 2 :])

    def is_full(row: Row) -> bool:
        """A title has fewer cells than the data. Only a column of row names often lacks a name."""
        filled = row.filled + (row.cells[left : left + 1] == [""])
        return filled >= min(max(usual, min(most, 2)), max(3, 0.75 * most))

    full = [at for at, row in enumerate(sample) if is_full(row)]
    at, doubt = full[0], None
    # A note such as "Exported:, 2024-01-01" can be as wide as a narrow table.
    for lower in full[1:]:
        row, below = sample[lower], sample[lower + 1 :]
        named, named_above = _names_itself(request, row), _names_itself(request, sample[at])
        lone = sample[at].filled == 1 < usual  # a note, or the header of row names and one column
        another_note = lone and row.filled == 1 and not any(map(is_value, row.cells))
        if not (_heads(row, below) or (not named_above and (named or another_note))):
            break
        if named_above and not named and _holds_units(row, below):
            break
        rivals = row.line == sample[at].line + 1 and not lone and _heads(sample[at], below)
        at, doubt = lower, None if named else doubt or (row.line if rivals else None)
    if doubt:
        raise request.problem(
            f"{unit}s {doubt - 1} and {doubt} both look like column names. Remove a row of units, or name the "
            f"header's {unit} with {argument('header')}."
        )
    if _heads(sample[at], sample[at + 1 :]) is False and not _names_itself(request, sample[at]):
        raise request.problem(
            f"{unit} {sample[at].line} looks like data, not like column names. If the table has no header, pass "
            f"{argument('header', 0)}, and the columns are column_1, column_2 and so on. Otherwise name the header's "
            f"{unit} with {argument('header')}."
        )
    return at


def _heads(row: Row, below: list[Row]) -> bool | None:
    """Whether the row has words above the columns of numbers and dates. None if there are no such columns."""
    words = []
    for at, cell in enumerate(row.cells):
        values = [other.cells[at] for other in below[:20] if at < len(other.cells) and not is_missing(other.cells[at])]
        if values and all(map(is_value, values)) and not is_missing(cell) and not _lacks_its_value(cell):
            words.append(not is_value(cell))
    return all(words) if len(set(words)) == 1 else None


def _lacks_its_value(cell: str) -> bool:
    return cell.startswith(NO_VALUE) or (is_stand_in(cell) and not cell.isalpha())  # a column may be called Error


def _holds_units(row: Row, below: list[Row]) -> bool:
    """Whether it has words above columns of values, and nothing else. A lone column's first cell may be a mistake."""
    words = [at for at, cell in enumerate(row.cells) if not is_missing(cell)]
    if not words or len(row.cells) < 2 or any(re.match(r"\W*\d", cell) or is_stand_in(cell) for cell in row.cells):
        return False
    return all(_heads(Row(row.line, [""] * at + [row.cells[at]]), below[:20]) for at in words[:20])


def _names_itself(request: Request, row: Row) -> bool:
    """Columns may be named by numbers, such as years, beside a name that we expect."""
    expected = {caseless(name) for name in (request.target or "", *request.kinds) if name and not is_value(name)}
    return not expected.isdisjoint(map(caseless, row.cells))


def _check_rows(request: Request, header: Row, body: list[Row], unit: str) -> None:
    width = len(header.cells)
    named = max((at + 1 for at, cell in enumerate(header.cells) if cell), default=width)
    usual = Counter(len(row.cells) for row in body).most_common(1)[0][0]
    for row in body:
        # Every row may end in a delimiter that the header lacks, or the other way round.
        fits = len(row.cells) == width or (len(row.cells) == usual >= named and not any(row.cells[width:]))
        if not fits:
            remedy = "Put quotes around a value that holds the delimiter" if len(row.cells) > width else "Complete it"
            raise request.problem(
                f"{unit} {row.line} has {len(row.cells)} field(s), but the table has {width} column(s). {remedy}, or "
                f"remove it if it is a note. If the columns were split wrongly, pass {argument('delimiter')}."
            )
        if row.cells == header.cells:
            raise request.problem(f"{unit} {row.line} repeats the header. Remove it.")


def names_a_summary(text: str) -> bool:
    return bool(_TOTAL.fullmatch(caseless(text)) or _MEAN.fullmatch(caseless(text)))


def _is_proven_total(row: Row, above: list[Row]) -> bool:
    """It says so, and its numbers bear that out."""
    return bool(_TOTAL.fullmatch(caseless(next(filter(None, row.cells))))) and _summarizes(row, above, mean=False)


def _is_total(body: list[Row], number: int) -> bool:
    row = body[number]
    at, first = next((at, cell) for at, cell in enumerate(row.cells) if cell)
    if number < len(body) - _LAST_ROWS:
        return first.lower().startswith(("subtotal", "sub-total", "sub total"))
    if _TOTAL.fullmatch(caseless(first)) and sum(other.cells[at] == first for other in body) == 1:
        return True
    return _summarizes(row, body[:number], mean=bool(_MEAN.fullmatch(caseless(first))))


def _summarizes(row: Row, above: list[Row], *, mean: bool) -> bool:
    """Whether most of its numbers are their columns' sums, or means."""

    def number(text: str) -> float:
        return next((value for value in as_number(text) if value is not None), math.nan)

    def matches(at: int) -> bool:
        value, nearby = number(row.cells[at]), [abs(number(other.cells[at])) for other in above[-20:]]
        if not mean and sum(abs(value) > size for size in nearby) < len(nearby) / 2:
            return False  # too small for a sum, which spares reading the column
        values = [one for one in (number(other.cells[at]) for other in above) if abs(one) < 1e100]
        total, varied = math.fsum(values), len(values) - values.count(0) >= _FEWEST_SUMMED
        return varied and math.isclose(value, total / (len(values) if mean else 1), rel_tol=1e-3 + mean / 100)

    columns = [at for at, cell in enumerate(row.cells[: len(above[0].cells)]) if math.isfinite(number(cell))][:20]
    return 2 * sum(map(matches, columns)) >= len(columns) > 0


def _start_of_notes(rows: list[Row], gaps: set[int], target: int | None) -> tuple[int, bool]:
    """Where the notes start, and whether their first row could be a sample after all.

    Notes fit no column. Right below the table they also leave much of their row empty, unlike a mistyped row.
    `rows` are not blank, `gaps` are the lines of those that follow a blank one, and `target` is that column's place.
    """
    most = max(row.filled for row in rows[-_ROWS_TO_JUDGE_BY:])
    full = [row for row in rows[-_ROWS_TO_JUDGE_BY:] if 2 * row.filled > most]
    widths = {len(row.cells) for row in full}

    @cache
    def holds_values(at: int) -> bool:
        texts = [row.cells[at] for row in full if at < len(row.cells) and not is_missing(row.cells[at])]
        return 2 * sum(map(is_value, texts)) >= len(texts) > 0

    @cache
    def counts(at: int) -> Counter[str]:
        return Counter(row.cells[at] for row in rows if at < len(row.cells) and row.filled > 1)

    def fits(row: Row, at: int) -> bool:
        return is_value(row.cells[at]) if holds_values(at) else counts(at)[row.cells[at]] > (row.filled > 1)

    def places_of(row: Row) -> list[int]:
        return [at for at, cell in enumerate(row.cells) if not is_missing(cell)]

    def is_note(row: Row, apart: bool) -> bool:
        places, sparse = places_of(row), row.filled < most and 2 * row.filled <= most + 1
        if not places or not (sparse or apart) or fits(row, places[0]) or is_value(first := row.cells[places[0]]):
            return False
        if first.endswith((":", "=")):
            return True
        fitting = [at for at in places if fits(row, at)]
        if apart and sparse and len(places) <= 2 and (" " in first or holds_values(places[0])):
            return all(map(holds_values, fitting))  # a label and its figure
        return not fitting and (row.filled == 1 < most or any(map(holds_values, places)))

    def is_footnote(row: Row) -> bool:
        places = places_of(row)
        return len(places) == 2 and bool(_NUMBERING.fullmatch(row.cells[places[0]])) and not fits(row, places[1])

    def evidence(row: Row) -> int:
        """That the notes begin here: 0 is none, 1 leaves a doubt. A new name in a column of names is none."""
        first = row.cells[at := (places := places_of(row))[0]]
        if _HEADING.fullmatch(first) or places == [target]:
            return 2
        if holds_values(at) or len(row.cells) not in widths:
            return 0 if is_stand_in(first) else 1 + bool(" " in first or _WORDING.search(first) or row.line in gaps)
        above = [other.cells[at] for other in full if other.line < row.line and at < len(other.cells)]
        above = above[len(above) // 2 :]  # without titles and the header
        words = max((len(text.split()) for text in above), default=0)
        if _WORDING.search(first) and not any(map(_WORDING.search, above)):
            return 1 + (words <= _WORDS_IN_A_NAME)
        return len(first.split()) > words + 1

    start, doubtful, all_sparse_notes, numbered = len(rows), False, True, False
    for at in range(len(rows) - 1, 1, -1):
        row, lone = rows[at], rows[at].filled == 1 < most
        if is_footnote(row) and not is_note(row, apart=True):
            numbered = True  # such rows may be samples, unless a heading announces them
            continue
        if not ((note := is_note(row, apart=True)) or lone):
            break
        numbered = numbered and not (note and lone and _HEADING.fullmatch(max(row.cells)))
        all_sparse_notes = all_sparse_notes and is_note(row, apart=False)
        if not numbered and (all_sparse_notes or (note and row.line in gaps)) and (strength := evidence(row)):
            start, doubtful, all_sparse_notes = at, strength == 1, True
    return start, doubtful
