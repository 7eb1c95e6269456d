"""Excel and OpenDocument workbooks."""

import logging
import zipfile
from contextlib import ExitStack
from xml.etree.ElementTree import ParseError

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum
from xlsxwriter.utility import xl_rowcol_to_cell

from widelimit._util.arguments import argument
from widelimit._util.memory import budget, require
from widelimit.data.request import Request
from widelimit.data.tables.layout import names_a_summary
from widelimit.data.tables.notes import Row
from widelimit.data.tables.sheet_markup import SPILL, UNCOMPUTED_TOTAL, Markup, markup_of
from widelimit.data.tables.spellings import NO_VALUE, caseless, cell_text, positions

_log = logging.getLogger(__name__)


def read_rows(request: Request) -> tuple[list[Row], dict[str, str]]:
    """The rows, and a message for each text that stands in for a cell with no value. Only a cell in use is an error."""
    try:
        with request.path.open("rb") as file, ExitStack() as stack:
            archive = stack.enter_context(zipfile.ZipFile(request.path)) if zipfile.is_zipfile(request.path) else None
            size = sum(member.file_size for member in archive.infolist()) if archive else 0
            require(5 * size, budget(None), f"Reading {request.path}", "Use Parquet.")
            workbook = stack.enter_context(CalamineWorkbook.from_filelike(file))
            name = _sheet_name(request, workbook)
            markup = markup_of(archive, name) if archive else Markup({}, [])
            sheet = workbook.get_sheet_by_name(name)
    except (CalamineError, zipfile.BadZipFile, ParseError) as error:
        raise request.problem(f"it cannot be read as a workbook ({error}). Save it again, with no password.") from None
    top, left = sheet.start or (0, 0)
    first = min([left, *(column for _, column in markup.faults)])
    width = max([left + sheet.width, *(column + 1 for _, column in markup.faults)]) - first
    before, after = [""] * (left - first), [""] * (first + width - left - sheet.width)
    rows = {number: [*before, *map(cell_text, row), *after] for number, row in enumerate(sheet.to_python(), top)}
    for row, cells in rows.items():
        if "#SPILL!" in cells:  # as text
            markup.faults.update({(row, first + at): SPILL for at, cell in enumerate(cells) if cell == "#SPILL!"})
    faults = {}
    for (row, column), fault in markup.faults.items():
        rows.setdefault(row, [""] * width)[column - first] = text = f"{NO_VALUE}{xl_rowcol_to_cell(row, column)}>"
        faults[text] = f"the cell {xl_rowcol_to_cell(row, column)} holds {fault}"
    for row in sorted({row for (row, _), fault in markup.faults.items() if fault == UNCOMPUTED_TOTAL}):
        rest = (cell for at, cell in enumerate(rows[row], first) if markup.faults.get((row, at)) != UNCOMPUTED_TOTAL)
        if all(map(names_a_summary, filter(None, rest))):
            _log.warning("Skipping row %d, whose formulas sum up their columns.", row + 1)
            rows[row] = [""] * width
    end = max(rows, default=0)
    for (row, column), (last, _) in sheet.merged_cell_ranges or markup.merged:
        if row in rows and 0 <= (at := column - first) < width:
            for cells in filter(None, map(rows.get, range(row + 1, min(last, end) + 1))):
                cells[at] = rows[row][at] if any(cells) else ""  # a merged cell holds for each row that it spans
    return [Row(number + 1, rows[number]) for number in sorted(rows)], faults


def _sheet_name(request: Request, workbook: CalamineWorkbook) -> str:
    names = workbook.sheet_names
    if request.sheet is not None:
        if (at := positions([request.sheet], names, caseless)[0]) < 0:
            raise request.problem(f"there is no sheet called '{request.sheet}'. It has: {', '.join(names)}.")
        return names[at]
    visible = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible] or names
    sheets = {name: workbook.get_sheet_by_name(name) for name in visible} if len(visible) > 1 else {}
    tables = [name for name, sheet in sheets.items() if min(sheet.height, sheet.width) > 1] or visible[:1]
    if len(tables) > 1:
        raise request.problem(f"several sheets hold a table: {', '.join(tables)}. Choose one with {argument('sheet')}.")
    if sheets:
        _log.info("Reading the sheet '%s'.", tables[0])
    return tables[0]
