"""Looking for a copy of an answer in whatever a solver can read: code, comments, docstrings and data."""

import keyword
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from sapwood.forge.units import Unit, body_of

NGRAM_TOKENS = 6
COPIED_SHARE = 0.7  # of an answer's n-grams, in one file
MIN_SHAPE_TOKENS = 20  # shorter code has the same shape by chance

_TOKEN = re.compile(r"\w+|[^\w\s#'\"]")
_DOCTEST_PROMPT = re.compile(r"^\s*(>>>|\.\.\.) ", re.M)
_COMMENT = re.compile(r"(^|\s)#.*", re.M)


@dataclass(frozen=True)
class Fingerprint:
    """A text's n-grams of tokens, and its shape, which renaming variables does not change."""

    ngrams: Counter[int]  # by hash, to save memory
    shape: str

    @classmethod
    def of(cls, text: str) -> "Fingerprint":
        tokens = _TOKEN.findall(_DOCTEST_PROMPT.sub("", text))
        ngrams = zip(*(tokens[offset:] for offset in range(NGRAM_TOKENS)), strict=False)
        return cls(Counter(map(hash, ngrams)), _shape(text))

    def share_in(self, other: "Fingerprint", without: "Fingerprint | None" = None) -> float:
        """Return the share of these n-grams that `other` still has once `without` is taken out of it."""
        removed = without.ngrams if without else Counter()
        shared = [ngram for ngram in self.ngrams if other.ngrams[ngram] > removed[ngram]]
        return len(shared) / max(1, len(self.ngrams))


def code_fingerprint(unit: Unit) -> Fingerprint:
    """Return the fingerprint of a unit's bodies without their comments, which a copy may well lack."""
    lines = []
    for definition in unit.definitions:
        first_statement = (body_of(definition) or definition.body)[0]
        lines += unit.module.lines[first_statement.lineno - 1 : definition.end_lineno]
    return Fingerprint.of(_COMMENT.sub("", "".join(lines)))


class Corpus:
    """The texts that a solver can read, by path."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self._fingerprints = {path: Fingerprint.of(text) for path, text in texts.items()}

    def find_copy(self, unit: Unit) -> str | None:
        """Return the path of a file that would still show the answer once the unit is a stub."""
        code = code_fingerprint(unit)
        answer = Fingerprint.of(unit.answer)
        has_distinctive_shape = code.shape.count(" ") > MIN_SHAPE_TOKENS
        for path, file in self._fingerprints.items():
            # The unit's own file holds the answer once, and the stub removes that.
            removed = answer if path == unit.module.path else None
            same_shapes = file.shape.count(code.shape)
            if removed and code.shape in removed.shape:
                same_shapes -= 1
            if code.share_in(file, removed) >= COPIED_SHARE or (has_distinctive_shape and same_shapes > 0):
                return path
        return None


def _shape(text: str) -> str:
    """Join a text's tokens, with "_" for each variable. Attributes and called functions keep their names."""
    tokens = _TOKEN.findall(_COMMENT.sub("", text))
    shape = []
    for before, token, after in zip(["", *tokens], tokens, [*tokens[1:], ""], strict=False):
        is_variable = token.isidentifier() and before != "." and after != "(" and not keyword.iskeyword(token)
        shape.append("_" if is_variable else token)
    return f" {' '.join(shape)} "
