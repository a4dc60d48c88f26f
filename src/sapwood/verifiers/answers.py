"""Comparing a reply's final answer with the expected one.

Each score has the assertion `answered`, so that a reply without one clear answer is told from a wrong one.
"""

import functools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from fractions import Fraction

from sapwood.core.episode import ANSWERED, Score
from sapwood.core.errors import RunError
from sapwood.verifiers import formulas, symbolic
from sapwood.verifiers.extraction import MAX_ANSWER, as_number, final_numbers, first_sentence, marked_answers
from sapwood.verifiers.rounding import is_same_or_rounded

_NO_ANSWER = Score(0.0, assertions={ANSWERED: False})


def exact(reply: str, expected: str | Sequence[str]) -> Score:
    """Equal but for case, spacing, articles and punctuation. `expected` may list several right answers."""
    answers = [final_answer(one) for one in (expected if isinstance(expected, list | tuple) else [expected])]
    # Where the answer is the letter of a choice, A is no article.
    plain = functools.partial(normalise, articles=any(len(normalise(one)) == 1 for one in answers))
    if not (right := set(map(plain, answers)) - {""}):
        raise RunError("the expected answer is empty", "tasks")
    if plain(reply) in right:
        return _verdict(True)
    spans = marked_answers(reply) or reply.strip().splitlines()[-1:]
    if len(set(map(plain, spans)) - {""}) != 1:
        return _NO_ANSWER
    return _verdict(bool({plain(spans[0]), plain(first_sentence(spans[0]))} & right))


def numeric(reply: str, expected: str | float, tolerance: float = 1e-6) -> Score:
    """The same number, within a relative tolerance, however it is written."""
    if (right := as_number(final_answer(expected))) is None:
        raise RunError(f"the expected answer {expected!r:.80} is not a number", "tasks")
    if len(numbers := final_numbers(reply)) != 1:
        return _NO_ANSWER
    return _verdict(
        abs(numbers[0] - right) <= Fraction(tolerance) * abs(right) * _is_rounded(numbers[0], right)
    )


def math(reply: str, expected: str | float) -> Score:
    """Equal as mathematics, by `math-verify`. Two plain numbers need no algebra, and skip it."""
    if not (right := formulas.tidied(final_answer(expected))):
        raise RunError("the expected answer is empty", "tasks")
    if len(reply) <= MAX_ANSWER and formulas.tidied(reply) == right:
        return _verdict(True)
    if (number := as_number(right)) is not None and not formulas.needs_algebra(reply):
        if len(numbers := final_numbers(formulas.plain(reply))) != 1:
            return _NO_ANSWER
        return _verdict(is_same_or_rounded(numbers[0], number))
    if len(offered := formulas.offered_in(reply)) > symbolic.MAX_ANSWERS:
        return _NO_ANSWER
    verdicts = {formula == right or symbolic.equal(formula, right) for formula in offered}
    if len(verdicts) != 1 or None in verdicts:
        return _NO_ANSWER
    return _verdict(True in verdicts)


def final_answer(solution: object) -> str:
    """An expected answer may come at the end of a worked solution, as in GSM8K and MATH."""
    if isinstance(solution, Mapping):
        raise RunError(
            f"the expected answer is {solution!r:.80}; name its field in env.columns.answer", "tasks"
        )
    return (marked_answers(str(solution)) or [str(solution)])[-1].strip()


def normalise(text: str, *, articles: bool = False) -> str:
    text = re.sub(r"(?<=\d),(?=\d{3})", "", unicodedata.normalize("NFKC", text).casefold())
    # Within a number or after a name, as in -3.5 and C++, signs are not punctuation.
    words = re.findall(r"(?:(?<!\w)-)?\d+(?:[./]\d+)*(?!\w)|\w+[+#]*|[<=>]", text)
    return " ".join(
        [word for word in words if articles or word not in ("a", "an", "the")] or words or text.split()
    )


def _is_rounded(*numbers: Fraction) -> bool:
    """Whole numbers get no tolerance, or 1,000,001 would pass for a million."""
    return any(number.denominator != 1 for number in numbers)


def _verdict(right: bool) -> Score:
    return Score(float(right), assertions={ANSWERED: True})
