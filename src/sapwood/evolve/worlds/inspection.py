"""One version of a world as it was found."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from sapwood.config.settings import Recipe
from sapwood.core.episode import Episode
from sapwood.core.errors import InputError
from sapwood.core.task import Task
from sapwood.runtime.examples import without_examples
from sapwood.runtime.lifecycle import open_run
from sapwood.worlds.checks.attribution import Culprit
from sapwood.worlds.checks.audit import Depth, Fault, audit_world
from sapwood.worlds.checks.failures import attribute_failures
from sapwood.worlds.goals import Goal
from sapwood.worlds.world import World

PASSING = 0.95  # of the claims


@dataclass(frozen=True)
class Inspection:
    world: World
    tasks: Mapping[str, Task]
    depth: Depth
    failing: Sequence[str]  # claims
    untried: Sequence[str]  # tools and parameters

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

    def culprits_of(self, template: str) -> set[Culprit]:
        faults = (fault for fault in self.depth.faults if fault.tasks)
        return {one.culprit for one in faults if self.tasks[one.tasks[0]].data["template"] == template}

    def goal(self, name: str) -> Goal | None:
        with contextlib.suppress(InputError):
            return self.world._goal(self.tasks[name])
        return None


def inspect_world(recipe: Recipe, episodes: Sequence[Episode] = ()) -> Inspection:
    """Raises `InputError` if the world does not load. The `episodes` of its tasks are played again."""
    with open_run(without_examples(recipe)) as run:
        (loaded_env,) = run.envs
        world = loaded_env.tasks.env
        assert isinstance(world, World)
        # A fault's evidence is of its first task.
        tasks = sorted(
            [*loaded_env.tasks.tasks, *loaded_env.tasks.examples()], key=lambda task: task.split != "train"
        )
        named = {task.id: task for task in tasks}
        found = run.wait(
            audit_world(world, recipe.env.name, tasks, loaded_env.pool, recipe.rollout.concurrency)
        )
        # With another request, an episode still tests the tools, and its score no longer tests the words.
        own = [
            one if named[one.task.id] == one.task else replace(one, task=named[one.task.id], score=None)
            for one in episodes
            if not one.layers and one.task.id in named
        ]
        return Inspection(
            world,
            named,
            run.wait(attribute_failures(own, found, loaded_env.pool)),
            found.failing,
            found.untried,
        )
