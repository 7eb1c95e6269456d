"""CSV and TSV files."""

import csv
import io

from clevercsv import Detector

from widelimit.core.memory import budget, require
from widelimit.data.request import Request
from widelimit.data.tables.layout import Row

_DELIMITERS = [",", ";", "\t", "|"]
_SAMPLE_CHARACTERS = 20_000
_BYTES_IN_MEMORY = 25  # for each byte of a file, as cells of text


def read_rows(request: Request) -> tuple[list[Row], str]:
    """The rows, and the delimiter."""
    require(_BYTES_IN_MEMORY * request.path.stat().st_size, budget(None), f"Reading {request.path}", "Use Parquet.")
    text = _decoded(request)
    delimiter, quote = _dialect(request, text)
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True
    )
    rows, line = [], 1
    try:
        for cells in reader:
            rows.append(Row(line, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    except csv.Error as error:
        raise request.problem(
            f"line {line} cannot be split into fields ({error}). Close its quotes, and double any quote inside them."
        ) from None
    return rows, delimiter


def _decoded(request: Request) -> str:
    remedy = "Name its encoding, such as --encoding cp1252 or --encoding utf-16 (encoding= in Python)."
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
