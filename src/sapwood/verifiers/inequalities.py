"""An inequality that is solved for its variable, as the set that it describes."""

from typing import NamedTuple

from sympy import And, Basic, FiniteSet, Intersection, Interval, Set, Symbol, Union, oo
from sympy.core.relational import Relational


class SolutionSet(NamedTuple):
    """The values of a variable that satisfy an inequality."""

    variable: Symbol
    values: Set


def solution_set(parsed: Basic, *, says_or: bool) -> SolutionSet | None:
    """Return None unless it is solved for its variable, since 2x < 6 may only repeat the question."""
    if not has_inequality(parsed):
        return None
    # The parser makes one list of "x > 1 and x < 3" and of "x < 1 or x > 3".
    chains = parsed.args if isinstance(parsed, FiniteSet) else [parsed]
    x_first = sorted(parsed.free_symbols, key=lambda symbol: (symbol.name != "x", symbol.name))
    for variable in x_first:
        parts = [_chain_values(chain, variable) for chain in chains]
        if None not in parts:
            common = Intersection(*parts)
            values = Union(*parts) if says_or or common.is_empty else common
            return SolutionSet(variable, values)
    return None


def has_inequality(parsed: object) -> bool:
    return isinstance(parsed, Basic) and any(relation.rel_op != "==" for relation in parsed.atoms(Relational))


def _chain_values(chain: Basic, variable: Symbol) -> Set | None:
    """Return the values that satisfy all relations of a chain, such as 1 < x < 3."""
    relations = chain.args if isinstance(chain, And) else [chain]
    solved = [_relation_values(relation, variable) for relation in relations]
    parts = [values for values in solved if values is not None]
    if len(parts) < len(relations):
        return None
    if len(parts) == 2 and all(isinstance(part, Interval) for part in parts):
        # By hand, as SymPy cannot order bounds that are symbols.
        for above, below in (parts, reversed(parts)):
            if above.end == oo and below.start == -oo:
                return Interval(above.start, below.end, above.left_open, below.right_open)
    return Intersection(*parts)


def _relation_values(relation: Basic, variable: Symbol) -> Set | None:
    """Return the values that satisfy one relation, if the variable stands alone on one side of it."""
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
