"""The calls to try on one function: those that were found, and new ones made from them."""

import ast
import contextlib
import itertools
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from sapwood.forge.calls import (
    MAX_CALL_CHARACTERS,
    PARSE_ERRORS,
    CallSource,
    FoundCall,
    free_names,
    parse_expression,
)
from sapwood.forge.units import Unit
from sapwood.forge.values import VALUES_OF_EVERY_TYPE, ValueMutator, values_for_name, values_for_type

MAX_SEEDS = 40
MAX_GUESSES = 6  # for one parameter, from its default or from other functions
MAX_MUTATIONS = 3  # of one call
TRIES_PER_NEW_CALL = 3
VARARGS = "*"  # stands for the name of the parameter that takes `*args`

# One draw from 0 to 1 picks a call's mutation: the first that the draw allows and that suits the call.
ADD_KEYWORD_BELOW = 0.2
DROP_KEYWORD_BELOW = 0.25
RESIZE_VARARGS_BELOW = 0.3
CHAINED_CALL_ABOVE = 0.6

RECEIVER_CHANCE = 0.4  # that a method's instance is mutated rather than an argument
UNSORTED_CHANCE = 0.4  # that a range becomes a list of random numbers
KNOWN_VALUE_CHANCE = 0.2  # that an argument is replaced by one that has worked

Values = Mapping[str, Sequence[str]]  # source texts, by the name of a parameter


def arguments_by_parameter(unit: Unit, call: CallSource) -> Iterator[tuple[str, str]]:
    """Pair each argument of a call with the name of its parameter."""
    names = itertools.chain((parameter.arg for parameter in unit.positional), itertools.repeat(VARARGS))
    yield from zip(names, call.args, strict=False)
    yield from call.kwargs


def values_by_parameter_name(units: Iterable[Unit], found: Mapping[str, Sequence[FoundCall]]) -> Values:
    """Collect the values that a parameter of each name is given, anywhere in the repository."""
    values = defaultdict[str, list[str]](list)
    for unit in units:
        for found_call in found.get(unit.name, ()):
            if not found_call.imports:  # another function's calls would lack them
                for name, value in arguments_by_parameter(unit, found_call.call):
                    values[name].append(value)
    return {name: list(dict.fromkeys(seen)) for name, seen in values.items()}


class InputGenerator:
    """Makes calls of one unit. It starts from `seeds`, and never makes the same call twice.

    `found` are the unit's calls in the repository, `suggested` are the writer's, and `instances` are the
    calls of its class.
    """

    def __init__(
        self,
        unit: Unit,
        *,
        found: Sequence[FoundCall],
        suggested: Sequence[FoundCall],
        instances: Sequence[FoundCall],
        common_values: Values,
        rng: random.Random,
    ) -> None:
        self._unit = unit
        self._rng = rng
        self._common_values = common_values
        self._guesses: dict[str, list[str]] = {}
        self._receivers = _receivers(unit, instances)

        self.imports: dict[str, str] = {}  # the import statement for each name that a call may use
        for found_call in (*suggested, *instances, *found):
            self.imports |= found_call.imports
        own_name = unit.owner or unit.name
        self.imports[own_name] = f"from {unit.module.name} import {own_name}"

        self.visible = {found_call.call for found_call in found if found_call.is_visible}
        calls = dict.fromkeys(self._with_receiver(found_call.call) for found_call in found)
        visible_first = sorted(calls, key=lambda call: (call not in self.visible, rng.random()))
        suggestions = [self._with_receiver(found_call.call) for found_call in suggested]
        self.seeds = list(dict.fromkeys([*visible_first[:MAX_SEEDS], *suggestions]))
        self._seen = set(self.seeds)
        self._mutator = ValueMutator(rng, unit.constants, _expects_negatives(unit, self.seeds))

    def generate(self, working: Sequence[CallSource], count: int) -> list[CallSource]:
        """Make up to `count` new calls near those that work. If none does yet, start from the signature."""
        known = defaultdict[str, list[str]](list)
        for call in working:
            for name, value in arguments_by_parameter(self._unit, call):
                known[name].append(value)

        new_calls: list[CallSource] = []
        for _ in range(TRIES_PER_NEW_CALL * count):
            with contextlib.suppress(*PARSE_ERRORS):
                call = self._random_call(working, known)
                text = call.text("f")
                if call not in self._seen and len(text) <= MAX_CALL_CHARACTERS:
                    parse_expression(text)  # raises if the mutations broke the syntax
                    self._seen.add(call)
                    new_calls.append(call)
            if len(new_calls) == count:
                break
        return new_calls

    def imports_for(self, calls: Iterable[CallSource]) -> list[str]:
        """Return the import statements that these calls need."""
        names = {name for call in calls for name in free_names(call.text(self._unit.name))}
        return sorted({self.imports[name] for name in names if name in self.imports})

    def _with_receiver(self, call: CallSource) -> CallSource:
        """Keep a call's receiver if that is made from the unit's class, and otherwise draw one."""
        owner = self._unit.owner
        if self._unit.needs_instance and call.receiver.startswith((f"{owner}(", f"{owner}.")):
            return call
        return replace(call, receiver=self._rng.choice(self._receivers))

    def _random_call(self, working: Sequence[CallSource], known: Values) -> CallSource:
        if working:
            call = self._rng.choice(working)
            mutations = self._rng.randint(1, MAX_MUTATIONS)
        else:
            call = self._from_signature()
            mutations = self._rng.randint(0, MAX_MUTATIONS)
        for _ in range(mutations):
            call = self._mutate(call, known)
        return call

    def _from_signature(self) -> CallSource:
        """Make a call with a guess for each required parameter."""
        unit = self._unit
        rng = self._rng
        by_position = [parameter.arg for parameter in unit.positional if parameter.arg not in unit.defaults]
        if unit.node.args.vararg:
            by_position += [VARARGS] * rng.randint(1, 3)
        keyword_only = unit.node.args.kwonlyargs
        by_name = [parameter.arg for parameter in keyword_only if parameter.arg not in unit.defaults]
        return CallSource(
            receiver=rng.choice(self._receivers),
            args=tuple(rng.choice(self._guess(name)) for name in by_position),
            kwargs=tuple((name, rng.choice(self._guess(name))) for name in by_name),
        )

    def _mutate(self, call: CallSource, known: Values) -> CallSource:
        """Make one random change to a call. `known` has the values that have worked."""
        unit = self._unit
        rng = self._rng
        draw = rng.random()
        arguments = list(arguments_by_parameter(unit, call))

        prefers_receiver = unit.needs_instance and (not arguments or rng.random() < RECEIVER_CHANCE)
        if prefers_receiver and draw > DROP_KEYWORD_BELOW:
            other_receiver = rng.choice(self._receivers)
            receiver = rng.choice([call.receiver, other_receiver])
            return replace(call, receiver=self._mutator.mutate(receiver))

        unset = sorted(unit.defaults.keys() - dict(arguments).keys())
        if draw < ADD_KEYWORD_BELOW and unset:
            name = rng.choice(unset)
            value = rng.choice(known.get(name) or self._guess(name))
            value = rng.choice([value, self._mutator.mutate(value)])
            return replace(call, kwargs=(*call.kwargs, (name, value)))

        if draw < DROP_KEYWORD_BELOW and call.kwargs:
            return replace(call, kwargs=tuple(rng.sample(call.kwargs, len(call.kwargs) - 1)))

        if draw < RESIZE_VARARGS_BELOW and known.get(VARARGS) and len(call.args) >= len(unit.positional):
            longer = (*call.args, rng.choice(known[VARARGS]))
            return replace(call, args=rng.choice([call.args[:-1], longer]))

        if draw > CHAINED_CALL_ABOVE and call.chained:
            # The mutator takes an expression, so the call needs a name for the time being.
            return replace(call, chained=self._mutator.mutate(f"f{call.chained}")[1:])

        if not arguments:
            return call
        index = rng.randrange(len(arguments))
        name, value = arguments[index]
        arguments[index] = name, self._other_value(value, known.get(name, ()))
        count = len(call.args)
        return replace(
            call, args=tuple(value for _, value in arguments[:count]), kwargs=tuple(arguments[count:])
        )

    def _other_value(self, value: str, known: Sequence[str]) -> str:
        rng = self._rng
        # Sorted, distinct numbers hide many bugs.
        if value.startswith("range(") and rng.random() < UNSORTED_CHANCE:
            return repr([rng.randrange(10) for _ in range(rng.randint(1, 9))])
        mutated = self._mutator.mutate(value)
        if known and (mutated == value or rng.random() < KNOWN_VALUE_CHANCE):
            return rng.choice(known)
        return mutated

    def _guess(self, name: str) -> list[str]:
        if name not in self._guesses:
            self._guesses[name] = self._plausible_values(name)
        return self._guesses[name]

    def _plausible_values(self, name: str) -> list[str]:
        """Go by the parameter's type, or else its default, or else its name."""
        signature = self._unit.node.args
        parameters = {node.arg: node for node in (*self._unit.positional, *signature.kwonlyargs)}
        parameter = parameters.get(name) or signature.vararg
        assert parameter

        typed = values_for_type(parameter.annotation, self._rng)
        default = self._unit.defaults.get(name)
        if not typed and isinstance(default, ast.Constant) and default.value is not None:
            typed = [self._mutator.mutate(ast.unparse(default)) for _ in range(MAX_GUESSES)]
        common = self._common_values.get(parameter.arg, ())
        borrowed = self._rng.sample(common, min(MAX_GUESSES, len(common)))
        return typed or [*borrowed, *values_for_name(parameter.arg)] or VALUES_OF_EVERY_TYPE


def _receivers(unit: Unit, instances: Sequence[FoundCall]) -> list[str]:
    """List the expressions that the unit can be called on. For a plain function that is only ""."""
    if not unit.needs_instance:
        return [unit.owner]
    calls = [found.call for found in instances]
    constructions = [call.text(unit.owner) for call in calls if not call.receiver and not call.chained]
    return constructions or [f"{unit.owner}()"]


def _expects_negatives(unit: Unit, seeds: Iterable[CallSource]) -> bool:
    """Return whether the code checks a lower bound such as `n < 0`, or some call passes a negative number."""
    for node in unit.body_nodes:
        match node:
            case ast.Compare(
                ops=[ast.Lt() | ast.LtE() | ast.GtE(), *_], comparators=[ast.Constant(0 | 1), *_]
            ):
                return True
    return any(value.startswith("-") for call in seeds for _, value in arguments_by_parameter(unit, call))
