"""An inequality that is solved for its variable, as the set that it describes."""

from typing import NamedTuple

from sympy import And, Basic, FiniteSet, Intersection, Interval, Set, Symbol, Union, oo
from sympy.core.relational import Relational


class Solved(NamedTuple):
    variable: Symbol
    values: Set


def solved(parsed: Basic, *, says_or: bool) -> Solved | None:
    """None for anything else, such as 2x < 6, which may only repeat the question."""
    if not has_inequality(parsed):
        return None
    # The parser makes one list of "x > 1 and x < 3" and of "x < 1 or x > 3".
    chains = parsed.args if isinstance(parsed, FiniteSet) else [parsed]
    for variable in sorted(parsed.free_symbols, key=lambda symbol: (symbol.name != "x", symbol.name)):
        parts = [_chain(chain, variable) for chain in chains]
        if None not in parts:
            common = Intersection(*parts)
            return Solved(variable, Union(*parts) if says_or or common.is_empty else common)
    return None


def has_inequality(parsed: object) -> bool:
    return isinstance(parsed, Basic) and any(one.rel_op != "==" for one in parsed.atoms(Relational))


def _chain(chain: Basic, variable: Symbol) -> Set | None:
    relations = chain.args if isinstance(chain, And) else [chain]
    parts = [side for relation in relations if (side := _side(relation, variable)) is not None]
    if len(parts) < len(relations):
        return None
    if len(parts) == 2 and all(isinstance(part, Interval) for part in parts):
        # By hand, as SymPy cannot order bounds that are symbols.
        above, below = parts if parts[0].end == oo and parts[1].start == -oo else parts[::-1]
        if above.end == oo and below.start == -oo:
            return Interval(above.start, below.end, above.left_open, below.right_open)
    return Intersection(*parts)


def _side(relation: Basic, variable: Symbol) -> Set | None:
    if not isinstance(relation, Relational):
        return None
    if relation.rhs == variable:
        relation = relation.reversed
    if relation.lhs != variable or relation.rhs.has(variable):
        return None
    bound = relation.rhs.doit()
    match relation.rel_op:
        case "<" | "<=":
            return Interval(-oo, bound, right_open=relation.rel_op == "<")
        case ">" | ">=":
            return Interval(bound, oo, left_open=relation.rel_op == ">")
        case "!=":
            return Union(Interval.open(-oo, bound), Interval.open(bound, oo))
        case _:
            return FiniteSet(bound)
