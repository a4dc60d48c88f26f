"""The sandbox in which the original is run, as the rest of forging sees it."""

import json
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import TypeAdapter, ValidationError

from sapwood.forge.calls import Call
from sapwood.forge.mutants import Versions
from sapwood.forge.report import Stage, Unfit
from sapwood.forge.repository import Module
from sapwood.forge.units import Unit, first_line
from sapwood.sandbox import Sandbox, SandboxSettings

T = TypeVar("T")

EXPERIMENT_SECONDS = 60.0
MUTANT_SECONDS = 0.05  # of processor time for a call; the original took less while it was traced
_START = "import sys; sys.path.insert(0, '/tmp'); from _sapwood.probe import main; main()"
_ADAPTERS: dict[Any, TypeAdapter[Any]] = {}


@dataclass(frozen=True)
class Imported:
    error: str
    ran: Sequence[str] = ()


@dataclass(frozen=True)
class Overheard:
    key: str
    named: Mapping[str, str]
    rest: Sequence[str]


@dataclass(frozen=True)
class Recording:
    outcome: str = ""
    fault: Literal["", "error", "opaque", "outside", "slow"] = "slow"
    lines: Sequence[int] = ()
    callees: Sequence[str] = ()


@dataclass(frozen=True)
class Verdict:
    passed: int  # tests, before the first that failed
    died: bool


Tests = Sequence[tuple[Sequence[str], str]]  # the parts of a call, and its outcome


def guest_source(name: str) -> str:
    return (resources.files("sapwood.forge.guest") / name).read_text(encoding="utf-8")


class Lab:
    def __init__(self, files: Mapping[str, bytes], settings: SandboxSettings) -> None:
        roomier = {"seconds": EXPERIMENT_SECONDS, "output_kb": 16 << 10, "site_packages": False}
        self._box = Sandbox(settings.model_copy(update=roomier))
        names = [file.name for file in resources.files("sapwood.forge.guest").iterdir() if file.is_file()]
        self._files = {**files, **{f"/tmp/_sapwood/{n}": guest_source(n).encode() for n in names}}
        self._is_ready = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.reset()

    def reset(self) -> None:
        """The next experiment starts from clean files."""
        self._box.close()
        self._is_ready = False

    def imports(self, modules: Sequence[Module]) -> list[Imported]:
        try:
            results = self._ask(list[Imported | None], "import", "imports", None, [m.name for m in modules])
        except Unfit as fault:
            if len(modules) > 1:
                return [self.imports([module])[0] for module in modules]
            return [Imported(str(fault))]
        return [result or Imported("importing it does not finish") for result in results]

    def overhear(self, module: Module, wanted: Sequence[str], *, is_test: bool) -> list[Overheard]:
        try:
            source = module.text if is_test else None
            return self._ask(list[Overheard], "inputs", "overhear", None, module.name, source, wanted)
        except Unfit:
            return []

    def record(self, unit: Unit, imports: Sequence[str], calls: Sequence[Call]) -> list[Recording]:
        parts = [call.parts for call in calls]
        results = self._ask(list[Recording | None], "inputs", "record", _subject(unit, imports), parts)
        return [result or Recording() for result in results]

    def repeat(self, unit: Unit, imports: Sequence[str], calls: Sequence[Call]) -> list[list[str | None]]:
        parts, source = [call.parts for call in calls], Versions(unit).with_named_sets()
        return self._ask(list[list[str | None]], "inputs", "repeat", _subject(unit, imports), parts, source)

    def challenge(
        self,
        unit: Unit,
        imports: Sequence[str],
        tests: Tests,
        sources: Sequence[str],
        seconds: float = MUTANT_SECONDS,
    ) -> list[Verdict]:
        return self._ask(
            list[Verdict], "mutants", "challenge", _subject(unit, imports), tests, sources, seconds
        )

    def twins(self, unit: Unit, imports: Sequence[str], tests: Tests) -> list[str]:
        return self._ask(list[str], "leak", "twins", _subject(unit, imports), tests, Versions(unit).stub())

    def installed_copies(self, packages: Sequence[str]) -> dict[str, str]:
        """The sources that a solver could read outside the workspace, under these packages' names."""
        paths = " -o ".join(
            f"-path {shlex.quote(f'*/{name}{end}')}" for name in packages for end in (".py", "/*.py")
        )
        homes = shlex.join(["/usr", str(Path(sys.base_prefix).resolve() / sys.platlibdir)])
        listed = self._box.run(["sh", "-c", f"find {homes} -type f \\( {paths} \\) 2>/dev/null"]).output
        return {path: self._box.run(["cat", path]).output for path in sorted(set(listed.splitlines()))}

    def _ask(self, kind: type[T], stage: Stage, experiment: str, subject: object, *arguments: object) -> T:
        if not self._is_ready:
            self._box.write(self._files)
            self._is_ready = True
        outcome = self._box.run(
            ["python", "-I", "-S", "-c", _START], json.dumps([experiment, subject, arguments])
        )
        if kind not in _ADAPTERS:
            _ADAPTERS[kind] = TypeAdapter(kind)
        try:
            return _ADAPTERS[kind].validate_python(json.loads(outcome.output))
        except (ValidationError, ValueError):
            self.reset()
            cause = f"hit the sandbox's limit on {outcome.limit}" if outcome.limit else "ended its process"
            raise Unfit(stage, f"running it {cause}") from None


def _subject(unit: Unit, imports: Sequence[str]) -> dict[str, Any]:
    spans = [(first_line(one), one.end_lineno) for one in unit.definitions]
    return {
        "module": unit.module.name,
        "owner": unit.owner,
        "name": unit.name,
        "imports": imports,
        "spans": spans,
    }
