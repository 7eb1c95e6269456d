"""Excel and OpenDocument workbooks."""

import io
import logging
import posixpath
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TypeAlias
from xml.etree.ElementTree import Element, ParseError, fromstring, iterparse

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum
from xlsxwriter.utility import xl_cell_to_rowcol, xl_col_to_name, xl_rowcol_to_cell

from widelimit._util.arguments import argument
from widelimit.data.request import Request
from widelimit.data.tables.layout import Row, names_a_summary
from widelimit.data.tables.spellings import NO_VALUE, caseless, cell_text, positions

_log = logging.getLogger(__name__)
Cell: TypeAlias = tuple[int, int]  # row and column, from 0
Faults: TypeAlias = dict[Cell, str]  # what each cell with no value holds, and the remedy
Merged: TypeAlias = list[tuple[Cell, Cell]]  # the first and last cells

_UNCOMPUTED = "a formula with no stored value. Open the workbook in a spreadsheet program, recalculate it and save it."
_UNCOMPUTED_TOTAL = f"a total, {_UNCOMPUTED}"
_SPILL = "#SPILL!, as its formula has no room for its results. Clear the cells in its way."
_UNFINISHED = {"#CALC!", "#BLOCKED!", "#BUSY!", "#CONNECT!", "#FIELD!", "#GETTING_DATA", "#PYTHON!", "#UNKNOWN!"}
_DAMAGE = (CalamineError, zipfile.BadZipFile, ParseError)


def read_rows(request: Request) -> tuple[list[Row], dict[str, str]]:
    """The rows, and a message for each text that stands in for a cell with no value. Only a cell in use is an error."""
    damage = request.explained("it cannot be read as a workbook", "Save it again, with no password.", *_DAMAGE)
    with damage, request.path.open("rb") as file, ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(request.path)) if zipfile.is_zipfile(request.path) else None
        size = sum(member.file_size for member in archive.infolist()) if archive else 0
        request.require_memory(5 * size, "Use Parquet.")
        workbook = stack.enter_context(CalamineWorkbook.from_filelike(file))
        name = _sheet_name(request, workbook)
        faults, merged = _markup(archive, name) if archive else ({}, None)
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=merged is None)
    top, left = sheet.start or (0, 0)
    first = min([left, *(column for _, column in faults)])
    width = max([left + sheet.width, *(column + 1 for _, column in faults)]) - first
    before, after = [""] * (left - first), [""] * (first + width - left - sheet.width)
    rows = {number: [*before, *map(cell_text, row), *after] for number, row in enumerate(sheet.to_python(), top)}
    for row, cells in rows.items():
        if "#SPILL!" in cells:  # as text
            faults.update({(row, first + at): _SPILL for at, cell in enumerate(cells) if cell == "#SPILL!"})
    messages = {}
    for (row, column), fault in faults.items():
        rows.setdefault(row, [""] * width)[column - first] = text = f"{NO_VALUE}{xl_rowcol_to_cell(row, column)}>"
        messages[text] = f"the cell {xl_rowcol_to_cell(row, column)} holds {fault}"
    for row in sorted({row for (row, _), fault in faults.items() if fault == _UNCOMPUTED_TOTAL}):
        rest = (cell for at, cell in enumerate(rows[row], first) if faults.get((row, at)) != _UNCOMPUTED_TOTAL)
        if all(map(names_a_summary, filter(None, rest))):
            _log.warning("Skipping row %d, whose formulas sum up their columns.", row + 1)
            rows[row] = [""] * width
    end = max(rows, default=0)
    for (row, column), (last, _) in sheet.merged_cell_ranges if merged is None else merged:
        if row in rows and 0 <= (at := column - first) < width:
            for cells in filter(None, map(rows.get, range(row + 1, min(last, end) + 1))):
                cells[at] = rows[row][at] if any(cells) else ""  # a merged cell holds for each row that it spans
    return [Row(number + 1, rows[number]) for number in sorted(rows)], messages


def _sheet_name(request: Request, workbook: CalamineWorkbook) -> str:
    names = workbook.sheet_names
    if request.sheet is not None:
        if (at := positions([request.sheet], names, caseless)[0]) < 0:
            raise request.problem(f"there is no sheet called '{request.sheet}'. It has: {', '.join(names)}.")
        return names[at]
    visible = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible] or names
    sheets = {name: workbook.get_sheet_by_name(name, load_merged_cells=False) for name in visible if visible[1:]}
    tables = [name for name, sheet in sheets.items() if min(sheet.height, sheet.width) > 1] or visible[:1]
    if len(tables) > 1:
        raise request.problem(f"several sheets hold a table: {', '.join(tables)}. Choose one with {argument('sheet')}.")
    if sheets:
        _log.info("Reading the sheet '%s'.", tables[0])
    return tables[0]


def _markup(archive: zipfile.ZipFile, sheet: str) -> tuple[Faults, Merged | None]:
    """What calamine leaves out of a sheet: the cells that lack a value, and OpenDocument's merged cells."""
    if "content.xml" in (parts := archive.namelist()):
        return _open_document(archive, sheet)
    return _excel_faults(archive, sheet) if "xl/workbook.xml" in parts else {}, None


def _attributes(element: Element) -> dict[str, str]:
    """Without their namespaces."""
    return {name.rpartition("}")[2]: value for name, value in element.items()}


def _uncomputed(formula: str, column: int) -> str:
    end = rf"\[?\.?\$?{xl_col_to_name(column)}\$?\d+\]?"
    total = re.fullmatch(rf"(of:=)?(SUM\(|AVERAGE\(|SUBTOTAL\(\d+[,;] ?){end}:{end}\)", formula, re.IGNORECASE)
    return _UNCOMPUTED_TOTAL if total else _UNCOMPUTED


def _excel_faults(archive: zipfile.ZipFile, sheet: str) -> Faults:
    workbook, links = (fromstring(archive.read(f"xl/{part}")) for part in ("workbook.xml", "_rels/workbook.xml.rels"))
    link = next(_attributes(one)["id"] for one in workbook.iterfind(".//{*}sheet") if one.get("name") == sheet)
    part = posixpath.normpath(
        posixpath.join("/xl", next(one.attrib["Target"] for one in links if one.get("Id") == link))
    )
    faults: Faults = {}
    zeros, computed = {}, set()
    for cell, element in _formulas_and_errors(archive, part[1:]):
        value, kind = element.findtext("{*}v"), element.get("t")
        if value == "#SPILL!":
            faults[cell] = _SPILL
        elif value in _UNFINISHED or (kind == "e" and element.get("vm")):  # Excel stores its newer errors as #VALUE!
            faults[cell] = (
                f"{value if value in _UNFINISHED else '#SPILL!, #CALC! or a picture'}, not a value. Correct it."
            )
        elif (value is None and kind != "inlineStr") or (value == "" and kind != "str"):
            faults[cell] = _uncomputed(element.findtext("{*}f", ""), cell[1])
        elif value == "0" and kind in (None, "n"):
            zeros[cell] = element.findtext("{*}f", "")
        else:
            computed.add(cell[1])
    # XlsxWriter stores 0 for each formula, and asks whoever opens the workbook to calculate them.
    if any(one.get("fullCalcOnLoad") in ("1", "true") for one in workbook.iterfind("{*}calcPr")):
        faults |= {cell: _uncomputed(formula, cell[1]) for cell, formula in zeros.items() if cell[1] not in computed}
    return faults


def _formulas_and_errors(archive: zipfile.ZipFile, part: str) -> Iterator[tuple[Cell, Element]]:
    content = archive.read(next(name for name in archive.namelist() if name.lower() == part.lower()))
    if not re.search(rb"""[<:]f[ />]|t=["']e["']""", content):  # a search takes a fraction of the time of parsing
        return
    row = -1
    for _, element in iterparse(io.BytesIO(content)):
        if element.tag.endswith("}row"):
            row, column = int(element.get("r", row + 2)) - 1, -1
            for cell in element:
                column = xl_cell_to_rowcol(name)[1] if (name := cell.get("r")) else column + 1
                if cell.get("t") == "e" or any(child.tag.endswith("}f") for child in cell):
                    yield (row, column), cell
            element.clear()


def _open_document(archive: zipfile.ZipFile, sheet: str) -> tuple[Faults, Merged]:
    faults: Faults = {}
    merged: Merged = []
    row = 0
    for cells in _open_document_rows(archive, sheet):
        column = 0
        for cell in cells:
            facts = _attributes(cell)
            if (rows := int(facts.get("number-rows-spanned", 1))) > 1:
                merged.append(((row, column), (row + rows - 1, column)))
            if "formula" in facts and "".join(cell.itertext()).strip() == "#SPILL!":
                faults[row, column] = _SPILL
            elif "formula" in facts and not len(cell) and not any(name.endswith("value") for name in facts):
                faults[row, column] = _uncomputed(facts["formula"], column)
            column += int(facts.get("number-columns-repeated", 1))
        row += int(_attributes(cells).get("number-rows-repeated", 1))
    return faults, merged


def _open_document_rows(archive: zipfile.ZipFile, sheet: str) -> Iterator[Element]:
    wanted = False
    with archive.open("content.xml") as file:
        for event, element in iterparse(file, ("start", "end")):
            if element.tag.endswith("}table"):
                if wanted:
                    return
                wanted = event == "start" and _attributes(element).get("name") == sheet
            elif event == "end" and element.tag.endswith("}table-row"):
                if wanted:
                    yield element
                element.clear()
