"""python -m benchmarks.worlds: does `check` blame the right part of a faulty world, and spare a sound one?

It writes benchmarks/results/attribution.json, and skips what that already has.
"""

import argparse
import inspect
import json
import logging
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from pydantic import TypeAdapter

from benchmarks.worlds.faults import DEVELOPED_ON, HELD_OUT
from sapwood import World
from sapwood.config.loader import load_recipe
from sapwood.envs.catalog import find_env
from sapwood.envs.scripted import as_action
from sapwood.evolve.worlds import inspection
from sapwood.train import check
from sapwood.worlds.diff import quoted, tables

PATH = Path(__file__).parents[1] / "results" / "attribution.json"
WORLDS = ("booking", "payments", "mail")
OUTCOMES = ("Its part alone", "Its part and another", "Only another", "Not found")
WEAK = {"check.rollouts": 2, "eval.tasks": 40, "harness.max_turns": 4, "harness.max_turn_tokens": 16}


@dataclass(frozen=True)
class Planted:
    """The kind of a planted fault, and the parts that `check` blames."""

    kind: str
    culprits: list[str]

    @property
    def outcome(self) -> str:
        alone, also, other, none = OUTCOMES
        part = "tool" if self.kind.endswith("tool") else self.kind
        if part in self.culprits:
            return alone if len(self.culprits) == 1 else also
        return other if self.culprits else none


@dataclass(frozen=True)
class Sound:
    """What `check` says of a sound world: the success of three policies, and what it blames."""

    tasks: int
    reference: float
    nothing: float
    stray: float
    faults: int  # that are found in it, once a weak agent has played
    failures: dict[str, int]  # of that agent, by culprit


@dataclass
class Results:
    format: int = 1
    planted: dict[str, Planted] = field(default_factory=dict)
    sound: dict[str, Sound] = field(default_factory=dict)


def load() -> Results:
    return TypeAdapter(Results).validate_json(PATH.read_bytes()) if PATH.exists() else Results()


def planted(world: type[World]) -> Planted:
    name = f"{inspect.getfile(world)}:{world.__name__}"
    # This is the part of `check` that attributes faults.
    depth = inspection.inspect_world(load_recipe("booking", {"env.name": name})).depth
    return Planted(vars(world)["kind"], sorted({fault.culprit for fault in depth.faults}))


def sound(name: str) -> Sound:
    report = check(name, overrides=WEAK)
    assert report.reference_success is not None and report.empty_success is not None
    (depth,) = report.worlds
    return Sound(
        tasks=report.played,
        reference=report.reference_success,
        nothing=report.empty_success,
        stray=with_a_stray_write(name),
        faults=len(depth.faults),
        failures={str(culprit): count for culprit, count in depth.failures.items()},
    )


def with_a_stray_write(name: str) -> float:
    """Return the mean success of the reference solutions, each followed by the loss of one row."""
    world = find_env(load_recipe(name).env)()
    assert isinstance(world, World)
    scores = []
    for number, task in enumerate(world.tasks()):
        world.reset(task, 0)
        for move in world.reference(task) or ():
            world.step(as_action(move, world))
        names = [quoted(table.name) for table in tables(world._state())]
        filled = [table for table in names if world.rows(f"SELECT 1 FROM {table}")]
        table = filled[number % len(filled)]
        world.db.executescript(
            f"PRAGMA foreign_keys = OFF; DELETE FROM {table} WHERE rowid = (SELECT min(rowid) FROM {table})"
        )
        scores.append(world.verify(task).success)
    return fmean(scores)


def table(results: Results) -> str:
    held_out = [results.planted[world.__name__] for world in HELD_OUT]
    kinds = sorted({fault.kind for fault in held_out})
    rows = {kind: [fault for fault in held_out if fault.kind == kind] for kind in kinds}
    rows["All held out"] = held_out
    rows["Those developed on"] = [results.planted[world.__name__] for world in DEVELOPED_ON]
    lines = [["Planted", "Faults", *OUTCOMES], ["---"] * (2 + len(OUTCOMES))]
    for name, faults in rows.items():
        counts = Counter(fault.outcome for fault in faults)
        lines.append([name, str(len(faults)), *(str(counts[outcome]) for outcome in OUTCOMES)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--planted-only", action="store_true", help="without the model, and so the sound worlds"
    )
    arguments = parser.parse_args()
    results = load()
    logging.getLogger("sapwood").setLevel(logging.ERROR)

    def save(name: str, result: object) -> None:
        print(name, result, flush=True)
        PATH.write_text(json.dumps(TypeAdapter(Results).dump_python(results), indent=1) + "\n")

    for world in [*HELD_OUT, *DEVELOPED_ON]:
        name = world.__name__
        if name not in results.planted:
            results.planted[name] = planted(world)
            save(name, results.planted[name])
    if not arguments.planted_only:
        for name in WORLDS:
            if name not in results.sound:
                results.sound[name] = sound(name)
                save(name, results.sound[name])
    print(table(results))


if __name__ == "__main__":
    main()
