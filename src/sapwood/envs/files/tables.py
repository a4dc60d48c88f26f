"""Reads CSV and TSV. Every cell stays text, so 007 is never 7."""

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
_SAMPLED_CHARACTERS = 1_000_000
_DELIMITERS = ",;\t|"
_KEPT_AS_TEXT = re.compile(r'="([^"]*)"')  # how a spreadsheet is told to keep leading zeros

_Row = tuple[str, Sequence[str]]  # its place and its cells


@dataclass(frozen=True)
class _Header:
    """A row that may be the header, under one delimiter. The one with the highest `rank` is."""

    delimiter: str
    start: int  # the index of the first row under it
    cells: Sequence[str]
    rank: tuple[int, ...]

    @property
    def is_padded(self) -> bool:
        """Whether the file has a space after each delimiter."""
        return any(cell != cell.lstrip(" ") for cell in self.cells[1:])


def read_table(path: Path, known: Callable[[str], bool]) -> list[Record]:
    """Find the delimiter and the header, and read the rows below it.

    `known` says whether a name is one of the columns looked for, which tells the header from a title.
    """
    text = read_text(path)
    # The module's default refuses a cell of over 128 KB. The limit is global, so it is never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    headers = []
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text[:_SAMPLED_CHARACTERS]), delimiter=delimiter)
        sample = list(itertools.islice(reader, _SAMPLED_ROWS))
        headers += _possible_headers(sample, delimiter, known)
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
    """Like `read_table`, for cells that are already apart, as a sheet's are."""
    sample = grid[:_SAMPLED_ROWS]
    width = max(map(len, sample))
    padded_rows = [list(row) + [""] * (width - len(row)) for row in sample]
    headers = _possible_headers(padded_rows, "", known)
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
    implied = _implied_names(rows, known)
    if implied:
        return [_Header(delimiter, start=0, cells=implied, rank=(len(implied),))]
    headers = []
    for index, cells in enumerate(rows[:MAX_ROWS_ABOVE_HEADER]):
        names = [cell.strip(' "') for cell in cells if cell.strip()]
        if not names:
            continue
        known_count = sum(map(known, names))
        fits = len(names) > 1 and _fits_rows_below(cells, rows[index + 1 :])
        # The most known names win, then the shape of a header, and then the earliest row.
        rank = (known_count, fits, -index, len(names))
        headers.append(_Header(delimiter, start=index + 1, cells=cells, rank=rank))
    return headers


def _fits_rows_below(cells: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Whether a row has the shape of a header. A title has fewer cells than the rows under it."""
    rows = [row for row in rows if any(row)]
    if 2 * sum(len(row) == len(cells) for row in rows) <= len(rows):
        return False
    columns = sum(bool(cell.strip()) for cell in cells)
    if not cells[0]:  # an index column has no name
        columns += 1
    return columns >= max(sum(map(bool, row)) for row in rows)


def _implied_names(rows: Sequence[Sequence[str]], known: Callable[[str], bool]) -> list[str]:
    """With no header, a row is a question and its answer, as in MGSM. MMLU has options between them."""
    rows = [row for row in rows if any(map(str.strip, row))]
    if not rows or len(set(map(len, rows))) > 1 or any(known(row[0]) for row in rows[:MAX_ROWS_ABOVE_HEADER]):
        return []
    first = rows[0]
    letters = list(string.ascii_uppercase[: max(0, len(first) - 2)])
    if len(first) == 2:
        question, answer = first
        fits = len(question) > MAX_NAME and bool(answer.strip()) and not known(answer)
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
    for name in names:
        if name and names.count(name) > 1:
            raise bad_file(path, f"two columns are named {name}. Rename one.")
    blank = {title: "" for title, name in zip(titles, names, strict=True) if name}
    first_title = next(iter(blank))
    is_padded = header.is_padded
    for place, cells in rows:
        if any(map(str.strip, cells[len(names) :])) or _spills(names, cells):
            raise bad_file(
                path,
                f"{place} has more cells than the header has names. "
                f"Put a cell that holds {header.delimiter!r} in quotes.",
            )
        pairs = zip(titles, cells, strict=False)
        values = {title: _cell(cell, is_padded) for title, cell in pairs if title in blank}
        # Files that were joined repeat their header. The first cell rules that out quickly.
        starts_as_header = values.get(first_title, "").lower() == first_title.lower()
        is_header = starts_as_header and list(map(plain_name, cells)) == names
        if any(map(str.strip, values.values())) and not is_header:
            yield Record(place, blank | values)


def _spills(names: Sequence[str], cells: Sequence[str]) -> bool:
    """Whether a row runs into the nameless columns that a spreadsheet leaves on the right."""
    return not names[-1] and any(
        cell.strip() for name, cell in zip(names[1:], cells[1:], strict=False) if not name
    )


def _cell(text: str, is_padded: bool) -> str:
    if is_padded:
        text = text.strip(" ")
    if not text.startswith('="'):
        return text
    match = _KEPT_AS_TEXT.fullmatch(text)
    return match[1] if match else text
