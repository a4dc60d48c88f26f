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

_ARTICLES = ("a", "an", "the")
_NO_ANSWER = Score(0.0, assertions={ANSWERED: False})


def exact(reply: str, expected: str | Sequence[str]) -> Score:
    """Score by exact match, ignoring case, spacing, articles and punctuation.

    `expected` may list several right answers.
    """
    solutions = expected if isinstance(expected, list | tuple) else [expected]
    answers = [final_answer(solution) for solution in solutions]
    # Where the answer is the letter of a choice, A is no article.
    keeps_articles = any(len(normalise(answer)) == 1 for answer in answers)
    plain = functools.partial(normalise, articles=keeps_articles)
    right_answers = set(map(plain, answers)) - {""}
    if not right_answers:
        raise RunError("the expected answer is empty", "tasks")
    if plain(reply) in right_answers:
        return _answered(True)
    spans = marked_answers(reply) or reply.strip().splitlines()[-1:]
    offered = set(map(plain, spans)) - {""}
    if len(offered) != 1:
        return _NO_ANSWER
    return _answered(plain(spans[0]) in right_answers or plain(first_sentence(spans[0])) in right_answers)


def numeric(reply: str, expected: str | float, tolerance: float = 1e-6) -> Score:
    """Score whether the reply gives the same number, within a relative tolerance, however it is written."""
    right = as_number(final_answer(expected))
    if right is None:
        raise RunError(f"the expected answer {expected!r:.80} is not a number", "tasks")
    numbers = final_numbers(reply)
    if len(numbers) != 1:
        return _NO_ANSWER
    (number,) = numbers
    # Whole numbers get no tolerance, or 1,000,001 would pass for a million.
    if number.denominator == 1 and right.denominator == 1:
        return _answered(number == right)
    return _answered(abs(number - right) <= Fraction(tolerance) * abs(right))


def math(reply: str, expected: str | float) -> Score:
    """Score whether the reply's answer is mathematically equal to the expected one, by `math-verify`."""
    right = formulas.tidied(final_answer(expected))
    if not right:
        raise RunError("the expected answer is empty", "tasks")
    if len(reply) <= MAX_ANSWER and formulas.tidied(reply) == right:
        return _answered(True)

    # Two plain numbers need no algebra, and so no worker process.
    right_number = as_number(right)
    if right_number is not None and not formulas.needs_algebra(reply):
        numbers = final_numbers(formulas.with_tidied_boxes(reply))
        if len(numbers) != 1:
            return _NO_ANSWER
        return _answered(is_same_or_rounded(numbers[0], right_number))

    # A reply may repeat its answer in other forms, but all of them must get the same verdict.
    offered = formulas.offered_in(reply)
    if len(offered) > symbolic.MAX_ANSWERS:
        return _NO_ANSWER
    verdicts = {formula == right or symbolic.equal(formula, right) for formula in offered}
    if len(verdicts) != 1 or None in verdicts:
        return _NO_ANSWER
    return _answered(True in verdicts)


def final_answer(solution: object) -> str:
    """Return the expected answer, which may come at the end of a worked solution, as in GSM8K and MATH."""
    if isinstance(solution, Mapping):
        raise RunError(
            f"the expected answer is {solution!r:.80}; name its field in env.columns.answer", "tasks"
        )
    text = str(solution)
    answers = marked_answers(text) or [text]
    return answers[-1].strip()


def normalise(text: str, *, articles: bool = False) -> str:
    """Return the text's words in lower case, without punctuation and, unless `articles`, without those."""
    text = unicodedata.normalize("NFKC", text).casefold()
    text = re.sub(r"(?<=\d),(?=\d{3})", "", text)  # commas between thousands
    # Within a number or after a name, as in -3.5 and C++, signs are not punctuation.
    words = re.findall(r"(?:(?<!\w)-)?\d+(?:[./]\d+)*(?!\w)|\w+[+#]*|[<=>]", text)
    kept = [word for word in words if articles or word not in _ARTICLES]
    # A text of only articles, or of only punctuation, must not become empty.
    return " ".join(kept or words or text.split())


def _answered(is_right: bool) -> Score:
    return Score(float(is_right), assertions={ANSWERED: True})
