"""Turning recorded calls of a function into the examples that a solver sees, and the hidden tests."""

import random
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from sapwood.forge.calls import CallSource
from sapwood.forge.executor import Recording, SandboxExecutor, Tests
from sapwood.forge.inputs import InputGenerator, arguments_by_parameter
from sapwood.forge.mutants import UnitVersions, sample_mutants
from sapwood.forge.report import UnitRejected
from sapwood.forge.units import Unit
from sapwood.forge.values import category_of

NEW_CALLS_BY_ROUND = (60, 120)
PARENTS_PER_PATH = 12

ORDINARY_EXAMPLES = 3
MAX_EXAMPLES = 12
EXAMPLE_LENGTH = 36  # characters of a call, or of its outcome: more than an empty case, and easy to read
BASE_EXAMPLE_COST = 4 * EXAMPLE_LENGTH  # what an example of that length costs the reader
LINE_WEIGHT = 3  # what a new line is worth in an example, where any other new feature is worth 1

MAX_TESTS = 60
MAX_ERROR_TESTS = 10
MIN_UNSEEN = 8
MIN_SURPRISES = 3  # tests that stop a solution which knows the examples, and otherwise gives one answer
MIN_MUTANTS = 3
MIN_CAUGHT_SHARE = 0.8

_FAULT_DESCRIPTIONS = {
    "error": "raise an error that it does not mean",
    "opaque": "give a value that is too long, or cannot be compared",
    "outside": "use the clock, chance or the system",
    "slow": "take too long",
    "": "give another result when run again",
}


@dataclass(frozen=True)
class Case:
    """A call of the original that gives the same outcome every time."""

    call: CallSource
    outcome: str
    # What it covers: the lines that it runs, the categories of its arguments, and the code's strings in it.
    features: frozenset[object]
    callees: frozenset[str]

    @property
    def raises(self) -> bool:
        return _is_error(self.outcome)

    @property
    def changes_argument(self) -> bool:
        return bool(re.search(r", and (?!self )[\w ]+ becomes ", self.outcome))


@dataclass(frozen=True)
class TestSuite:
    """The examples and the hidden tests of one task, each with the imports that its calls need."""

    unit: Unit
    examples: Sequence[Case]
    example_imports: Sequence[str]
    tests: Sequence[Case]  # these include the examples
    imports: Sequence[str]


def build_suite(unit: Unit, inputs: InputGenerator, executor: SandboxExecutor, seed: int) -> TestSuite:
    """Make the unit's examples and tests. Raises `UnitRejected` if they would be too few or too weak."""
    rng = random.Random(f"{seed} {unit.id}")
    imports = sorted(inputs.imports.values())
    recordings = _explore(unit, imports, inputs, executor)
    cases = _stable_cases(unit, imports, recordings, executor)
    examples = _choose_examples(cases)

    # A test may ask only for behaviour that some example has shown.
    shown = {feature for case in examples for feature in case.features}
    if not any(case.changes_argument for case in examples):  # the statement then forbids it
        cases = [case for case in cases if not case.changes_argument]
    hidden = [case for case in cases if case.features <= shown and case not in examples]
    hidden = _most_diverse_first(hidden, rng)
    _refuse_guessable([case for case in hidden[:MAX_TESTS] if case.call not in inputs.visible])

    # A case beyond the limit becomes a test only if it is the first to catch some mutant.
    pool = [*examples, *hidden]
    limit = len(examples) + MAX_TESTS
    catching = _catch_mutants(unit, imports, pool, executor, seed)
    tests = [case for index, case in enumerate(pool) if index < limit or index in catching]
    return TestSuite(
        unit=unit,
        examples=examples,
        example_imports=inputs.imports_for(case.call for case in examples),
        tests=tests,
        imports=inputs.imports_for(case.call for case in tests),
    )


def as_tests(cases: Sequence[Case]) -> Tests:
    """Put cases in the form that the sandbox takes."""
    return [(case.call.parts, case.outcome) for case in cases]


def _explore(
    unit: Unit, imports: Sequence[str], inputs: InputGenerator, executor: SandboxExecutor
) -> dict[CallSource, Recording]:
    """Record the seed calls, and then rounds of new calls that are made from those that worked."""
    recordings: dict[CallSource, Recording] = {}

    def record(calls: Sequence[CallSource]) -> None:
        if calls:
            recordings.update(zip(calls, executor.record(unit, imports, calls), strict=True))

    record(inputs.seeds)
    for count in NEW_CALLS_BY_ROUND:
        by_path: dict[tuple[int, ...], list[CallSource]] = {}
        for call, recording in recordings.items():
            if not recording.fault and not _is_error(recording.outcome):
                by_path.setdefault(tuple(recording.lines), []).append(call)
        # Each path through the code is varied as much as any other, however rarely it was found.
        parents = [calls[n % len(calls)] for calls in by_path.values() for n in range(PARENTS_PER_PATH)]
        record(inputs.generate(parents, count))
    return recordings


def _stable_cases(
    unit: Unit, imports: Sequence[str], recordings: Mapping[CallSource, Recording], executor: SandboxExecutor
) -> list[Case]:
    """Keep the calls that give the same comparable result every time."""
    # Dropping only those calls would leave tests that pass a solution which forgets that state.
    if any(recording.fault == "private" for recording in recordings.values()):
        raise UnitRejected("inputs", "it changes private attributes, which no test can see")

    usable = [call for call, recording in recordings.items() if not recording.fault]
    cases = []
    unstable = set()
    if len(usable) >= MIN_UNSEEN:
        for call, *outcomes in zip(usable, *executor.repeat(unit, imports, usable), strict=False):
            if set(outcomes) == {recordings[call].outcome}:
                cases.append(_as_case(unit, call, recordings[call]))
            else:
                unstable.add(call)

    if sum(not case.raises for case in cases) < MIN_UNSEEN:
        faults = Counter(
            recording.fault for call, recording in recordings.items() if recording.fault or call in unstable
        )
        why = "".join(f"; {count} {_FAULT_DESCRIPTIONS[fault]}" for fault, count in faults.most_common(2))
        raise UnitRejected("inputs", f"too few of {len(recordings)} calls give a value to test{why}")
    return cases


def _as_case(unit: Unit, call: CallSource, recording: Recording) -> Case:
    categories = [(name, category_of(value)) for name, value in arguments_by_parameter(unit, call)]
    # A solver cannot guess a string of the code, so a test that uses one needs an example that does.
    text = f"{call.arguments} {recording.outcome}"
    strings = [value for value in unit.constants if isinstance(value, str) and repr(value)[1:-1] in text]
    features = frozenset([*recording.lines, *categories, *strings])
    return Case(call, recording.outcome, features, frozenset(recording.callees))


def _choose_examples(cases: Sequence[Case]) -> list[Case]:
    """Choose a few ordinary cases, and then greedily those that cover the most new features."""
    examples: list[Case] = []
    shown: set[object] = set()
    remaining = list(cases)

    def ordinariness(case: Case) -> tuple[bool, int]:
        has_new_result = not case.raises and all(case.outcome != example.outcome for example in examples)
        return has_new_result, -_length_penalty(case)

    def coverage_per_cost(case: Case) -> float:
        new_features = case.features - shown
        coverage = sum(LINE_WEIGHT if isinstance(feature, int) else 1 for feature in new_features)
        return coverage / (BASE_EXAMPLE_COST + _length_penalty(case))

    while remaining and len(examples) < MAX_EXAMPLES:
        if len(examples) < ORDINARY_EXAMPLES:
            best = max(remaining, key=ordinariness)
        else:
            best = max(remaining, key=coverage_per_cost)
            if best.features <= shown:
                break
        examples.append(best)
        remaining.remove(best)
        shown.update(best.features)
    return sorted(examples, key=lambda case: case.raises)


def _length_penalty(case: Case) -> int:
    return abs(len(case.call.text("")) - EXAMPLE_LENGTH) + abs(len(case.outcome) - EXAMPLE_LENGTH)


def _most_diverse_first(cases: list[Case], rng: random.Random) -> list[Case]:
    """Order cases so that a set of features, or an outcome, comes again only after the others have."""
    rng.shuffle(cases)
    feature_counts = Counter[object]()
    outcome_counts = Counter[str]()
    repetitions = {}
    for case in cases:
        repetitions[case.call] = feature_counts[case.features] + outcome_counts[case.outcome]
        feature_counts[case.features] += 1
        outcome_counts[case.outcome] += 1
    cases.sort(key=lambda case: repetitions[case.call])
    surplus_errors = [case for case in cases if case.raises][MAX_ERROR_TESTS:]
    return [case for case in cases if case not in surplus_errors]


def _refuse_guessable(unseen: Sequence[Case]) -> None:
    outcomes = Counter(case.outcome for case in unseen if not case.raises)
    if outcomes.total() < MIN_UNSEEN:
        raise UnitRejected("guessable", f"only {outcomes.total()} tests are not among the examples")
    if outcomes.total() - max(outcomes.values()) < MIN_SURPRISES:
        raise UnitRejected("guessable", "nearly every test has the same answer")


def _catch_mutants(
    unit: Unit, imports: Sequence[str], pool: Sequence[Case], executor: SandboxExecutor, seed: int
) -> Collection[int]:
    """Run the cases on mutants, and return the index of each case that is the first to catch one."""
    mutants = sample_mutants(unit, seed)
    if len(mutants) < MIN_MUTANTS:
        raise UnitRejected("mutants", f"it has {len(mutants)} mutants, which is too few to try the tests on")
    versions = UnitVersions(unit)
    sources = [versions.original(), versions.stub(), *mutants]
    original, stub, *results = executor.run_tests(unit, imports, as_tests(pool), sources)
    if original.passed < len(pool):  # then every mutant would seem caught
        raise UnitRejected("mutants", "an unchanged copy fails the tests")
    if stub.passed == len(pool):
        raise UnitRejected("stub", "the tests pass without it")
    first_failures = [result.passed for result in results if result.passed < len(pool)]
    if len(first_failures) < MIN_CAUGHT_SHARE * len(mutants):
        raise UnitRejected("mutants", f"the tests catch {len(first_failures)} of {len(mutants)}")
    return set(first_failures)


def _is_error(outcome: str) -> bool:
    return outcome.startswith("raises ")
