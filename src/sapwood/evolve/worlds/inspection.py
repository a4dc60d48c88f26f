"""Running the checks on one version of a world."""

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
from sapwood.worlds.definitions import Template
from sapwood.worlds.goals import Goal
from sapwood.worlds.world import World

MIN_PASSING_SHARE = 0.95  # of the claims


@dataclass(frozen=True)
class Inspection:
    """One version of a world, and what the checks found in it."""

    world: World
    tasks: Mapping[str, Task]  # by id
    depth: Depth
    failing_claims: Sequence[str]
    untried: Sequence[str]  # the tools and parameters that no claim or solution uses

    @property
    def faulty_tasks(self) -> dict[str, Culprit]:
        """The part at fault, by the id of each task that has a fault."""
        return {task_id: fault.culprit for fault in self.depth.faults for task_id in fault.tasks}

    @property
    def visible_faults(self) -> list[Fault]:
        """The faults as a proposer may see them, so with nothing of a held-out task."""
        visible = []
        for fault in self.depth.faults:
            training_ids = tuple(task_id for task_id in fault.tasks if self.tasks[task_id].split == "train")
            if training_ids or not fault.tasks:
                visible.append(replace(fault, tasks=training_ids))
        return visible

    @property
    def claims_problem(self) -> str | None:
        """A sentence that says why too few claims pass, or None if enough do."""
        claims = self.depth.claims
        if not claims.of:
            return "The world has no claims, so nothing can vouch for it."
        if claims.passed < MIN_PASSING_SHARE * claims.of:
            return f"Only {claims.passed} of {claims.of} claims pass, and {MIN_PASSING_SHARE:.0%} must."
        return None

    def culprits_of(self, template: str) -> set[Culprit]:
        """Return the parts that are at fault in the tasks of a template."""
        return {fault.culprit for fault in self.depth.faults if self.template_name_of(fault) == template}

    def template_name_of(self, fault: Fault) -> str | None:
        """Name the template whose tasks have the fault. One that only a claim shows has none."""
        return str(self.tasks[fault.tasks[0]].data["template"]) if fault.tasks else None

    def template_of(self, fault: Fault) -> Template | None:
        name = self.template_name_of(fault)
        for template in self.world.templates:
            if template.name == name:
                return template
        return None

    def goal(self, task_id: str) -> Goal | None:
        """Return a task's goal, or None if its template cannot give one."""
        try:
            return self.world._goal(self.tasks[task_id])
        except InputError:
            return None


def inspect_world(recipe: Recipe, episodes: Sequence[Episode] = ()) -> Inspection:
    """Check the recipe's world, and replay these episodes in it. Raises `InputError` if it does not load."""
    with open_run(without_examples(recipe)) as run:
        (loaded_env,) = run.envs
        world = loaded_env.tasks.env
        assert isinstance(world, World)
        # A fault's evidence is of its first task, and a proposer reads that, so training tasks come first.
        tasks = [*loaded_env.tasks.tasks, *loaded_env.tasks.examples()]
        tasks.sort(key=lambda task: task.split != "train")
        tasks_by_id = {task.id: task for task in tasks}

        pool = loaded_env.pool
        audit = run.wait(audit_world(world, recipe.env.name, tasks, pool, recipe.rollout.concurrency))
        depth = run.wait(attribute_failures(_replayable(episodes, tasks_by_id), audit, pool))
        return Inspection(
            world=world, tasks=tasks_by_id, depth=depth, failing_claims=audit.failing, untried=audit.untried
        )


def _replayable(episodes: Sequence[Episode], tasks: Mapping[str, Task]) -> list[Episode]:
    """Keep the episodes without layers whose tasks this version of the world still has."""
    kept = []
    for episode in episodes:
        task = tasks.get(episode.task.id)
        if episode.layers or task is None:
            continue
        # On a changed task the actions still test the tools, but the score no longer tests the request.
        kept.append(episode if task == episode.task else replace(episode, task=task, score=None))
    return kept
