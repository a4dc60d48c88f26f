"""The stages that one function goes through before it is written out as a task."""

import ast
import contextlib
import logging
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.core.errors import InputError
from sapwood.forge.calls import UNPARSABLE, Call, Found, expression, find_calls
from sapwood.forge.exam import Exam, as_tests, set_exam
from sapwood.forge.inputs import Inputs, common_values
from sapwood.forge.lab import Lab, Overheard
from sapwood.forge.leaks import Corpus
from sapwood.forge.report import Unfit
from sapwood.forge.repository import Repository
from sapwood.forge.statement import is_description, statement
from sapwood.forge.units import Unit
from sapwood.forge.writer import Writer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Draft:
    exam: Exam
    statement: str

    @property
    def unit(self) -> Unit:
        return self.exam.unit


class Drafter:
    def __init__(
        self, repository: Repository, units: Sequence[Unit], lab: Lab, writer: Writer | None, seed: int
    ) -> None:
        self._lab, self._writer, self._seed = lab, writer, seed
        modules = list(dict.fromkeys(unit.module for unit in units))
        self._imported = dict(zip(modules, lab.imports(modules), strict=True))
        if all(one.error for one in self._imported.values()):
            raise InputError(
                f"No module can be imported. {modules[0].path}: {self._imported[modules[0]].error}."
                f"{repository.omissions} "
                "The sandbox has the standard library alone. For more, run `pip install --target DIR NAME`, "
                "and add --set dependencies=DIR."
            )
        self._run_by_imports = {key for one in self._imported.values() for key in one.ran}
        log.info("Looking for calls of %d functions in the repository's examples and tests.", len(units))
        self._found = find_calls(
            repository, {name for unit in units for name in (unit.name, unit.owner)} - {""}
        )
        self._common = common_values(units, self._found)
        self._overheard = self._overhear(repository, units)
        lab.reset()  # the repository's tests may have changed its files
        texts = {
            path: data.decode(errors="replace")
            for path, data in repository.files.items()
            if b"\0" not in data
        }
        packages = sorted({module.name.partition(".")[0] for module in modules})
        self._corpus = Corpus(texts | lab.installed_copies(packages))

    def draft(self, unit: Unit) -> Draft:
        """Raises `Unfit`."""
        unit.check_size()
        if error := self._imported[unit.module].error:
            raise Unfit("import", error)
        if unit.key in self._run_by_imports:
            raise Unfit("import", "the package cannot be imported without it")
        if not self._writer and not is_description(unit.docstring):
            raise Unfit("description", "it has no docstring to speak of")
        exam = set_exam(unit, self._inputs(unit), self._lab, self._seed)
        if path := self._corpus.copy_of(unit):
            raise Unfit("leak", f"{path} shows its code")
        if twins := self._lab.twins(unit, exam.imports, as_tests(exam.tests)):
            raise Unfit("leak", f"{twins[0]} passes its tests")
        description = self._writer.description(exam, self._lab) if self._writer else ""
        if not description and not is_description(unit.docstring):
            raise Unfit("description", "it has no docstring, and the writer's description did not hold up")
        return Draft(exam, statement(exam, description))

    def _inputs(self, unit: Unit) -> Inputs:
        found = [*self._found.get(unit.name, ()), *self._overheard[unit.key]]
        suggested = self._writer.calls(unit) if self._writer else []
        rng = random.Random(f"{self._seed} {unit.id}")
        return Inputs(unit, found, suggested, self._found.get(unit.owner, ()), self._common, rng)

    def _overhear(self, repository: Repository, units: Sequence[Unit]) -> defaultdict[str, list[Found]]:
        found, by_key = defaultdict(list), {unit.key: unit for unit in units}
        documented = [
            module for module, one in self._imported.items() if ">>>" in module.text and not one.error
        ]
        for modules, are_tests in [(documented, False), (repository.tests, True)]:
            for heard in self._lab.overhear(modules, list(by_key), are_tests=are_tests):
                with contextlib.suppress(KeyError, *UNPARSABLE):  # an argument was no plain value
                    found[heard.key].append(Found(_as_call(by_key[heard.key], heard), {}, not are_tests))
        return found


def _as_call(unit: Unit, heard: Overheard) -> Call:
    values = {name: ast.unparse(expression(value)) for name, value in heard.named.items()}
    given = [one.arg for one in unit.positional if heard.rest or one.arg not in unit.defaults]
    named = [one.arg for one in (*unit.positional, *unit.node.args.kwonlyargs) if one.arg not in given]
    usual = {name: ast.unparse(default) for name, default in unit.defaults.items()}
    return Call(
        given=(*(values[name] for name in given), *(ast.unparse(expression(value)) for value in heard.rest)),
        named=tuple(
            (name, values[name]) for name in named if values.get(name, usual.get(name)) != usual.get(name)
        ),
    )
