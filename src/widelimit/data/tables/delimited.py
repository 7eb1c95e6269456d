"""CSV and TSV files, and columns that spaces part."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Iterable
from itertools import groupby

from clevercsv import Detector

from widelimit._util.arguments import argument
from widelimit._util.errors import FileFormatError
from widelimit.data.request import Request
from widelimit.data.tables.layout import Row
from widelimit.data.tables.spellings import UNREADABLE, as_date, caseless, is_missing, is_value

_log = logging.getLogger(__name__)
_DELIMITERS = [",", ";", "\t", "|"]
_SAMPLE_CHARACTERS, _LINES_TO_JUDGE_BY = 20_000, 50
_FIELD = re.compile(r'"[^"]*"|[^ \t]+')
_BYTES_IN_MEMORY = 25  # for each byte of a file, as cells of text


def read_rows(request: Request) -> tuple[list[Row], str]:
    """The rows, and the delimiter."""
    request.require_memory(_BYTES_IN_MEMORY * request.path.stat().st_size, "Use Parquet.")
    text = _decoded(request)
    delimiter, quote = _dialect(request, text)
    lines = io.StringIO(text, newline="").readlines()
    if delimiter == " " or (not request.delimiter and _is_spaced(request, lines, delimiter)):
        delimiter, rows = " ", _without_comments(_records(request, list(map(_spaced, lines)), " ", quote), lines)
    else:
        try:
            rows = _records(request, lines, delimiter, quote)
            _check_long_cells(request, rows, lines, delimiter)
        except FileFormatError:
            if delimiter != "\t" or not _has_a_row_on_each_line(lines):
                raise
            rows = [Row(number, _tabbed(line, quote)) for number, line in enumerate(lines, 1)]
    return _with_row_names(rows, lines), delimiter


def _records(request: Request, lines: list[str], delimiter: str, quote: str) -> list[Row]:
    reader = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True)
    rows, line = [], 1
    try:
        for cells in reader:
            rows.append(Row(line, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    except csv.Error as error:
        raise request.problem(
            f"line {line} cannot be split into fields ({error}). Close its quotes, and double any quote inside them."
        ) from None
    return rows


def _check_long_cells(request: Request, rows: list[Row], lines: list[str], delimiter: str) -> None:
    """Two stray quotes make one cell of the rows between them, which is valid CSV."""
    if len(rows) == len(lines):
        return
    spans = list(zip(rows, [*(row.line for row in rows[1:]), len(lines) + 1], strict=True))
    others = [row.cells for row, end in spans if end == row.line + 1 and row.filled][-_LINES_TO_JUDGE_BY:]
    if not others:
        return
    width = Counter(map(len, others)).most_common(1)[0][0]
    columns = zip(*(cells for cells in others if len(cells) == width), strict=True)
    numeric = [at for at, column in enumerate(columns) if 2 * sum(map(is_value, column)) >= len(column)]

    def are_rows(texts: list[str]) -> bool:
        split = [[cell.strip().strip('"') for cell in text.split(delimiter)] for text in texts if text.strip()]
        alike = [cells for cells in split if len(cells) == width]
        alike = [cells for cells in alike if all(is_value(cells[at]) or is_missing(cells[at]) for at in numeric)]
        if len(alike) < 2 or 2 * len(alike) <= len(split):
            return False
        if width == 1:  # any line could be a row
            return bool(numeric) or any(cells in others for cells in alike[1:-1])
        # Prose often has a comma on each line, so commas are not evidence enough.
        return bool(numeric) or delimiter == "\t" or any(all(map(is_value, one)) for one in zip(*alike, strict=True))

    long = [(row, end) for row, end in spans if end > row.line + 1]
    for row, end in long:
        if are_rows(lines[row.line - 1 : end - 1]):
            raise request.problem(
                f"a quote opens in line {row.line} and closes in line {end - 1}, though those lines look like "
                "rows. Remove both quotes, or double them and put their cells in quotes."
            )
    if width == 1:
        message = "Quotes make one cell of lines %d to %d. If those are rows, remove the quotes."
        _log.warning(message, long[0][0].line, long[0][1] - 1)


def _has_a_row_on_each_line(lines: list[str]) -> bool:
    """Then no quoted cell holds a tab or a line break. Titles and notes may stand above and below."""
    runs = [tabs for tabs, _ in groupby(line.count("\t") for line in lines if line.strip())]
    # The later lines of a cell in the last column have no tabs either, but they hold its closing quote.
    edges = (line for line in lines if "\t" not in line)
    return sum(map(bool, runs)) == 1 and not any(line.count('"') % 2 for line in edges)


def _tabbed(line: str, quote: str) -> list[str]:
    """Many programs write TSV with no quoting, so a quote is text unless it is one of a pair around its cell."""
    cells = [cell.strip() for cell in line.split("\t")]
    for at, cell in enumerate(cells):
        if len(cell) > 1 and cell[0] == cell[-1] == quote and quote not in cell[1:-1].replace(2 * quote, ""):
            cells[at] = cell[1:-1].replace(2 * quote, quote).strip()
    return cells


def _spaced(line: str) -> str:
    return line.replace("\t", " ").strip() + "\n"


def _is_spaced(request: Request, lines: list[str], delimiter: str) -> bool:
    """Whether runs of spaces and tabs part the columns, in place of the delimiter that was found or assumed."""
    sample = [line.strip() for line in lines[:_LINES_TO_JUDGE_BY] if line.strip() and not line.lstrip().startswith("#")]
    fields = [_FIELD.findall(line) for line in sample]
    if not fields or len(fields[0]) < 2 or caseless(sample[0]) in map(caseless, (*request.kinds, request.target or "")):
        return False
    width, alike = Counter(map(len, fields)).most_common(1)[0]
    cells = [re.sub('"[^"]*"', '""', line).split(delimiter) for line in sample]

    def mostly(facts: Iterable[bool]) -> bool:
        return 2 * sum(facts) >= len(sample)

    def holds_several(cell: str) -> bool:
        return not is_value(cell.strip()) and len(words := cell.split()) > 1 and all(map(is_value, words))

    undivided, regular = mostly(len(row) == 1 for row in cells) and len(cells[0]) == 1, alike == len(sample)
    numeric = mostly(any(map(is_value, row)) for row in fields)
    if width < 2 or 2 * alike < len(sample):
        return False
    if request.path.suffix.lower() in (".csv", ".tsv", ".tab"):  # a column of addresses, or of dates with their times
        return undivided and regular and numeric and not mostly(map(is_value, sample))
    if undivided:
        return (regular or numeric) and not mostly(as_date(line) != UNREADABLE for line in sample)
    if len(set(map(len, cells))) == 1:  # the delimiter wins, unless it is a decimal comma or a tab among numbers
        words = re.sub('"[^"]*"', '""', sample[0]).split()
        if not any(map(holds_several, cells[0])) or not all(is_value(word) for word in words if delimiter in word):
            return False
    padded = delimiter == "\t" and len(set(map(len, cells))) > 1
    return regular and (padded or mostly(any(map(holds_several, row)) for row in cells))


def _without_comments(rows: list[Row], lines: list[str]) -> list[Row]:
    """A sample may begin with # too, as a colour does. NumPy's savetxt writes the header as the last comment."""
    rows = [row for row in rows if row.filled]
    plain = [row for row in rows if not lines[row.line - 1].lstrip().startswith("#")]
    if len(plain) in (0, len(rows)):
        return rows
    typical = plain[len(plain) // 2].cells
    values = list(map(is_value, typical))

    def is_sample(row: Row) -> bool:
        if len(row.cells) != len(typical):
            return False
        in_body = row.line > plain[0].line and row.cells[0].strip("#")
        return bool(in_body) or (any(values) and list(map(is_value, row.cells)) == values)

    plain_lines = {row.line for row in plain}
    data = [row for row in rows if row.line in plain_lines or is_sample(row)]
    if above := [row for row in rows if row.line == data[0].line - 1]:
        names = [name for name in (above[0].cells[0][1:], *above[0].cells[1:]) if name]
        if len(above[0].cells) == len(data[0].cells):
            names = above[0].cells  # "#" names a column
        if len(names) == len(data[0].cells) and any(map(is_value, data[0].cells)):
            data.insert(0, Row(above[0].line, names))
    if skipped := {row.line for row in rows} - {row.line for row in data}:
        _log.warning("Skipping %d line(s) of comments, which begin with #, from line %d.", len(skipped), min(skipped))
    return data


def _with_row_names(rows: list[Row], lines: list[str]) -> list[Row]:
    """R's write.table begins each row with its name, in quotes, and gives that column no cell in the header."""
    if len(rows) < 3 or not rows[0].filled or not all(line.startswith('"') for line in lines[:3]):
        return rows
    body = [row.cells for row in rows[1:] if row.filled]
    longer = all(len(cells) == len(rows[0].cells) + 1 for cells in body) and any(cells[-1] for cells in body)
    named = longer and len({cells[0] for cells in body}) == len(body) and len(rows[0].cells) > 1
    return [Row(1, ["", *rows[0].cells]), *rows[1:]] if named else rows


def _decoded(request: Request) -> str:
    remedy = f"Name its encoding, such as {argument('encoding', 'cp1252')} or {argument('encoding', 'utf-16')}."
    try:
        text = request.path.read_bytes().decode(request.encoding or "utf-8")
    except UnicodeError as error:
        raise request.problem(f"it is not {request.encoding or 'UTF-8'} text ({error}). {remedy}") from None
    except LookupError:
        raise request.problem(f"there is no text encoding called '{request.encoding}'. {remedy}") from None
    if "\0" in text:
        raise request.problem(f"it holds zero bytes, as UTF-16 does. {remedy}")
    return text.removeprefix("\ufeff")


def _dialect(request: Request, text: str) -> tuple[str, str]:
    lines = [line for line in text[:_SAMPLE_CHARACTERS].splitlines() if line.strip()]
    sample = "\n".join(lines[:-1] if len(text) > _SAMPLE_CHARACTERS and len(lines) > 1 else lines)
    usual = "\t" if request.path.suffix.lower() in (".tsv", ".tab") else ","
    delimiters = (
        [request.delimiter] if request.delimiter else [usual] if usual == "\t" and usual in sample else _DELIMITERS
    )
    found = Detector().detect(sample, delimiters=delimiters) if sample else None
    # Apostrophes count as quotes only where the file has no real ones.
    quote = "'" if found and found.quotechar == "'" and '"' not in text and lines[0].startswith("'") else '"'
    return request.delimiter or (found and found.delimiter) or usual, quote
