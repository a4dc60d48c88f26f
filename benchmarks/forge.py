"""python -m benchmarks.forge: `sapwood forge` on published packages, and its tests against fresh mutants.

A fresh mutant is one that forging never ran. Some are faults of its own kinds that it did not draw, and the
rest are of kinds that only this file makes. All count, those that change nothing too.
"""

import argparse
import ast
import functools
import json
import os
import platform
import random
import subprocess
import sys
import tarfile
import tempfile
import textwrap
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from sapwood.core.task import Task
from sapwood.forge import forge
from sapwood.forge.executor import SandboxExecutor
from sapwood.forge.folder import CHECK, TASKS
from sapwood.forge.mutants import Operator, UnitVersions, replace_fields, sample_mutants, standard_mutations
from sapwood.forge.repository import read_repository
from sapwood.forge.units import Unit, body_of, find_units
from sapwood.forge.validation import solves
from sapwood.sandbox import SandboxSettings
from sapwood.tasks.terminal import Terminal

RESULTS = Path(__file__).parent / "results" / "forge.json"
DEVELOPED_ON = ["toolz==1.2.0", "boltons==26.2.0", "more-itertools==11.2.1"]
UNSEEN = ["humanize==4.12.3"]
SEED = 0
PER_FAMILY = 10  # mutants of a task
CALL_SECONDS = 0.2
RECHECKED = 20  # mutants of a package, which go through the terminal environment too
_OPPOSITES = [("min", "max"), ("any", "all"), ("list", "tuple"), ("sorted", "list"), ("append", "extend")]
_OPPOSITES += [("lower", "upper"), ("strip", "lstrip"), ("startswith", "endswith"), ("pop", "popleft")]
_OTHER_NAME = dict(_OPPOSITES) | {second: first for first, second in _OPPOSITES}


@dataclass(frozen=True)
class Mutant:
    """A fresh mutant, and how it did on its task's tests."""

    task: str
    family: str
    source: str
    passed: int = 0
    caught: bool = False
    timed_out: bool = False


def logic_mutations(node: ast.AST) -> Iterator[ast.AST]:
    """Yield slips of logic, such as a forgotten case, a skipped item or an off-by-one."""

    def around(template: str, inner: ast.expr) -> ast.expr:
        return ast.parse(template.format(ast.unparse(inner)), mode="eval").body

    match node:
        case ast.If() | ast.IfExp():
            yield from (replace_fields(node, test=ast.Constant(truth)) for truth in (True, False))
        case ast.BoolOp(values=values):
            yield from values
        case ast.BinOp(left, _, right):
            yield from (left, right)
        case ast.For(iter=items) | ast.comprehension(iter=items):
            yield replace_fields(node, iter=around("__import__('itertools').islice(({}), 1, None)", items))
        case ast.Slice(lower, upper):
            if lower:
                yield replace_fields(node, lower=None)
            if upper:
                yield replace_fields(node, upper=None)
        case ast.AugAssign(target, _, value):
            yield ast.copy_location(ast.Assign([target], value), node)
        case ast.Call(ast.Name("len")):
            yield from (around(template, node) for template in ("{} + 1", "{} - 1"))
        case ast.Call(ast.Name("range" | "islice"), [*first, last]):
            yield replace_fields(node, args=[*first, around("({}) + 1", last)])
        case ast.Name(name, ast.Load()) if name in _OTHER_NAME:
            yield ast.Name(_OTHER_NAME[name])
        case ast.Attribute(attr=name) if name in _OTHER_NAME:
            yield replace_fields(node, attr=_OTHER_NAME[name])


def variable_mutations(names: Sequence[str], node: ast.AST) -> Iterator[ast.AST]:
    """Yield another of the function's variables in the place of one that is read."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in names:
        yield ast.Name(names[names.index(node.id) - 1])


def fresh_mutants(unit: Unit) -> Iterator[Mutant]:
    names = [node for node in ast.walk(unit.node) if isinstance(node, ast.Name)]
    variables = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    variables |= {parameter.arg for parameter in unit.positional}
    families: dict[str, Operator] = {
        "undrawn": standard_mutations,
        "logic": logic_mutations,
        "variable": functools.partial(variable_mutations, sorted(variables)),
    }
    used = set(sample_mutants(unit, SEED))
    for family, operator in families.items():
        sources = UnitVersions(unit).mutants(operator, random.Random(f"fresh {unit.id}"))
        for source in islice((source for source in sources if source not in used), PER_FAMILY):
            used.add(source)
            yield Mutant(unit.id, family, source)


def tested_mutants(unit: Unit, task_folder: Path, executor: SandboxExecutor) -> Iterator[Mutant]:
    """Run a unit's fresh mutants on its tests as they were written out."""
    script = ast.parse((task_folder / CHECK).read_text())
    assignments = [node for node in script.body if isinstance(node, ast.Assign)]
    job, outcomes = (ast.literal_eval(node.value) for node in assignments[-2:])
    tests = list(zip(job["calls"], outcomes, strict=True))

    mutants = list(fresh_mutants(unit))
    sources = [UnitVersions(unit).original(), *(mutant.source for mutant in mutants)]
    control, *results = executor.run_tests(unit, job["imports"], tests, sources, CALL_SECONDS)
    assert control.passed == len(tests), unit.id
    for mutant, result in zip(mutants, results, strict=True):
        yield replace(mutant, passed=result.passed, caught=result.passed < len(tests), timed_out=result.died)


def is_caught_in_terminal(mutant: Mutant, unit: Unit, task: Task, folder: Path) -> bool:
    """Hand a mutant in as a solver would. This works only for a unit without helpers."""
    definition = next(
        node for node in ast.walk(ast.parse(mutant.source)) if isinstance(node, ast.FunctionDef)
    )
    indent = " " * body_of(unit.node)[0].col_offset
    body = textwrap.indent("\n".join(map(ast.unparse, definition.body)), indent) + "\n"
    (stub,) = task.data["edits"]
    mutated_task = replace(task, data={**task.data, "edits": [stub | {"text": body}]})
    return not solves(None, mutated_task, folder)


def tally(mutants: Sequence[Mutant]) -> dict[str, int]:
    return {"mutants": len(mutants), "caught": sum(mutant.caught for mutant in mutants)}


def download(requirement: str, scratch: Path) -> Path:
    """Unpack a package's source distribution, which has its tests, and return its folder."""
    name = requirement.partition("=")[0]
    options = ["-q", "--no-deps", "--no-binary", name, "-d", str(scratch)]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, requirement], check=True)
    with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
        archive.extractall(scratch / "source", filter="data")
    (repo,) = (scratch / "source").iterdir()
    return repo


def cpu_seconds() -> float:
    """Return the processor time of this process and of its finished children."""
    return sum(os.times()[:4])


def measure(requirement: str, scratch: Path) -> dict[str, Any]:
    repo = download(requirement, scratch)
    out = scratch / "out"
    started = time.monotonic()
    cpu_at_start = cpu_seconds()
    report = forge(repo, out, overrides={"seed": SEED})
    costs = {"seconds": time.monotonic() - started, "cpu_seconds": cpu_seconds() - cpu_at_start}

    repository = read_repository(repo)
    units = {unit.id: unit for unit in find_units(repository)}
    folder = out / TASKS
    tasks = {task.id: task for task in Terminal(folder).tasks()} if report.tasks else {}
    with SandboxExecutor(repository.files, SandboxSettings()) as executor:
        mutants = [
            mutant for name in tasks for mutant in tested_mutants(units[name], folder / name, executor)
        ]

    # The executor is a shortcut, so a sample is checked against the environment that training uses.
    simple = [
        mutant for mutant in mutants if tasks[mutant.task].split == "train" and not units[mutant.task].helpers
    ]
    sample = random.Random(SEED).sample(simple, min(RECHECKED, len(simple)))
    agreed = sum(
        mutant.caught == is_caught_in_terminal(mutant, units[mutant.task], tasks[mutant.task], folder)
        for mutant in sample
    )
    families = sorted({mutant.family for mutant in mutants})
    return {
        **{key: asdict(report)[key] for key in ("functions", "tasks", "fell", "splits")},
        **{key: round(value, 1) for key, value in costs.items()},
        "load": round(os.getloadavg()[1], 1),
        "bytes": sum(path.stat().st_size for path in out.rglob("*") if path.is_file()),
        **tally(mutants),
        "timed_out": sum(mutant.timed_out for mutant in mutants),
        "families": {
            family: tally([mutant for mutant in mutants if mutant.family == family]) for family in families
        },
        "past_the_first_test": tally([mutant for mutant in mutants if mutant.passed]),
        "rechecked": {"mutants": len(sample), "agreed": agreed},
    }


def table(packages: dict[str, Any]) -> str:
    def row(label: str, names: Sequence[str]) -> str:
        keys = ("functions", "tasks", "seconds", "cpu_seconds", "mutants", "caught")
        totals = (sum(packages[name][key] for name in names) for key in keys)
        functions, tasks, wall, cpu, mutants, caught = totals
        share = f"{caught:,} of {mutants:,} ({caught / max(1, mutants):.1%})"
        return f"| {label} | {functions} | {tasks} | {wall:.0f} | {cpu:.0f} | {share} |"

    lines = [
        "| Package | Functions | Tasks | Seconds | CPU seconds | Fresh mutants caught |",
        "|---|---|---|---|---|---|",
        *(row(f"`{name}`", [name]) for name in DEVELOPED_ON),
        row("These three", DEVELOPED_ON),
        *(row(f"`{name}`, not developed on", [name]) for name in UNSEEN),
    ]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="*", help="Measure only these, as NAME==VERSION.")
    packages = json.loads(RESULTS.read_text())["packages"] if RESULTS.exists() else {}
    for requirement in parser.parse_args().packages or [*DEVELOPED_ON, *UNSEEN]:
        with tempfile.TemporaryDirectory() as scratch:
            packages[requirement] = measure(requirement, Path(scratch))
        print(requirement, json.dumps(packages[requirement]), flush=True)
        machine = {"python": platform.python_version(), "cores": os.cpu_count()}
        RESULTS.write_text(json.dumps({"format": 1, **machine, "packages": packages}) + "\n")
    if packages.keys() >= {*DEVELOPED_ON, *UNSEEN}:
        print(table(packages))


if __name__ == "__main__":
    main()
