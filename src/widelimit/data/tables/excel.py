"""Excel and OpenDocument workbooks."""

import logging
import zipfile

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from widelimit.core.memory import budget, require
from widelimit.data.request import Request
from widelimit.data.tables.layout import Row
from widelimit.data.tables.spellings import caseless, cell_text, positions

_log = logging.getLogger(__name__)


def read_rows(request: Request) -> list[Row]:
    try:
        if zipfile.is_zipfile(request.path):
            with zipfile.ZipFile(request.path) as archive:
                size = sum(member.file_size for member in archive.infolist())
            require(5 * size, budget(None), f"Reading {request.path}", "Use Parquet.")
        with request.path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            sheet = workbook.get_sheet_by_name(_sheet_name(request, workbook))
            values = sheet.to_python()
    except (CalamineError, zipfile.BadZipFile) as error:
        raise request.problem(f"it cannot be read as a workbook ({error}). Save it again, with no password.") from None
    top, left = sheet.start or (0, 0)
    for (row, column), (last, _) in sheet.merged_cell_ranges or ():
        if row >= top and 0 <= column - left < sheet.width and row - top < len(values):
            for cells in values[row - top + 1 : last - top + 1]:  # a merged cell holds for each row that it spans
                cells[column - left] = values[row - top][column - left] if any(map(cell_text, cells)) else ""
    return [Row(number, [cell_text(value) for value in row]) for number, row in enumerate(values, top + 1)]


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
        raise request.problem(f"several sheets hold a table: {', '.join(tables)}. Choose one with --sheet (sheet=).")
    if sheets:
        _log.info("Reading the sheet '%s'.", tables[0])
    return tables[0]
