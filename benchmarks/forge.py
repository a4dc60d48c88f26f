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
from sapwood.forge.folder import CHECK, TASKS
from sapwood.forge.lab import Lab
from sapwood.forge.mutants import Operator, Versions, changed, drawn_mutants, faults
from sapwood.forge.repository import read_repository
from sapwood.forge.trials import solves
from sapwood.forge.units import Unit, body_of, find_units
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
    task: str
    family: str
    source: str
    passed: int = 0
    caught: bool = False
    timed_out: bool = False


def other_faults(node: ast.AST) -> Iterator[ast.AST]:
    """Slips of logic: a case forgotten, an item skipped, one too many."""

    def around(template: str, inner: ast.expr) -> ast.expr:
        return ast.parse(template.format(ast.unparse(inner)), mode="eval").body

    match node:
        case ast.If() | ast.IfExp():
            yield from (changed(node, test=ast.Constant(truth)) for truth in (True, False))
        case ast.BoolOp(values=values):
            yield from values
        case ast.BinOp(left, _, right):
            yield from (left, right)
        case ast.For(iter=items) | ast.comprehension(iter=items):
            yield changed(node, iter=around("__import__('itertools').islice(({}), 1, None)", items))
        case ast.Slice(lower, upper):
            yield from [changed(node, lower=None)] if lower else []
            yield from [changed(node, upper=None)] if upper else []
        case ast.AugAssign(target, _, value):
            yield ast.copy_location(ast.Assign([target], value), node)
        case ast.Call(ast.Name("len")):
            yield from (around(template, node) for template in ("{} + 1", "{} - 1"))
        case ast.Call(ast.Name("range" | "islice"), [*given, last]):
            yield changed(node, args=[*given, around("({}) + 1", last)])
        case ast.Name(name, ast.Load()) if name in _OTHER_NAME:
            yield ast.Name(_OTHER_NAME[name])
        case ast.Attribute(attr=name) if name in _OTHER_NAME:
            yield changed(node, attr=_OTHER_NAME[name])


def wrong_variables(names: Sequence[str], node: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in names:
        yield ast.Name(names[names.index(node.id) - 1])


def fresh_mutants(unit: Unit) -> Iterator[Mutant]:
    stored = {n.id for n in ast.walk(unit.node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    families: dict[str, Operator] = {
        "undrawn": faults,
        "logic": other_faults,
        "variable": functools.partial(wrong_variables, sorted(stored | {a.arg for a in unit.positional})),
    }
    used = set(drawn_mutants(unit, SEED))
    for family, operator in families.items():
        sources = Versions(unit).mutants(operator, random.Random(f"fresh {unit.id}"))
        for source in islice((source for source in sources if source not in used), PER_FAMILY):
            used.add(source)
            yield Mutant(unit.id, family, source)


def challenge(unit: Unit, home: Path, lab: Lab) -> Iterator[Mutant]:
    """Against the tests as they were written out."""
    assigned = [node for node in ast.parse((home / CHECK).read_text()).body if isinstance(node, ast.Assign)]
    job, outcomes = (ast.literal_eval(node.value) for node in assigned[-2:])
    tests, mutants = list(zip(job["calls"], outcomes, strict=True)), list(fresh_mutants(unit))
    sources = [Versions(unit).original(), *(mutant.source for mutant in mutants)]
    control, *verdicts = lab.challenge(unit, job["imports"], tests, sources, CALL_SECONDS)
    assert control.passed == len(tests), unit.id
    for mutant, verdict in zip(mutants, verdicts, strict=True):
        yield replace(
            mutant, passed=verdict.passed, caught=verdict.passed < len(tests), timed_out=verdict.died
        )


def is_caught_in_terminal(mutant: Mutant, unit: Unit, task: Task, folder: Path) -> bool:
    """As a solver would hand it in. Only for a unit without helpers."""
    definition = next(n for n in ast.walk(ast.parse(mutant.source)) if isinstance(n, ast.FunctionDef))
    indent = " " * body_of(unit.node)[0].col_offset
    body = textwrap.indent("\n".join(map(ast.unparse, definition.body)), indent) + "\n"
    (stub,) = task.data["edits"]
    return not solves(None, replace(task, data={**task.data, "edits": [stub | {"text": body}]}), folder)


def tally(mutants: Sequence[Mutant]) -> dict[str, int]:
    return {"mutants": len(mutants), "caught": sum(mutant.caught for mutant in mutants)}


def measure(requirement: str, scratch: Path) -> dict[str, Any]:
    download = [
        "pip",
        "download",
        "-q",
        "--no-deps",
        "--no-binary",
        requirement.partition("=")[0],
        requirement,
    ]
    subprocess.run([sys.executable, "-m", *download, "-d", str(scratch)], check=True)
    with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
        archive.extractall(scratch / "source", filter="data")
    (repo,), folder = (scratch / "source").iterdir(), scratch / "out" / TASKS
    started, cpu = time.monotonic(), sum(os.times()[:4])
    report = forge(repo, folder.parent, overrides={"seed": SEED})
    costs = {"seconds": time.monotonic() - started, "cpu_seconds": sum(os.times()[:4]) - cpu}
    repository = read_repository(repo)
    units = {unit.id: unit for unit in find_units(repository)}
    tasks = {task.id: task for task in Terminal(folder).tasks()} if report.tasks else {}
    with Lab(repository.files, SandboxSettings()) as lab:
        mutants = [mutant for name in tasks for mutant in challenge(units[name], folder / name, lab)]
    simple = [m for m in mutants if tasks[m.task].split == "train" and not units[m.task].helpers]
    sample = random.Random(SEED).sample(simple, min(RECHECKED, len(simple)))
    agreed = sum(m.caught == is_caught_in_terminal(m, units[m.task], tasks[m.task], folder) for m in sample)
    return {
        **{key: asdict(report)[key] for key in ("functions", "tasks", "fell", "splits")},
        **{key: round(value, 1) for key, value in costs.items()},
        "load": round(os.getloadavg()[1], 1),
        "bytes": sum(path.stat().st_size for path in folder.parent.rglob("*") if path.is_file()),
        **tally(mutants),
        "timed_out": sum(mutant.timed_out for mutant in mutants),
        "families": {
            f: tally([m for m in mutants if m.family == f]) for f in sorted({m.family for m in mutants})
        },
        "past_the_first_test": tally([mutant for mutant in mutants if mutant.passed]),
        "rechecked": {"mutants": len(sample), "agreed": agreed},
    }


def table(packages: dict[str, Any]) -> str:
    def row(label: str, names: Sequence[str]) -> str:
        keys = ("functions", "tasks", "seconds", "cpu_seconds", "mutants", "caught")
        functions, tasks, wall, cpu, mutants, caught = (sum(packages[n][key] for n in names) for key in keys)
        share = f"{caught:,} of {mutants:,} ({caught / max(1, mutants):.1%})"
        return f"| {label} | {functions} | {tasks} | {wall:.0f} | {cpu:.0f} | {share} |"

    rows = [row(f"`{name}`", [name]) for name in DEVELOPED_ON] + [row("These three", DEVELOPED_ON)]
    rows += [row(f"`{name}`, not developed on", [name]) for name in UNSEEN]
    head = (
        "| Package | Functions | Tasks | Seconds | CPU seconds | Fresh mutants caught |\n" + "|---" * 6 + "|"
    )
    return "\n".join([head, *rows])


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
