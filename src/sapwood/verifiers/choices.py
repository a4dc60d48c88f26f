"""Scoring a reply to a multiple-choice question. A reply that picks in several ways picks nothing."""

import re
import string
from collections.abc import Sequence

from sapwood.core.episode import ANSWERED, Score
from sapwood.verifiers.extraction import MAX_ANSWER, TAIL, marked_answers

LETTERS = string.ascii_uppercase

_MARKUP = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\s*\{([^{}]*)\}")
# Words before a pick, as in "So the correct option is B".
_LEAD = re.compile(
    r"(?:(?:so|thus|therefore),? )?(?:the )?(?:(?:correct|right|best) )?"
    r"(?:options?|choices?)(?: is| are)?:? ",
    re.I,
)
_ONLY_LETTERS = re.compile(r"[(\[]?[A-Z][)\]]?(?:(?:,? and |[ ,;]*)[(\[]?[A-Z][)\]]?)*")
# A letter with more after it, as in "B) plum" and "B, because it is ripe".
_LEADING_LETTER = re.compile(
    r"\(?([A-Z])(?:[).:]|,? (?=because\b|since\b|is (?:correct|right)\b|[-(]))\s*(.*)"
)
# A second pick within that rest, as in "or maybe C".
_OTHER_LETTER = re.compile(r"\bor (?:maybe |perhaps )?\(?[A-Z]\b(?!')|(?<!\w)\(?[A-Z][).:](?: |$)")


def choice(reply: str, options: Sequence[str], expected: str | Sequence[str]) -> Score:
    """Score the option that a reply picks by its letter, its text or both.

    An `expected` of "AC" asks for both letters, and a list of letters for any one of them.
    """
    texts = [_plain(option) for option in options]
    picks = _picks(reply, texts)
    if len(picks) != 1:
        return Score(0.0, assertions={ANSWERED: False})

    # Texts are compared, and not letters, since two options with the same text are one option.
    def options_of(letters: str) -> set[str]:
        return {options[LETTERS.index(letter)] for letter in letters}

    picked = options_of(picks.pop())
    right_answers = [expected] if isinstance(expected, str) else expected
    is_right = any(picked == options_of(letters) for letters in right_answers)
    return Score(float(is_right), assertions={ANSWERED: True})


def _picks(reply: str, texts: Sequence[str]) -> set[str]:
    """Return each distinct pick in the reply, as its letters."""
    # A reply that is just an option's text is read whole, since that text may hold a marker or a line break.
    if len(reply) <= MAX_ANSWER and _plain(reply) in texts:
        letters = _letters_in(reply, texts)
        if letters:
            return {letters}
    spans = marked_answers(reply) or reply[-TAIL:].splitlines()
    picks = [_letters_in(span[:MAX_ANSWER], texts) for span in spans]
    return {letters for letters in picks if letters is not None}


def _letters_in(span: str, texts: Sequence[str]) -> str | None:
    """Return the letters of the options that a span picks, in order."""
    letters = LETTERS[: len(texts)]
    bare = _bare(span)
    lead = _LEAD.match(bare)
    if lead and _plain(bare) not in texts:
        bare = bare[lead.end() :]

    # One letter. A small one may instead be the text of an option.
    if len(bare) == 1 and bare.upper() in letters and (bare.isupper() or bare not in texts):
        return bare.upper()
    # The text of an option.
    if bare and texts.count(_plain(bare)) == 1:
        return letters[texts.index(_plain(bare))]
    # Letters alone, as in "(b)" or "A and C".
    if re.fullmatch(r"\(?[a-z]\)", bare):
        bare = bare.upper()
    if _ONLY_LETTERS.fullmatch(bare):
        named = set(re.findall("[A-Z]", bare))
        return "".join(sorted(named)) if named <= set(letters) else None
    # A letter and more, which must not be another option's text or letter.
    leading = _LEADING_LETTER.fullmatch(bare)
    if not leading or leading[1] not in letters:
        return None
    letter, rest = leading.groups()
    if _plain(rest) == texts[letters.index(letter)]:
        return letter
    if _plain(rest) in texts or _OTHER_LETTER.search(rest):
        return None
    return letter


def _bare(text: str) -> str:
    """Remove LaTeX and Markdown markup, and a final full stop."""
    words = _MARKUP.sub(r"\1", text).replace("**", "").split()
    return " ".join(words).removesuffix(".").strip("$ ")


def _plain(text: str) -> str:
    return _bare(text).casefold()
