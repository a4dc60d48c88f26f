"""Whether two formulas mean the same. It may never finish, so only the worker of `symbolic` calls it.

`math-verify` reads and compares them. It takes any two values that are close to 0 for equal, so the values
of what it accepts are compared again, by their own size.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify
from sympy import (
    And,
    Basic,
    Eq,
    Expr,
    FiniteSet,
    Float,
    Interval,
    MatrixBase,
    Rational,
    S,
    Set,
    Tuple,
    UnevaluatedExpr,
    Union,
    prime,
)
from sympy.core.relational import Relational

from sapwood.verifiers.inequalities import has_inequality, solution_set
from sapwood.verifiers.rounding import RELATIVE, is_same_or_rounded

_SCIENTIFIC = re.compile(r"^(-?[\d.]+)[eE]\+?(-?\d+)$")
_NAMED_E = re.compile(r"(?<![a-zA-Z])E(?=_)")  # which the parser would take for Euler's number
_LAST_VARIABLE = re.compile(r"(?<![a-zA-Z\\])(?:[a-z]|ab|bc|by|st)$")
_QUANTITY = re.compile(r"-?[\d.,]+(?:\\[,; ]| )+[mgshl]")
# The base of a number, the power of a unit, and the half of the day.
_DROPPED_MARKS = (
    re.compile(r"(?<=\d)_\{?(\d+)"),
    re.compile(r"\\(?:text|mbox|mathrm)\{[^{}]*\}\^\{?(\d)"),
    re.compile(r"\b([ap])\.m\b"),
)
_UNORDERED = (FiniteSet, Union, And)
_ROUGH_DIGITS = 30
_FINE_DIGITS = 60
_OR = re.compile(r"(?<![a-zA-Z])or(?![a-zA-Z])")


def equivalent(answer: str, expected: str) -> bool | None:
    """Return whether the formulas mean the same, or None if `answer` cannot be read."""
    has_units = not any(map(_ends_in_a_variable, (answer, expected)))
    ours = read(answer, has_units=has_units)
    theirs = read(expected, has_units=has_units)
    if not ours:
        return None
    if _dropped_marks_differ(answer, expected):
        return False
    # What could not be parsed is compared as text.
    if isinstance(ours[0], str) or isinstance(theirs[0], str):
        return "".join(ours[-1].split()) == "".join(theirs[-1].split())
    if ours[-1] == theirs[-1]:
        return True
    try:
        if has_inequality(ours[0]) or has_inequality(theirs[0]):
            return _same_solutions(ours[0], theirs[0], answer, expected)
        return _same(ours[0], theirs[0])
    except Exception:  # SymPy raises errors of every kind for what makes no sense, such as x < i
        return False


def read(text: str, *, has_units: bool = True) -> list[Any]:
    """Return a list of the parsed formula, if it can be parsed, and then its normalised text."""
    text = _SCIENTIFIC.sub(r"\1\\times 10^{\2}", text)
    text = _NAMED_E.sub(r"\\Xi", text)
    normalisation = replace(LatexExtractionConfig().normalization_config, units=has_units)
    # As LaTeX only: the library's other parser hands its text to `eval`.
    latex = LatexExtractionConfig(normalization_config=normalisation)
    return parse(rf"\boxed{{{text}}}", [latex], parsing_timeout=None)


def _ends_in_a_variable(text: str) -> bool:
    """Return whether its last letter is no unit. The library drops the t of 4t like the m of 4 m."""
    return bool(_LAST_VARIABLE.search(text)) and not _QUANTITY.fullmatch(text)


def _dropped_marks_differ(answer: str, expected: str) -> bool:
    """Return whether the two differ in a mark that the parser drops. One of them may leave it out."""
    for pattern in _DROPPED_MARKS:
        ours = set(pattern.findall(answer))
        theirs = set(pattern.findall(expected))
        if ours and theirs and ours != theirs:
            return True
    return False


def _same_solutions(ours: Any, theirs: Any, answer: str, expected: str) -> bool:
    """Compare two formulas of which at least one is an inequality."""
    our_set = solution_set(ours, says_or=bool(_OR.search(answer)))
    their_set = solution_set(theirs, says_or=bool(_OR.search(expected)))
    if our_set and their_set and our_set.variable == their_set.variable:
        return _same(our_set.values, their_set.values)
    # An inequality may stand for an interval.
    if our_set and not has_inequality(theirs):
        their_value = _value(theirs)
        return _is_range(their_value) and _same(our_set.values, their_value)
    if their_set and not has_inequality(ours):
        our_value = _value(ours)
        return _is_range(our_value) and _same(our_value, their_set.values)
    # The expected answer is solved for its only variable, and the reply is not.
    if their_set and len(theirs.free_symbols) == 1:
        return False
    return _same(ours, theirs)


def _is_range(parsed: Any) -> bool:
    """Return whether it is a set of intervals. A list of numbers is none, even if they are the bounds."""
    return isinstance(parsed, Set) and not isinstance(parsed, FiniteSet)


def _same(ours: Any, theirs: Any) -> bool:
    if verify(theirs, ours, timeout_seconds=None):
        return not _differ(ours, theirs)
    # In binary, 4.5 * 10^33 is not 45 * 10^32.
    return _is_scalar(ours) and _is_scalar(theirs) and _exact(ours) == _exact(theirs)


def _differ(ours: Any, theirs: Any) -> bool:
    """Return whether some value in one formula is shown to differ from its counterpart in the other."""
    if isinstance(ours, Relational) and isinstance(theirs, Relational):
        if ours.lhs != theirs.lhs:
            ours = ours.reversed
        return ours.lhs == theirs.lhs and _differ(ours.rhs, theirs.rhs)
    ours = _value(ours)
    theirs = _value(theirs)
    if _is_scalar(ours) and _is_scalar(theirs):
        return all(_scalars_differ(a, b) for a in _readings(ours) for b in _readings(theirs))
    our_parts = _parts(ours)
    their_parts = _parts(theirs)
    if len(our_parts) != len(their_parts):
        return False
    if isinstance(ours, _UNORDERED) or isinstance(theirs, _UNORDERED):
        return _has_unmatched(our_parts, their_parts) or _has_unmatched(their_parts, our_parts)
    return any(map(_differ, our_parts, their_parts))


def _has_unmatched(parts: Sequence[Basic], others: Sequence[Basic]) -> bool:
    return any(all(_differ(part, other) for other in others) for part in parts)


def _scalars_differ(ours: Expr, theirs: Expr) -> bool:
    if not (ours.is_number or theirs.is_number or ours.free_symbols & theirs.free_symbols):
        return False  # words, which the library compares by their letters
    # Formulas are compared at one point, with another fraction for each variable.
    symbols = sorted(ours.free_symbols | theirs.free_symbols, key=str)
    point = {symbol: Rational(prime(index + 5), prime(index + 6)) for index, symbol in enumerate(symbols)}
    first = _exact(ours).subs(point)
    second = _exact(theirs).subs(point)
    has_decimals = ours.has(Float) or theirs.has(Float)
    if has_decimals and first.is_Rational and second.is_Rational:
        return not is_same_or_rounded(Fraction(first.p, first.q), Fraction(second.p, second.q))
    gap = first - second
    rough = gap.evalf(_ROUGH_DIGITS)
    fine = gap.evalf(_FINE_DIGITS)
    if not (fine.is_number and fine.is_finite) or fine == 0:
        return False
    if abs((rough - fine) / fine).evalf() > float(RELATIVE):  # what is left of a 0 changes with the precision
        return False
    return not has_decimals or bool(abs(fine) > float(RELATIVE) * abs(second.evalf()))


def _value(parsed: Any) -> Any:
    """Return the last side of an equation, the only item of a list, or else the formula itself."""
    if isinstance(parsed, And) and all(isinstance(part, Eq) for part in parsed.args):
        return parsed._unsorted_args[-1].rhs
    if isinstance(parsed, FiniteSet) and len(parsed) == 1:
        return _value(parsed.args[0])
    return parsed.rhs if isinstance(parsed, Eq) else parsed


def _parts(parsed: Any) -> Sequence[Basic]:
    if isinstance(parsed, Interval):
        return [parsed.start, parsed.end]
    if isinstance(parsed, MatrixBase):
        return parsed.flat()
    return parsed.args if isinstance(parsed, Tuple | FiniteSet | Union | And) else []


def _is_scalar(parsed: Any) -> bool:
    return isinstance(parsed, Expr) and not parsed.is_Matrix


def _readings(scalar: Expr) -> set[Expr]:
    """Return the values that it may stand for: 9% is 0.09, and also 9."""
    return {scalar, scalar.xreplace({UnevaluatedExpr(Rational(1, 100)): S.One})}


def _exact(scalar: Expr) -> Expr:
    """Replace each decimal by the fraction that its digits spell."""
    return scalar.xreplace({number: Rational(str(number)) for number in scalar.atoms(Float)}).doit()
