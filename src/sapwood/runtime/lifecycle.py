"""Opens a run, and closes all that it holds when it ends."""

import contextlib
import functools
from collections.abc import Iterator

from sapwood.config.settings import TINY, Recipe
from sapwood.core.background import BackgroundLoop
from sapwood.core.errors import InputError
from sapwood.core.task import sample_tasks
from sapwood.envs.options import open_endpoint
from sapwood.envs.qa import QA
from sapwood.envs.rewards.calibration import CALIBRATION_TASKS
from sapwood.rollout.loaded_env import LoadedEnv
from sapwood.runs.secrets import refuse_hidden
from sapwood.runtime.agent import Agent
from sapwood.runtime.checks import check_harness
from sapwood.runtime.cluster.connection import connected
from sapwood.runtime.commits import Commits
from sapwood.runtime.context import RunContext
from sapwood.runtime.env_loader import EnvLoader
from sapwood.runtime.examples import with_examples
from sapwood.runtime.models import local_helper, open_agent
from sapwood.runtime.process import restoring_process


@contextlib.contextmanager
def open_run(
    recipe: Recipe, *, needs_env: bool = True, commits: Commits | None = None
) -> Iterator[RunContext]:
    """Load and check the recipe's environments. No model loads yet. `commits` are those to keep to."""
    refuse_hidden(recipe)
    if not recipe.env.members and (needs_env or recipe.model.name == TINY):
        reason = "Only `sapwood serve` runs without one" if needs_env else "model.name=tiny is made from one"
        raise InputError(f"The recipe has no environment. {reason}. Set env.name.")

    run = _load(recipe, dict(commits or {}))
    with restoring_process(), contextlib.ExitStack() as stack:
        try:
            check_harness(run)
            _ = run.stacks  # building the layers checks them
            if recipe.cluster.uses_ray:
                stack.enter_context(connected(recipe.cluster))
            if recipe.cluster.env_workers:
                _start_env_workers(run)
            for env in run.all_envs:
                run.wait(_calibrate_rewards(env, recipe.steps, recipe.algorithm.group_size))
            yield with_examples(run)
        finally:
            # Inside the stack, because environments on Ray must close before Ray does.
            run.loop.close(functools.partial(_close, run))


def prepare_helpers(run: RunContext) -> None:
    """Load or reach the models that the environments consult, and those of the roles behind a URL."""
    for env in run.all_envs:
        for model in env.tasks.source.models:
            run.wait(model.prepare())
    for endpoint in run.endpoints.values():
        run.wait(endpoint.prepare())


@contextlib.contextmanager
def agent_for(recipe: Recipe, commits: Commits | None = None) -> Iterator[Agent]:
    """Open the recipe's model in a run of its own, ready to play."""
    with open_run(recipe, commits=commits) as run, open_agent(run, recipe.model) as agent:
        prepare_helpers(run)
        yield agent


def _load(recipe: Recipe, commits: Commits) -> RunContext:
    loader = EnvLoader(functools.partial(local_helper, commits=commits))
    envs = [loader.load(label, settings, recipe) for label, settings in recipe.env.members.items()]
    ood_members = recipe.eval.ood.members if recipe.eval.ood else {}
    ood = [
        loader.load(f"ood/{label}".rstrip("/"), settings, recipe) for label, settings in ood_members.items()
    ]
    endpoints = {
        name: open_endpoint(role.model) for name, role in recipe.roles.items() if role.model and role.url
    }
    return RunContext(recipe, envs, ood, BackgroundLoop(), endpoints, loader, commits=commits)


def _start_env_workers(run: RunContext) -> None:
    """Move the environments to Ray actors, which end with the run's event loop."""
    from sapwood.runtime.cluster.env_workers import EnvWorkers  # needs the extra `ray`

    recipe = run.recipe
    settings = {env.label: env.tasks.source.settings for env in run.all_envs}
    workers = EnvWorkers(settings, recipe)
    run.wait(workers.actors.start(recipe.cluster.env_workers))
    for env in run.all_envs:
        env.pool.make_host = functools.partial(workers.host, env.label)


async def _calibrate_rewards(env: LoadedEnv, steps: int, group_size: int) -> None:
    """Try the user's reward functions, if there are any, and learn in which form they want an answer."""
    grader = env.pool.grader
    if grader and isinstance(env.tasks.env, QA):
        grader.trainer_state.max_steps = steps
        grader.group_size = group_size
        await grader.calibrate(sample_tasks(env.tasks.split("train") or env.tasks.tasks, CALIBRATION_TASKS))
        env.tasks.env.answer_form = grader.answer_form


async def _close(run: RunContext) -> None:
    for env in (*run.all_envs, *run.loader.variants.values()):
        if env.function:
            await env.function.close()
        await env.pool.close()
        await env.tasks.close()
        for model in env.tasks.source.models:
            await model.close()
    for endpoint in run.endpoints.values():
        await endpoint.close()
