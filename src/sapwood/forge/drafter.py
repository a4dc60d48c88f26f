"""The checks that one function must pass before it is written out as a task."""

import ast
import contextlib
import logging
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.core.errors import InputError
from sapwood.forge.calls import PARSE_ERRORS, CallSource, FoundCall, find_calls, parse_expression
from sapwood.forge.executor import CapturedCall, SandboxExecutor
from sapwood.forge.inputs import InputGenerator, values_by_parameter_name
from sapwood.forge.leaks import Corpus
from sapwood.forge.report import UnitRejected
from sapwood.forge.repository import Module, Repository
from sapwood.forge.statement import is_description, write_statement
from sapwood.forge.suite import TestSuite, as_tests, build_suite
from sapwood.forge.units import Unit
from sapwood.forge.writer import Writer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskDraft:
    """A task that has passed every check, and has not been written or given a split yet."""

    suite: TestSuite
    statement: str

    @property
    def unit(self) -> Unit:
        return self.suite.unit


class TaskDrafter:
    """Drafts tasks one function at a time. What all functions need is gathered when it is made."""

    def __init__(
        self,
        repository: Repository,
        units: Sequence[Unit],
        executor: SandboxExecutor,
        writer: Writer | None,
        seed: int,
    ) -> None:
        self._executor = executor
        self._writer = writer
        self._seed = seed

        modules = list(dict.fromkeys(unit.module for unit in units))
        self._imports = dict(zip(modules, executor.try_imports(modules), strict=True))
        if all(result.error for result in self._imports.values()):
            raise InputError(
                f"No module can be imported. {modules[0].path}: {self._imports[modules[0]].error}."
                f"{repository.omissions} "
                "The sandbox has the standard library alone. For more, run `pip install --target DIR NAME`, "
                "and add --set dependencies=DIR."
            )
        self._run_on_import = {key for result in self._imports.values() for key in result.ran}

        log.info("Looking for calls of %d functions in the repository's examples and tests.", len(units))
        # The calls of a class give the instances that its methods are tried on.
        names = {unit.name for unit in units} | {unit.owner for unit in units if unit.owner}
        self._calls_in_source = find_calls(repository, names)
        self._common_values = values_by_parameter_name(units, self._calls_in_source)
        self._captured_calls = self._capture_calls(repository, units)
        executor.reset()  # the repository's tests may have changed its files

        self._corpus = _readable_by_a_solver(repository, modules, executor)

    def draft(self, unit: Unit) -> TaskDraft:
        """Make a task from `unit`, or raise `UnitRejected`. The checks that run nothing come first."""
        unit.check_size()
        import_error = self._imports[unit.module].error
        if import_error:
            raise UnitRejected("import", import_error)
        if unit.key in self._run_on_import:
            raise UnitRejected("import", "the package cannot be imported without it")
        has_docstring = is_description(unit.docstring)
        if not has_docstring and not self._writer:
            raise UnitRejected("description", "it has no docstring to speak of")

        suite = build_suite(unit, self._input_generator(unit), self._executor, self._seed)

        leaking_file = self._corpus.find_copy(unit)
        if leaking_file:
            raise UnitRejected("leak", f"{leaking_file} shows its code")
        equivalents = self._executor.find_equivalents(unit, suite.imports, as_tests(suite.tests))
        if equivalents:
            raise UnitRejected("leak", f"{equivalents[0]} passes its tests")

        description = self._writer.describe(suite, self._executor) if self._writer else ""
        if not description and not has_docstring:
            raise UnitRejected(
                "description", "it has no docstring, and the writer's description did not hold up"
            )
        return TaskDraft(suite, write_statement(suite, description))

    def _input_generator(self, unit: Unit) -> InputGenerator:
        return InputGenerator(
            unit,
            found=[*self._calls_in_source.get(unit.name, ()), *self._captured_calls[unit.key]],
            suggested=self._writer.suggest_calls(unit) if self._writer else [],
            instances=self._calls_in_source.get(unit.owner, ()),
            common_values=self._common_values,
            rng=random.Random(f"{self._seed} {unit.id}"),
        )

    def _capture_calls(
        self, repository: Repository, units: Sequence[Unit]
    ) -> defaultdict[str, list[FoundCall]]:
        """Run the doctests and the tests, and collect the calls that reach each unit, by its key."""
        units_by_key = {unit.key: unit for unit in units}
        with_doctests = [
            module for module, result in self._imports.items() if ">>>" in module.text and not result.error
        ]
        calls = defaultdict(list)
        for modules, are_tests in [(with_doctests, False), (repository.tests, True)]:
            for captured in self._executor.capture_calls(modules, list(units_by_key), are_tests=are_tests):
                with contextlib.suppress(KeyError, *PARSE_ERRORS):  # an argument was no plain value
                    call = _as_source(units_by_key[captured.key], captured)
                    # Doctests stay in the workspace, and test files do not.
                    calls[captured.key].append(FoundCall(call, imports={}, is_visible=not are_tests))
        return calls


def _readable_by_a_solver(
    repository: Repository, modules: Sequence[Module], executor: SandboxExecutor
) -> Corpus:
    """Gather the workspace's text files, and any copies of its packages that the sandbox has installed."""
    texts = {
        path: data.decode(errors="replace") for path, data in repository.files.items() if b"\0" not in data
    }
    packages = sorted({module.name.partition(".")[0] for module in modules})
    return Corpus(texts | executor.installed_copies(packages))


def _as_source(unit: Unit, captured: CapturedCall) -> CallSource:
    """Write a captured call as a person would: optional arguments by name, and defaults left out."""
    values = {name: _normalized(value) for name, value in captured.named.items()}
    defaults = {name: ast.unparse(default) for name, default in unit.defaults.items()}

    # Every parameter before `*args` has to be passed by position.
    by_position = [
        parameter.arg for parameter in unit.positional if captured.rest or parameter.arg not in defaults
    ]
    args = [values[name] for name in by_position]
    args += [_normalized(value) for value in captured.rest]

    kwargs = []
    for parameter in (*unit.positional, *unit.node.args.kwonlyargs):
        name = parameter.arg
        if name not in by_position and name in values and values[name] != defaults.get(name):
            kwargs.append((name, values[name]))
    return CallSource(args=tuple(args), kwargs=tuple(kwargs))


def _normalized(source: str) -> str:
    return ast.unparse(parse_expression(source))
