"""Reads Excel workbooks. As in a CSV file, every cell is text: what the sheet shows, with no digit lost."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from sapwood.core.errors import InputError, suggest
from sapwood.envs.datasets.splits import SPLIT_NAMES
from sapwood.envs.files.rows import MAX_BYTES, Record, bad_file, plain_name, too_large
from sapwood.envs.files.tables import MAX_ROWS_ABOVE_HEADER, read_grid

MAX_CELLS = 20_000_000
_SOURCE = re.compile(r"(?P<file>.*\.xls[xm])(?::(?P<sheet>[^:/\\]+))?", re.I | re.S)

Grid = list[list[str]]


def names_a_workbook(source: str) -> bool:
    return bool(_SOURCE.fullmatch(source))


def read_workbook(source: str, known: Callable[[str], bool]) -> list[Record]:
    """Read `FILE.xlsx`, or `FILE.xlsx:SHEET`. `known` is as for `read_table`."""
    parts = _SOURCE.fullmatch(source)
    assert parts
    path = Path(parts["file"]).expanduser()
    grids = _grids(path, parts["sheet"])
    if len(grids) > 1:  # leave out such sheets as one of notes
        grids = {name: grid for name, grid in grids.items() if _has_header(grid, known)} or grids
    are_splits = len(grids) > 1 and all(plain_name(name) in SPLIT_NAMES for name in grids)
    if len(grids) > 1 and not are_splits:
        first, second, *_ = grids
        raise bad_file(
            path,
            f"the tasks may be in any of the sheets {', '.join(grids)}. "
            f"Name one, as in {path.name}:{first} or {path.name}:{second}.",
        )
    records = []
    for name, grid in grids.items():
        for record in read_grid(path, grid, known):
            if are_splits:
                record = Record(f"{name} {record.place}", {**record.values, "split": name})
            records.append(record)
    return records


def _has_header(grid: Grid, known: Callable[[str], bool]) -> bool:
    rows = [row for row in grid[:MAX_ROWS_ABOVE_HEADER] if sum(map(bool, row)) > 1]
    return any(known(cell) for row in rows for cell in row)


def _grids(path: Path, sheet: str | None) -> Mapping[str, Grid]:
    """The named sheet, or else all that are visible and not empty."""
    import openpyxl  # slow to import

    if not path.is_file():
        raise bad_file(path, "there is no such file.")
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise too_large(path)
        # Its warnings are about styles and extensions, which are not read.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            if sheet is not None and sheet not in book.sheetnames:
                raise bad_file(path, f"it has no sheet {sheet}. {suggest(sheet, book.sheetnames)}")
            visible = [worksheet for worksheet in book.worksheets if worksheet.sheet_state == "visible"]
            chosen = [book[sheet]] if sheet else visible
            grids = {worksheet.title: list(_rows(path, worksheet)) for worksheet in chosen}
    except InputError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each have their own
        raise bad_file(path, f"cannot be read as a workbook ({error}). Save it as .xlsx again.") from None
    return {name: grid for name, grid in grids.items() if any(map(any, grid))}


def _rows(path: Path, sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # some programs state a wrong size, and rows beyond it would be lost
    cells = 0
    for row in sheet.iter_rows():
        cells += len(row) + 1  # an empty row counts too
        if cells > MAX_CELLS:
            raise bad_file(path, f"a sheet may have {MAX_CELLS:,} cells. Use a part of it.")
        yield list(map(_text, row))


def _text(cell: Any) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":  # such as #DIV/0!
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format or "")
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(value).replace("_x000D_", "").replace("\r\n", "\n")


def _number(value: float, number_format: str) -> str:
    """A number with the percent sign or the zeros that its format shows, but never rounded."""
    number = Decimal(str(value) if isinstance(value, int) else f"{value:.15g}")  # Excel's own precision
    if number_format.endswith("%"):
        return f"{(number * 100).normalize():f}%"
    text = f"{number:f}"
    zeros = re.fullmatch(r"(0+)(?:\.(0+))?", number_format)
    if not zeros:
        return text
    whole, _, fraction = text.partition(".")
    whole = whole.zfill(len(zeros[1]))
    fraction = fraction.ljust(len(zeros[2] or ""), "0")
    return f"{whole}.{fraction}".removesuffix(".")
