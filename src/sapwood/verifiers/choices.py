"""Which option of a multiple-choice question a reply picks. One that picks several ways picks none."""

import re
import string
from collections.abc import Sequence

from sapwood.core.episode import ANSWERED, Score
from sapwood.verifiers.extraction import MAX_ANSWER, TAIL, marked_answers

LETTERS = string.ascii_uppercase

_MARKUP = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\s*\{([^{}]*)\}")
_LEAD = re.compile(
    r"(?:(?:so|thus|therefore),? )?(?:the )?(?:(?:correct|right|best) )?"
    r"(?:options?|choices?)(?: is| are)?:? ",
    re.I,
)
_ONLY_LETTERS = re.compile(r"[(\[]?[A-Z][)\]]?(?:(?:,? and |[ ,;]*)[(\[]?[A-Z][)\]]?)*")
_LEADING_LETTER = re.compile(
    r"\(?([A-Z])(?:[).:]|,? (?=because\b|since\b|is (?:correct|right)\b|[-(]))\s*(.*)"
)
_OTHER_LETTER = re.compile(r"\bor (?:maybe |perhaps )?\(?[A-Z]\b(?!')|(?<!\w)\(?[A-Z][).:](?: |$)")


def choice(reply: str, options: Sequence[str], expected: str | Sequence[str]) -> Score:
    """By its letter, its text or both. "AC" expects both letters, and a list of letters any one."""
    texts = list(map(_plain, options))
    spans = marked_answers(reply) or reply[-TAIL:].splitlines()
    whole = _picked(reply, texts) if len(reply) <= MAX_ANSWER and _plain(reply) in texts else None
    picks = {whole} if whole else {_picked(span[:MAX_ANSWER], texts) for span in spans} - {None}
    if len(picks) != 1:
        return Score(0.0, assertions={ANSWERED: False})

    def meant(letters: str) -> set[str]:
        """Two options with one text are one option."""
        return {options[LETTERS.index(letter)] for letter in letters}

    picked = meant(picks.pop() or "")
    is_right = any(picked == meant(one) for one in ([expected] if isinstance(expected, str) else expected))
    return Score(float(is_right), assertions={ANSWERED: True})


def _picked(span: str, texts: Sequence[str]) -> str | None:
    """The letters that it names, in order."""
    letters = LETTERS[: len(texts)]
    bare = _bare(span)
    if lead := _LEAD.match(bare):
        bare = bare[lead.end() :] if _plain(bare) not in texts else bare
    if len(bare) == 1 and bare.upper() in letters and (bare.isupper() or bare not in texts):
        return bare.upper()
    if bare and texts.count(_plain(bare)) == 1:
        return letters[texts.index(_plain(bare))]
    if re.fullmatch(r"\(?[a-z]\)", bare):
        bare = bare.upper()
    if _ONLY_LETTERS.fullmatch(bare):
        named = sorted(set(re.findall("[A-Z]", bare)))
        return "".join(named) if set(named) <= set(letters) else None
    leading = _LEADING_LETTER.fullmatch(bare)
    if not leading or leading[1] not in letters:
        return None
    rest = _plain(leading[2])
    if rest == texts[letters.index(leading[1])]:
        return leading[1]
    return None if rest in texts or _OTHER_LETTER.search(leading[2]) else leading[1]


def _bare(text: str) -> str:
    words = _MARKUP.sub(r"\1", text).replace("**", "").split()
    return " ".join(words).removesuffix(".").strip("$ ")


def _plain(text: str) -> str:
    return _bare(text).casefold()
