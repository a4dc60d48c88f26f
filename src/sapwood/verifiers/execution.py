"""Scoring Python code by tests that it can neither read nor report on."""

import json
import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from sapwood.core.episode import Score
from sapwood.core.errors import RunError
from sapwood.sandbox import Sandbox, SandboxSettings
from sapwood.sandbox.backends import SandboxLayout

_IMPORTS_NUMPY = re.compile(r"^(?:import|from) numpy\b", re.M)


def execution(
    code: str, function: str, tests: Sequence[str], *, setup: str = "", sandbox: SandboxSettings | None = None
) -> Score:
    """Score Python code by running tests in the sandbox. It succeeds if no test raises an error.

    A test is code that calls `function`, and runs after `setup`.
    """
    if not tests:
        raise ValueError("there are no tests to score by")
    failures = run_tests(code, function, tests, setup=setup, sandbox=sandbox)
    passed = {f"test {number}": failure is None for number, failure in enumerate(failures, 1)}
    return Score(float(all(passed.values())), assertions=passed)


def run_tests(
    code: str, function: str, tests: Sequence[str], *, setup: str = "", sandbox: SandboxSettings | None = None
) -> list[str | None]:
    """Return for each test why it failed, or None if it passed."""
    grader = (resources.files("sapwood.verifiers") / "grader.py").read_text(encoding="utf-8")
    job = json.dumps({"code": code, "function": function, "setup": setup, "tests": list(tests)})
    uses_numpy = any(_IMPORTS_NUMPY.search(test) for test in tests)  # as those of HumanEval+ and MBPP+ do
    layout = SandboxLayout(packages=_numpy_folders() if uses_numpy else ())
    with Sandbox(sandbox, _layout=layout) as box:
        outcome = box.run(["python", "-I", "-S", "-c", grader], job)
    reports = [json.loads(line) for line in re.findall(r'^{"failure": .*}$', outcome.output, re.M)]

    # A test that never reached the code says nothing about it, so these are faults of the task.
    if any(report["failure"] is None and not report["called"] for report in reports):
        raise RunError(
            f"a test never calls {function}, so any code would pass it; write plain asserts", "tasks"
        )
    for report in reports:
        if not report["called"] and report["failure"].startswith("ModuleNotFoundError"):
            raise RunError(
                f"a test cannot run in the sandbox ({report['failure']}); install that package and set "
                "env.sandbox.our_packages=true, or give an env.sandbox.image that has it",
                "tasks",
            )

    failures = [report["failure"] for report in reports]
    unfinished = f"stopped at the limit on {outcome.limit}" if outcome.limit else "the tests did not finish"
    # The grader reports after each test, so any that it did not reach are missing at the end.
    return (failures + [unfinished] * len(tests))[: len(tests)]


def _numpy_folders() -> tuple[Path, ...]:
    """Return NumPy's folder, and that of the libraries which its wheel brings."""
    folder = Path(str(resources.files("numpy")))
    return (folder, *folder.parent.glob("numpy.libs"))
