"""The reader of what verl and TRL print, among colour codes, progress bars and notebooks' wrapping."""

import html
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from sapwood.logs.dialects import RawRow
from sapwood.logs.lines import parse_json, read_document, read_lines, read_start
from sapwood.logs.values import lookup, to_count, to_dict, to_finite, to_list, to_text

MAX_PRINTED = 100_000  # characters of one line that are looked at
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_VERL_LINE = re.compile(r"(?<![\w/])step:(\d{1,12})( - .*)")  # step:3 - name:0.5 - other:np.float64(1.0)
# A number, perhaps in quotes or within NumPy's or PyTorch's repr, as in np.float64(0.5).
_NUMBER = r"""(?:np\.\w{1,12}\(|tensor\()?['"]?([-+]?(?:\d+(?:\.\d*)?(?:e[-+]?\d+)?|nan|inf))"""
_VERL_VALUE = re.compile(rf"([^:]+(?::[^:]+)?):{_NUMBER}(?:\)|,[^:]*)?", re.I)
_TRL_VALUE = re.compile(rf"""['"]([^'"{{}}]{{1,200}})['"]: {_NUMBER}""", re.I)
_MAIN_BAR = re.compile(r"\s*\d+%\|[^|]*\|\s*(\d{1,12})/\d+ \[")  # the others have a title


@dataclass(frozen=True)
class _TrlLine:
    bar_step: int | None  # where the progress bar stood
    values: dict[str, str]


def read_console(path: Path, notes: Counter[str]) -> Iterator[RawRow]:
    """Yield the metrics in a console's output. Any other text file simply has none."""
    trl_lines: list[_TrlLine] = []
    bar_step = None
    for printed in _console_lines(path, notes):
        line = _COLOUR.sub("", printed[:MAX_PRINTED])
        bar = _MAIN_BAR.match(line)
        if bar:
            bar_step = int(bar[1])
        verl_line = _VERL_LINE.search(line)
        if verl_line:
            yield int(verl_line[1]), _verl_values(verl_line[2], is_cut=not line.endswith("\n"))
        elif "reward" in line:
            # TRL prints a Python dict.
            values = dict(_TRL_VALUE.findall(line.partition("{")[2].rpartition("}")[0]))
            if values.keys() & {"reward", "eval_reward"}:
                trl_lines.append(_TrlLine(to_count(values.get("step")) or bar_step, values))
    yield from _with_steps(trl_lines, notes)


def _verl_values(text: str, *, is_cut: bool) -> dict[str, str]:
    fields = text.split(" - ")[1:]
    if is_cut:  # the last number may lack digits
        fields.pop()
    matches = [_VERL_VALUE.fullmatch(field.strip()) for field in fields]
    return {match[1]: match[2] for match in matches if match}


def _with_steps(lines: Iterable[_TrlLine], notes: Counter[str]) -> Iterator[RawRow]:
    """Number TRL's lines. It prints no step, so that is the progress bar's."""
    kept: list[_TrlLine] = []
    for line in lines:
        if "reward" in line.values:
            while kept and _is_restart(kept[-1], line):
                kept.pop()
            kept.append(line)
        elif kept:  # an evaluation belongs to the line before it
            kept[-1].values.update(line.values)
    steps = [line.bar_step or 0 for line in kept]
    if any(earlier >= later for earlier, later in itertools.pairwise([0, *steps])):
        notes["No progress bar gives the steps, so they count the printed lines"] += 1
        steps = list(range(1, len(kept) + 1))
    return zip(steps, (line.values for line in kept), strict=True)


def _is_restart(earlier: _TrlLine, later: _TrlLine) -> bool:
    # Epochs are rounded, and bars can lag: neither alone tells a restart.
    earlier_epoch = to_finite(earlier.values.get("epoch")) or 0
    later_epoch = to_finite(later.values.get("epoch")) or 0
    if earlier_epoch != later_epoch:
        return earlier_epoch > later_epoch
    if earlier.bar_step is None or later.bar_step is None:
        return False
    return earlier.bar_step >= later.bar_step


def _console_lines(path: Path, notes: Counter[str]) -> Iterator[str]:
    """Yield the printed lines of a plain file, a Kaggle log or a notebook."""
    start = read_start(path)
    if re.match(r'\s*\[\s*\{\s*"stream_name"', start):  # Kaggle's: a list, with an entry on each line
        for line in read_lines(path, notes):
            entry = parse_json(line.strip().strip("[],"))
            yield from _split_lines(lookup(entry, "data"))
    elif re.match(r'\s*\{\s*"(cells|metadata|nbformat)"', start):
        for cell in to_list(lookup(read_document(path, notes), "cells")):
            for output in map(to_dict, to_list(lookup(cell, "outputs"))):
                yield from _split_lines(output.get("text"))
                yield from _table_rows(to_text(lookup(output.get("data"), "text/html")))
    else:
        yield from read_lines(path, notes)


def _split_lines(printed: object) -> Iterator[str]:
    return (f"{line}\n" for line in to_text(printed).splitlines())


def _table_rows(markup: str) -> Iterator[str]:
    """Turn the table that TRL shows in a notebook into the lines that it would have printed."""
    rows = [re.findall(r"<t[hd]\b[^<>]*>([^<]*)", row) for row in markup.split("<tr")[1:]]
    if not rows:
        return
    names = [html.unescape(name).lower().replace(" / ", "/").replace(" ", "_") for name in rows[0]]
    for row in rows[1:]:
        yield f"{dict(zip(names, row, strict=False))}\n"
