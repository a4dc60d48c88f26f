"""CSV and TSV. Every cell stays text, so 007 is never 7."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sapwood.envs.files.rows import MAX_BYTES, Record, bad_file, plain_name, read_text

MAX_ROWS_ABOVE_HEADER = 20
_DELIMITERS = ",;\t|"
_KEPT_AS_TEXT = re.compile(r'="([^"]*)"')  # how a spreadsheet is told to keep leading zeros


@dataclass(frozen=True)
class _Header:
    delimiter: str
    row: int
    cells: Sequence[str]
    rank: tuple[int, ...]


def read_table(path: Path, known: Callable[[str], bool]) -> list[Record]:
    """`known` says whether a name is one of the columns looked for, which tells the header from a title."""
    text = read_text(path)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    if not (headers := [header for d in _DELIMITERS for header in _possible_headers(text, d, known)]):
        return []
    header = max(headers, key=lambda header: header.rank)
    try:
        return list(_records(path, text, header, quoted=True))
    except csv.Error as error:
        if header.delimiter == "\t":  # many programs write TSV with no quoting, and quotes are then text
            return list(_records(path, text, header, quoted=False))
        raise bad_file(path, f"{error}. Put the whole cell in quotes, and double any quote in it.") from None


def _possible_headers(text: str, delimiter: str, known: Callable[[str], bool]) -> Iterator[_Header]:
    reader = csv.reader(io.StringIO(text[:1_000_000]), delimiter=delimiter)
    rows = list(itertools.islice(reader, 5 * MAX_ROWS_ABOVE_HEADER))
    for index, cells in enumerate(rows[:MAX_ROWS_ABOVE_HEADER]):
        if names := [cell.strip(' "') for cell in cells if cell.strip()]:
            below = [row for row in rows[index + 1 :] if any(row)]
            fitting = sum(len(row) == len(cells) for row in below) * 2 > len(below)
            widest = max((sum(map(bool, row)) for row in below), default=0)
            # A title has fewer cells than the rows under it; an index column has no name.
            full = len(names) + (not cells[0]) >= widest
            rank = (sum(map(known, names)), fitting and full and len(names) > 1, -index, len(names))
            yield _Header(delimiter, index, cells, rank)


def _records(path: Path, text: str, header: _Header, *, quoted: bool) -> Iterator[Record]:
    padded = any(cell != cell.lstrip(" ") for cell in header.cells[1:])
    reader = csv.reader(
        io.StringIO(text),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=padded,
        strict=True,
    )
    line = 1
    try:
        names = [plain_name(cell) for cell in next(itertools.islice(reader, header.row, None))]
        if twice := next((name for name in names if name and names.count(name) > 1), None):
            raise bad_file(path, f"two columns are named {twice}. Rename one.")
        line, first = reader.line_num + 1, next(filter(None, names))
        for cells in reader:
            place, line = f"line {line}", reader.line_num + 1
            if any(map(str.strip, cells[len(names) :])) or _spills(names, cells):
                raise bad_file(
                    path,
                    f"{place} has more cells than the header has names. "
                    f"Put a cell that holds {header.delimiter!r} in quotes.",
                )
            values = {name: _cell(cell, padded) for name, cell in zip(names, cells, strict=False) if name}
            is_header = values.get(first, "").lower() == first and list(map(plain_name, cells)) == names
            if any(map(str.strip, values.values())) and not is_header:
                yield Record(place, dict.fromkeys(filter(None, names), "") | values)
    except csv.Error as error:
        raise csv.Error(f"the row at line {line} has a stray quote ({error})") from None


def _spills(names: Sequence[str], cells: Sequence[str]) -> bool:
    """Into the nameless columns that a spreadsheet leaves on the right."""
    return not names[-1] and any(
        cell.strip() for name, cell in zip(names[1:], cells[1:], strict=False) if not name
    )


def _cell(text: str, padded: bool) -> str:
    text = text.strip(" ") if padded else text
    return match[1] if text.startswith('="') and (match := _KEPT_AS_TEXT.fullmatch(text)) else text
