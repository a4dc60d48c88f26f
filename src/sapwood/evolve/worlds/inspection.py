"""One version of a world as it was found, and whether another is a repair of it."""

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from sapwood.core.episode import Episode
from sapwood.core.errors import InputError
from sapwood.core.task import Task
from sapwood.envs.checks.worlds.blame import Culprit
from sapwood.envs.checks.worlds.examination import Depth, Fault, examine
from sapwood.envs.checks.worlds.failures import attribute
from sapwood.envs.checks.worlds.stage import mention
from sapwood.envs.worlds.diff import Changes
from sapwood.envs.worlds.goals import Goal
from sapwood.envs.worlds.world import World
from sapwood.recipes.settings import Recipe
from sapwood.train.venue import open_venue, without_examples

PASSING = 0.95  # of the claims


@dataclass(frozen=True)
class Inspection:
    world: World
    tasks: Mapping[str, Task]
    depth: Depth
    failing: Sequence[str]  # claims

    @property
    def suspects(self) -> dict[str, Culprit]:
        return {name: fault.culprit for fault in self.depth.faults for name in fault.tasks}

    @property
    def shown(self) -> list[Fault]:
        """To a proposer, which learns nothing of a held-out task."""
        faults = [
            (one, tuple(n for n in one.tasks if self.tasks[n].split == "train")) for one in self.depth.faults
        ]
        return [replace(fault, tasks=own) for fault, own in faults if own or not fault.tasks]

    @property
    def shortfall(self) -> str | None:
        if not (claims := self.depth.claims).of:
            return "The world has no claims, so nothing can vouch for it."
        if claims.passed < PASSING * claims.of:
            return f"Only {claims.passed} of {claims.of} claims pass, and {PASSING:.0%} must."
        return None

    def goal(self, name: str) -> Goal | None:
        with contextlib.suppress(InputError):
            return self.world._goal(self.tasks[name])
        return None


def inspect(recipe: Recipe, episodes: Sequence[Episode] = ()) -> Inspection:
    """Raises `InputError` if the world does not load. The `episodes` of its tasks are played again."""
    with open_venue(without_examples(recipe)) as venue:
        (arena,) = venue.arenas
        world = arena.tasks.env
        assert isinstance(world, World)
        # A fault's evidence is of its first task.
        tasks = sorted([*arena.tasks.tasks, *arena.tasks.examples()], key=lambda task: task.split != "train")
        named = {task.id: task for task in tasks}
        found = venue.wait(examine(world, recipe.env.name, tasks, arena.pool, recipe.rollout.concurrency))
        own = [one for one in episodes if not one.layers and named.get(one.task.id) == one.task]
        return Inspection(world, named, venue.wait(attribute(own, found, arena.pool)), found.failing)


def objection(old: Inspection, new: Inspection) -> str | None:
    """Why `new` is no repair of `old`. Whether enough claims pass is asked once, of all repairs together."""
    if regressed := [says for says in new.failing if says not in old.failing]:
        return f"The claim {regressed[0]!r} fails with it."
    was, now = old.suspects, new.suspects
    for name in old.tasks:
        if weakened := _weakened(name, was.get(name), old, new):
            return f"It weakens a goal of {old.tasks[name].data['template']!r}: {weakened}."
    if spoilt := [name for name in now if name not in was]:
        template = new.tasks[spoilt[0]].data["template"]
        return f"It spoils a task of {template!r}, by a fault of the {now[spoilt[0]]}."
    sizes = [(len(one.failing), len(one.suspects), len(one.depth.faults)) for one in (new, old)]
    return None if sizes[0] < sizes[1] else "It mends nothing."


def _weakened(name: str, culprit: Culprit | None, old: Inspection, new: Inspection) -> str | None:
    if name not in new.tasks:
        return None if culprit in ("data", "task text") else "a task is lost"
    if not (was := old.goal(name)) or not (now := new.goal(name)):
        return None  # if it is `new` that has none, the task is spoilt
    # The values may change only in a goal that was wrong, or with the rows that it is worked out from.
    first, second = (one.world._filling(one.tasks[name]).template for one in (old, new))
    is_same = (first.required, first.answer) == (second.required, second.answer)
    is_free = culprit == "verifier" or is_same
    if _shape(was.required) - _shape(now.required) if is_free else was.required - now.required:
        return "it no longer requires all that it did"
    if _shape(now.allowed) - _shape(was.allowed) or set(now.ignored) - set(was.ignored):
        return "it lets more changes pass"
    if was.forbidden != now.forbidden:
        return "it changes what is to be declined"
    if was.answer is not None and (now.answer is None or (not is_free and now.answer != was.answer)):
        return "it no longer asks for its answer"
    if _tells(new.tasks[name], now) and not _tells(old.tasks[name], was):
        return "its request gives the answer away"
    return None


def _shape(changes: Changes) -> Counter[tuple[str, ...]]:
    """What is changed, apart from the values."""
    return Counter((one.kind, one.table, *(column for column, _ in one.cells)) for one in changes.elements())


def _tells(task: Task, goal: Goal) -> bool:
    return goal.answer is not None and bool(mention(goal.answer).search(task.data["request"]))
