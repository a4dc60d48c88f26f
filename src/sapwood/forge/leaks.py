"""Looking for a copy of an answer in whatever a solver can read: code, comments, docstrings and data."""

import keyword
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from sapwood.forge.units import Unit, body_of

RUN = 6  # tokens
COPIED_SHARE = 0.7
MIN_SHAPE = 20  # tokens; shorter code has the same shape by chance
_TOKEN = re.compile(r"\w+|[^\w\s#'\"]")
_PROMPT = re.compile(r"^\s*(>>>|\.\.\.) ", re.M)
_COMMENT = re.compile(r"(^|\s)#.*", re.M)


@dataclass(frozen=True)
class Print:
    """Of a text: its runs of tokens, and its shape, which renaming variables does not change."""

    runs: Counter[int]  # by hash, to save memory
    shape: str

    @classmethod
    def of(cls, text: str) -> "Print":
        tokens = _TOKEN.findall(_PROMPT.sub("", text))
        bare = _TOKEN.findall(_COMMENT.sub("", text))
        shape = [
            "_"
            if token.isidentifier() and before != "." and after != "(" and not keyword.iskeyword(token)
            else token
            for before, token, after in zip(["", *bare], bare, [*bare[1:], ""], strict=False)
        ]
        runs = zip(*(tokens[n:] for n in range(RUN)), strict=False)
        return cls(Counter(map(hash, runs)), f" {' '.join(shape)} ")

    def share_in(self, other: "Print", less: "Print | None" = None) -> float:
        own = less.runs if less else Counter()
        return sum(other.runs[run] > own[run] for run in self.runs) / max(1, len(self.runs))


def code_print(unit: Unit) -> Print:
    """Without comments, which a copy may well lack."""
    bodies = [(body_of(one) or one.body)[0].lineno - 1 for one in unit.definitions]
    ends = [one.end_lineno for one in unit.definitions]
    code = "".join(line for a, b in zip(bodies, ends, strict=True) for line in unit.module.lines[a:b])
    return Print.of(_COMMENT.sub("", code))


class Corpus:
    def __init__(self, texts: Mapping[str, str]) -> None:
        self._prints = {path: Print.of(text) for path, text in texts.items()}

    def copy_of(self, unit: Unit) -> str | None:
        """The file that would still show the answer."""
        code, removed = code_print(unit), Print.of(unit.answer)
        for path, other in self._prints.items():
            is_home = path == unit.module.path
            shapes = other.shape.count(code.shape) - (is_home and code.shape in removed.shape)
            if code.share_in(other, removed if is_home else None) >= COPIED_SHARE or (
                shapes > 0 and code.shape.count(" ") > MIN_SHAPE
            ):
                return path
        return None
