"""Few-shot examples, made by playing the reference solutions of tasks."""

from dataclasses import replace

from sapwood.config.base import replace_keys
from sapwood.config.settings import Recipe
from sapwood.core.errors import InputError
from sapwood.core.task import Task
from sapwood.envs.scripted import ScriptedEpisode, is_guessed, play_reference
from sapwood.rollout.loaded_env import LoadedEnv
from sapwood.runtime.context import RunContext


def with_examples(run: RunContext) -> RunContext:
    """Give each environment its few-shot examples, if any harness shows them."""
    roles = run.recipe.roles.values()
    are_shown = run.recipe.harness.examples or any(role.harness.get("examples") for role in roles)

    def add_examples(env: LoadedEnv) -> LoadedEnv:
        if env.examples or not are_shown:
            return env
        examples = [run.wait(play_solution(env, task)) for task in env.tasks.examples()]
        return replace(env, examples=examples)

    return replace(run, envs=list(map(add_examples, run.envs)), ood=list(map(add_examples, run.ood)))


def without_examples(recipe: Recipe) -> Recipe:
    """Turn the examples off, for a caller to which a broken one is a finding and no reason to refuse."""
    return replace_keys(recipe, {"harness.examples": False})


async def play_solution(env: LoadedEnv, task: Task) -> ScriptedEpisode:
    """Play the task's reference solution, and insist that it earns full success if that can be known."""
    played = await play_reference(task, env.tasks.env, env.pool)
    if not played:
        problem = "is missing: few-shot examples and model.name=tiny need reference(task)"
    elif played.solved or is_guessed(task, env.pool) or played.has_no_success:
        return played
    else:
        problem = played.verdict
    raise InputError(f"The reference solution of task {task.id} {problem}. Fix the environment.", "tasks")
