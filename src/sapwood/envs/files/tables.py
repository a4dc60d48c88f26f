"""CSV and TSV. Every cell stays text, so 007 is never 7."""

import csv
import io
import itertools
import re
import string
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sapwood.envs.files.rows import MAX_BYTES, Record, bad_file, plain_name, read_text

MAX_ROWS_ABOVE_HEADER = 20
MAX_NAME = 40  # characters: a longer first cell is a question, and no column's name
_SAMPLED_ROWS = 5 * MAX_ROWS_ABOVE_HEADER
_DELIMITERS = ",;\t|"
_KEPT_AS_TEXT = re.compile(r'="([^"]*)"')  # how a spreadsheet is told to keep leading zeros

_Row = tuple[str, Sequence[str]]  # its place and its cells


@dataclass(frozen=True)
class _Header:
    delimiter: str
    start: int  # the index of the first row under it
    cells: Sequence[str]
    rank: tuple[int, ...]

    @property
    def is_padded(self) -> bool:
        return any(cell != cell.lstrip(" ") for cell in self.cells[1:])


def read_table(path: Path, known: Callable[[str], bool]) -> list[Record]:
    """`known` says whether a name is one of the columns looked for, which tells the header from a title."""
    text = read_text(path)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    headers = []
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text[:1_000_000]), delimiter=delimiter)
        headers += _possible_headers(list(itertools.islice(reader, _SAMPLED_ROWS)), delimiter, known)
    if not headers:
        return []
    header = max(headers, key=lambda header: header.rank)
    try:
        return list(_records(path, _rows(text, header, quoted=True), header))
    except csv.Error as error:
        if header.delimiter == "\t":  # many programs write TSV with no quoting, and quotes are then text
            return list(_records(path, _rows(text, header, quoted=False), header))
        raise bad_file(path, f"{error}. Put the whole cell in quotes, and double any quote in it.") from None


def read_grid(path: Path, grid: Sequence[Sequence[str]], known: Callable[[str], bool]) -> list[Record]:
    """Of cells that are already apart, as a sheet's are."""
    sample = grid[:_SAMPLED_ROWS]
    width = max(map(len, sample))
    headers = _possible_headers([[*row, *[""] * (width - len(row))] for row in sample], "", known)
    if not headers:
        return []
    header = max(headers, key=lambda header: header.rank)
    # No cell of a sheet spills into the next, so one without a header is a note beside the table.
    named = [index for index, name in enumerate(header.cells) if name.strip()]
    rows = (
        (f"row {number}", [row[index] if index < len(row) else "" for index in named])
        for number, row in enumerate(grid, 1)
    )
    narrowed = _Header("", header.start, [header.cells[index].strip() for index in named], header.rank)
    return list(_records(path, rows, narrowed))


def _possible_headers(
    rows: Sequence[Sequence[str]], delimiter: str, known: Callable[[str], bool]
) -> list[_Header]:
    if names := _implied_names(rows, known):
        return [_Header(delimiter, 0, names, (len(names),))]
    headers = []
    for index, cells in enumerate(rows[:MAX_ROWS_ABOVE_HEADER]):
        if names := [cell.strip(' "') for cell in cells if cell.strip()]:
            below = [row for row in rows[index + 1 :] if any(row)]
            fitting = sum(len(row) == len(cells) for row in below) * 2 > len(below)
            widest = max((sum(map(bool, row)) for row in below), default=0)
            # A title has fewer cells than the rows under it; an index column has no name.
            full = len(names) + (not cells[0]) >= widest
            rank = (sum(map(known, names)), fitting and full and len(names) > 1, -index, len(names))
            headers.append(_Header(delimiter, index + 1, cells, rank))
    return headers


def _implied_names(rows: Sequence[Sequence[str]], known: Callable[[str], bool]) -> list[str]:
    """With no header, a row is a question and its answer, as in MGSM. MMLU has options between them."""
    rows = [row for row in rows if any(map(str.strip, row))]
    if not rows or len(set(map(len, rows))) > 1 or any(known(row[0]) for row in rows[:MAX_ROWS_ABOVE_HEADER]):
        return []
    first, letters = rows[0], list(string.ascii_uppercase[: max(0, len(rows[0]) - 2)])
    if len(first) == 2:
        fits = len(first[0]) > MAX_NAME and bool(first[1].strip()) and not known(first[1])
    else:
        are_letters = all(row[-1].strip() in letters for row in rows)
        fits = len(letters) > 1 and are_letters and any(len(row[0].split()) > 1 for row in rows)
    return ["question", *letters, "answer"] if fits else []


def _rows(text: str, header: _Header, *, quoted: bool) -> Iterator[_Row]:
    reader = csv.reader(
        io.StringIO(text),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=header.is_padded,
        strict=True,
    )
    line = 1
    try:
        for cells in reader:
            yield f"line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"the row at line {line} has a stray quote ({error})") from None


def _records(path: Path, rows: Iterable[_Row], header: _Header) -> Iterator[Record]:
    rows = iter(rows)
    above = [cells for _, cells in itertools.islice(rows, header.start)]
    # Only `rows` has read the header with its padding and its quotes.
    titles = [cell.strip() for cell in (above[-1] if above else header.cells)]
    names = list(map(plain_name, titles))
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise bad_file(path, f"two columns are named {twice}. Rename one.")
    blank = {title: "" for title, name in zip(titles, names, strict=True) if name}
    first, padded = next(iter(blank)), header.is_padded
    for place, cells in rows:
        if any(map(str.strip, cells[len(names) :])) or _spills(names, cells):
            raise bad_file(
                path,
                f"{place} has more cells than the header has names. "
                f"Put a cell that holds {header.delimiter!r} in quotes.",
            )
        values = {t: _cell(cell, padded) for t, cell in zip(titles, cells, strict=False) if t in blank}
        is_header = values.get(first, "").lower() == first.lower() and list(map(plain_name, cells)) == names
        if any(map(str.strip, values.values())) and not is_header:
            yield Record(place, blank | values)


def _spills(names: Sequence[str], cells: Sequence[str]) -> bool:
    """Into the nameless columns that a spreadsheet leaves on the right."""
    return not names[-1] and any(
        cell.strip() for name, cell in zip(names[1:], cells[1:], strict=False) if not name
    )


def _cell(text: str, padded: bool) -> str:
    text = text.strip(" ") if padded else text
    return match[1] if text.startswith('="') and (match := _KEPT_AS_TEXT.fullmatch(text)) else text
