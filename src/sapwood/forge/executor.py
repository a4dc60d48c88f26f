"""Running the repository's code in the sandbox. Each method is one request to `guest/probe.py`."""

import contextlib
import functools
import json
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import TypeAdapter

from sapwood.forge.calls import CallSource
from sapwood.forge.mutants import UnitVersions
from sapwood.forge.report import DropStage, UnitRejected
from sapwood.forge.repository import Module
from sapwood.forge.units import Unit, first_line
from sapwood.sandbox import Sandbox, SandboxSettings

T = TypeVar("T")
Tests = Sequence[tuple[Sequence[str], str]]  # for each, the parts of a call and its expected outcome

REQUEST_SECONDS = 60.0
OUTPUT_KB = 16 << 10
MUTANT_SECONDS = 0.05  # of processor time for a call; the original took less while it was traced
MAX_CAPTURED_FILES = 200
FILES_PER_REQUEST = 10

_GUEST = "sapwood.forge.guest"
_START_GUEST = "import sys; sys.path.insert(0, '/tmp'); from _sapwood.probe import main; main()"
_type_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


@dataclass(frozen=True)
class ImportResult:
    """Why a module cannot be imported, if it cannot, and the functions that ran while it was."""

    error: str
    ran: Sequence[str] = ()


@dataclass(frozen=True)
class CapturedCall:
    """The plain arguments that a function got while the repository's tests ran, each as its `repr`."""

    key: str
    named: Mapping[str, str]
    rest: Sequence[str]  # its `*args`


@dataclass(frozen=True)
class Recording:
    """What the original did in one call. The defaults stand for a call that never returned."""

    outcome: str = ""
    fault: Literal["", "error", "opaque", "outside", "private", "slow"] = "slow"  # why it cannot be a test
    lines: Sequence[int] = ()
    callees: Sequence[str] = ()


@dataclass(frozen=True)
class SuiteResult:
    """How far one version of a function got through the tests."""

    passed: int  # the number of tests before the first that failed
    died: bool


def guest_source(name: str) -> str:
    """Return the text of a file of `guest`."""
    return (resources.files(_GUEST) / name).read_text(encoding="utf-8")


class SandboxExecutor:
    """A sandbox that holds the workspace. A request that kills the guest raises `UnitRejected`."""

    def __init__(self, files: Mapping[str, bytes], settings: SandboxSettings) -> None:
        changes = {"seconds": REQUEST_SECONDS, "output_kb": OUTPUT_KB, "site_packages": False}
        self._sandbox = Sandbox(settings.model_copy(update=changes))
        self._files = dict(files)
        for file in resources.files(_GUEST).iterdir():
            if file.is_file():
                self._files[f"/tmp/_sapwood/{file.name}"] = guest_source(file.name).encode()
        self._has_files = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.reset()

    def reset(self) -> None:
        """Close the sandbox, so that the next request starts from clean files."""
        self._sandbox.close()
        self._has_files = False

    def try_imports(self, modules: Sequence[Module]) -> list[ImportResult]:
        names = [module.name for module in modules]
        try:
            results = self._request(list[ImportResult | None], "try_imports", None, names, stage="import")
        except UnitRejected as rejection:
            if len(modules) > 1:  # one of them killed the guest, and only that one should fail
                return [self.try_imports([module])[0] for module in modules]
            return [ImportResult(str(rejection))]
        return [result or ImportResult("importing it does not finish") for result in results]

    def capture_calls(
        self, modules: Sequence[Module], keys: Sequence[str], *, are_tests: bool
    ) -> list[CapturedCall]:
        """Run these test files, or else these modules' doctests, and capture the calls of `keys`."""
        # Test files are not in the workspace, so their source goes with the request.
        files = [(module.name, module.text if are_tests else None) for module in modules]
        calls_by_file = []
        for start in range(0, min(len(files), MAX_CAPTURED_FILES), FILES_PER_REQUEST):
            batch = files[start : start + FILES_PER_REQUEST]
            with contextlib.suppress(UnitRejected):
                calls_by_file += self._request(
                    list[list[CapturedCall]], "capture_calls", None, batch, keys, stage="inputs"
                )
        return [call for calls in calls_by_file for call in calls]

    def record(self, unit: Unit, imports: Sequence[str], calls: Sequence[CallSource]) -> list[Recording]:
        """Trace the original through each call."""
        parts = [call.parts for call in calls]
        subject = _subject(unit, imports)
        results = self._request(list[Recording | None], "record", subject, parts, stage="inputs")
        return [result or Recording() for result in results]

    def repeat(
        self, unit: Unit, imports: Sequence[str], calls: Sequence[CallSource]
    ) -> list[list[str | None]]:
        """Return the calls' outcomes twice more: in a new process, and with calls and sets in reverse."""
        parts = [call.parts for call in calls]
        source = UnitVersions(unit).with_named_sets()
        subject = _subject(unit, imports)
        return self._request(list[list[str | None]], "repeat", subject, parts, source, stage="inputs")

    def run_tests(
        self,
        unit: Unit,
        imports: Sequence[str],
        tests: Tests,
        versions: Sequence[str],
        seconds: float = MUTANT_SECONDS,
    ) -> list[SuiteResult]:
        """Run the tests on each of these versions of the unit, with so many `seconds` for a call."""
        subject = _subject(unit, imports)
        return self._request(
            list[SuiteResult], "run_tests", subject, tests, versions, seconds, stage="mutants"
        )

    def find_equivalents(self, unit: Unit, imports: Sequence[str], tests: Tests) -> list[str]:
        """Name the other functions that pass all the tests once the unit is a stub."""
        stub = UnitVersions(unit).stub()
        return self._request(
            list[str], "find_equivalents", _subject(unit, imports), tests, stub, stage="leak"
        )

    def installed_copies(self, packages: Sequence[str]) -> dict[str, str]:
        """Return the sources that a solver could read outside the workspace, under these packages' names."""
        patterns = [f"*/{package}{ending}" for package in packages for ending in (".py", "/*.py")]
        matches = " -o ".join(f"-path {shlex.quote(pattern)}" for pattern in patterns)
        roots = shlex.join(["/usr", str(Path(sys.base_prefix).resolve() / sys.platlibdir)])
        command = f"find {roots} -type f \\( {matches} \\) -exec tail -v -n +1 {{}} + 2>/dev/null"
        output = self._sandbox.run(["sh", "-c", command]).output
        # `tail -v` prints "==> PATH <==" before each file, so paths and texts alternate.
        _, *parts = re.split(r"^==> (/.*) <==$", output, flags=re.M)
        return dict(zip(parts[::2], parts[1::2], strict=True))

    def _request(
        self, reply_type: type[T], experiment: str, subject: object, *arguments: object, stage: DropStage
    ) -> T:
        if not self._has_files:
            self._sandbox.write(self._files)
            self._has_files = True
        request = json.dumps([experiment, subject, arguments])
        outcome = self._sandbox.run(["python", "-I", "-S", "-c", _START_GUEST], request)
        try:
            # The repository's code shares the guest's process, so the reply is not trusted.
            return _type_adapter(reply_type).validate_python(json.loads(outcome.output))
        except ValueError:
            self.reset()
            cause = f"hit the sandbox's limit on {outcome.limit}" if outcome.limit else "ended its process"
            raise UnitRejected(stage, f"running it {cause}") from None


def _subject(unit: Unit, imports: Sequence[str]) -> dict[str, Any]:
    """Describe the unit as the guest's `Experiments` takes it."""
    return {
        "module": unit.module.name,
        "owner": unit.owner,
        "name": unit.name,
        "imports": imports,
        "spans": [(first_line(node), node.end_lineno) for node in unit.definitions],
    }
