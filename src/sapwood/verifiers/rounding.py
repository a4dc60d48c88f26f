"""Telling a rounded number from a different one."""

from fractions import Fraction

RELATIVE = Fraction(5, 10**6)  # six significant digits
ABSOLUTE = Fraction(1, 10**6)


def is_same_or_rounded(first: Fraction, second: Fraction) -> bool:
    """Return whether two numbers are equal, or one is the other rounded.

    0.333333 is 1/3, but 123456.78 is not 123456.79, and 1/1000001 is not 1/1000002.
    """
    gap = abs(first - second)
    if gap == 0:
        return True
    last_places = [_last_place(first), _last_place(second)]
    limit = max(last_places)
    if all(last_places) or limit == 1:  # either could have been written out in full
        limit = min(limit, ABSOLUTE)
    return gap < limit and gap <= RELATIVE * abs(second)


def _last_place(number: Fraction) -> Fraction:
    """Return the value of its last decimal place, or 0 if its decimals never end."""
    # Its decimals end where the denominator divides a power of 10, which takes fewer places than it has bits.
    for places in range(number.denominator.bit_length()):
        if pow(10, places, number.denominator) == 0:
            return Fraction(1, 10**places)
    return Fraction(0)
