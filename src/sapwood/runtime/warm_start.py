"""Trains `tiny`: it imitates reference solutions, and stops part-way so that RL has something left to do."""

import asyncio
import logging
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from sapwood.chat.calls import as_reply
from sapwood.config.base import replace_keys
from sapwood.config.harness import SHAPING_THE_PROMPT, HarnessSettings
from sapwood.config.models import ModelSettings
from sapwood.config.roles import RoleSettings
from sapwood.config.settings import TINY, LearnerSettings
from sapwood.core.env import Env
from sapwood.core.episode import Credited, Episode, Score, demonstration_episode
from sapwood.core.errors import InputError
from sapwood.core.heartbeat import Heartbeat
from sapwood.core.redaction import redact
from sapwood.core.task import Task
from sapwood.envs.live import Outage
from sapwood.envs.scripted import ScriptedEpisode, reference_of
from sapwood.learn.batches import weighted_rows
from sapwood.learn.learner import Learner
from sapwood.model.policy import Policy
from sapwood.model.tiny import fit_tokenizer, untrained_model
from sapwood.rollout.harnesses import prompt_for
from sapwood.rollout.loaded_env import LoadedEnv
from sapwood.rollout.outcomes import NothingScored, mean_success
from sapwood.rollout.task_order import RolloutRequest, evaluation_requests
from sapwood.runtime.context import RunContext
from sapwood.runtime.examples import play_solution
from sapwood.runtime.local_agent import LocalAgent

log = logging.getLogger(__name__)

VERSION = 3  # of this procedure; a new one starts a new cache
TARGET = (0.25, 0.35)  # inside 0.2 to 0.4, as success on other tasks will differ a little
DEMONSTRATIONS = 1000
MAX_CONCURRENCY = 16  # while they are played
RANDOM_GAMES = 200  # stand in for demonstrations where there are none, to give the vocabulary
MAX_RANDOM_MOVES = 50
SPARE_TURN_TOKENS = 4  # beyond the longest demonstrated reply

BATCH = 16
MICRO_BATCH_TOKENS = 4096
LR = 3e-3
MAX_STEPS = 1500

# A probe measures success with greedy replies.
PROBE_TASKS = 200
MIN_PROBE_TASKS = 20
MIN_STEPS_PER_PROBE = 16
STEPS_PER_PROBE_DIVISOR = 8  # later on, it trains for this fraction of the steps so far between probes
MAX_BISECTIONS = 10

LOGIT_SCALE = 2.5

Band = tuple[float, float]  # the lowest and the highest success at which training may stop


@dataclass(frozen=True)
class _ScriptedTask:
    """A task with the episode in which its reference solution, or random moves, were played."""

    env: LoadedEnv
    task: Task
    episode: ScriptedEpisode


def warm_start(run: RunContext, target: Band) -> Policy:
    """Make a tokenizer and a model for the run's environments, and train it until success is in `target`."""
    # The run's seed is not used, so that runs with any seed can share one cached model.
    rng = random.Random(0)
    scripts = run.wait(_play_scripts(run, rng))
    tokenizer = fit_tokenizer(map(redact, _texts(run.envs, run.recipe.harness, scripts)))
    policy = Policy(untrained_model(tokenizer), tokenizer, ModelSettings(name=TINY, device="cpu"))
    if all(map(_is_a_game, run.envs)):  # by imitating random moves, it would learn to read nothing
        log.info("tiny starts untrained, as there are no reference solutions.")
        return policy

    agent = LocalAgent(_with_limits_for(scripts, run, tokenizer), policy)
    demonstrations = []
    for script in scripts:
        harness = agent.harnesses[script.env.label].for_task(script.task)
        turns = harness.demonstration_turns(script.episode)
        demonstrations.append(Credited(demonstration_episode(turns), advantage=1.0))
    probe = _probe_requests(run)
    learner = Learner(policy, LearnerSettings(micro_batch_tokens=MICRO_BATCH_TOKENS))

    # Where the verifier accepts no reference that we can write, the aim is to give that reference.
    verified = {script.env.label for script in scripts if script.episode.solved}
    unverified = {env.label: env for env in run.envs if env.label not in verified and not _is_a_game(env)}

    def train_step() -> None:
        batch = rng.choices(demonstrations, k=BATCH)
        learner.learn([weighted_rows(batch)], LR)

    def measure() -> float:
        episodes = [
            _scored_by_reference(episode, unverified[episode.env]) if episode.env in unverified else episode
            for episode in agent.play(probe, temperature=0.0)
        ]
        success = mean_success(episodes)
        if success is None:
            raise NothingScored(episodes, "of the warm start")
        return success

    success = _train_to_target(list(policy.trained.values()), train_step, measure, target)
    # Half-trained, it is so unsure that its samples would rarely succeed. Scaling the last norm scales the
    # logits, which leaves greedy replies as they are.
    policy.network.model.base_model.norm.weight.data *= LOGIT_SCALE

    low, high = target
    if low <= success <= high:
        verb = "gives the answer to" if unverified else "solves"
        log.info("tiny %s %.0f%% of %d tasks.", verb, 100 * success, len(probe))
    else:
        log.warning(
            "tiny solves %.0f%% after its warm start, not 20 to 40%%: RL may show little.", 100 * success
        )
    return policy


def min_probe_tasks(tasks_version: int) -> int:
    """Return the fewest dev tasks that serve as a probe. With fewer, training tasks do.

    A handful measure too roughly, and the model may never solve them, however well it learns the rest.
    """
    # A run that was stored under the first version must get the same starting model again.
    return MIN_PROBE_TASKS if tasks_version > 1 else 1


def role_prompt_keys(roles: Mapping[str, RoleSettings]) -> dict[str, dict[str, Any]]:
    """Return the harness keys with which each role changes its prompt."""
    return {
        name: {key: value for key, value in role.harness.items() if key in SHAPING_THE_PROMPT}
        for name, role in roles.items()
    }


def _probe_requests(run: RunContext) -> list[RolloutRequest]:
    tasks_per_env = max(1, PROBE_TASKS // len(run.envs))
    min_tasks = min_probe_tasks(run.recipe.tasks_version)
    splits = zip(run.datasets("dev", tasks_per_env), run.datasets("train", tasks_per_env), strict=True)
    datasets = [dev if len(dev.tasks) >= min_tasks else train for dev, train in splits]
    return evaluation_requests(datasets, seed=0)


def _scored_by_reference(episode: Episode, env: LoadedEnv) -> Episode:
    replies = [turn.reply.split() for turn in episode.actions]
    reference = [str(move).split() for move in reference_of(episode.task, env.tasks.env)]
    return replace(episode, score=Score(float(replies == reference)))


def _train_to_target(
    weights: Sequence[torch.Tensor],
    train_step: Callable[[], None],
    measure: Callable[[], float],
    target: Band,
) -> float:
    """Train until success reaches the target, and return the success of the weights that are left."""
    low, high = target
    heartbeat = Heartbeat()
    steps = 0
    success = 0.0
    while success < low and steps < MAX_STEPS:
        # These are the last weights known to be under the target, from which a bisection would start.
        below = [weight.detach().clone() for weight in weights]
        stride = max(MIN_STEPS_PER_PROBE, steps // STEPS_PER_PROBE_DIVISOR)
        for _ in range(stride):
            train_step()
        steps += stride
        success = measure()
        if heartbeat.is_due():
            log.info("After %d of at most %d steps, it solves %.0f%%.", steps, MAX_STEPS, 100 * success)
    if success <= high:
        return success

    # Success can leap past the target in a few steps, so bisect the line on which the weights last moved.
    above = [weight.detach().clone() for weight in weights]
    for _ in range(MAX_BISECTIONS):
        middle = [torch.lerp(start, end, 0.5) for start, end in zip(below, above, strict=True)]
        for weight, values in zip(weights, middle, strict=True):
            weight.data.copy_(values)
        success = measure()
        if success < low:
            below = middle
        elif success > high:
            above = middle
        else:
            break
    return success


async def _play_scripts(run: RunContext, rng: random.Random) -> list[_ScriptedTask]:
    """Play the reference solutions of some training tasks, or random games where there are none."""
    tasks_per_env = max(1, DEMONSTRATIONS // len(run.envs))
    chosen: list[tuple[LoadedEnv, Task]] = []
    for env, dataset in zip(run.envs, run.datasets("train"), strict=True):
        if _is_a_game(env):
            tasks = rng.choices(dataset.tasks, k=RANDOM_GAMES)
        else:
            tasks = rng.sample(dataset.tasks, min(tasks_per_env, len(dataset.tasks)))
        chosen += [(env, task) for task in tasks]
    log.info("Warm-starting tiny on %d scripted episodes. This happens once.", len(chosen))
    slots = asyncio.Semaphore(min(MAX_CONCURRENCY, run.recipe.rollout.concurrency))

    async def play(env: LoadedEnv, task: Task, seed: int) -> _ScriptedTask:
        async with slots:
            if _is_a_game(env):
                return _ScriptedTask(env, task, await _play_at_random(env, task, seed))
            return _ScriptedTask(env, task, await play_solution(env, task))

    return await asyncio.gather(*(play(env, task, seed) for seed, (env, task) in enumerate(chosen)))


def _is_a_game(env: LoadedEnv) -> bool:
    """Say whether it is a team without reference solutions."""
    return bool(env.team) and type(env.tasks.env).reference is Env.reference


async def _play_at_random(env: LoadedEnv, task: Task, seed: int) -> ScriptedEpisode:
    rng = random.Random(seed)
    try:
        async with env.pool.open(task) as live:
            episode = ScriptedEpisode(await live.reset(seed))
            while not episode.done and len(episode.exchanges) < MAX_RANDOM_MOVES:
                move = rng.choice(await live.allowed_actions())
                await episode.play_move(move, live, env.tasks.env)
    except Outage as outage:
        raise InputError(
            f"model.name=tiny needs reference(task), or options in every Ask. On task {task.id}, {outage}.",
            "tasks",
        ) from None
    return episode


def _texts(
    envs: Sequence[LoadedEnv], harness: HarnessSettings, scripts: Sequence[_ScriptedTask]
) -> Iterator[str]:
    """Yield all that the model reads or writes in the scripts, for the tokenizer to be fitted to."""
    prompts = {env.label: prompt_for(env, harness, "line") for env in envs}
    for prompt in prompts.values():
        yield prompt.system_text()
    for env in envs:
        if env.team:
            for role in env.team.roles:
                yield prompt_for(replace(env, role=role), harness, "line").system_text()
    for script in scripts:
        for message in script.episode.opening:
            yield message.text
        for exchange in script.episode.exchanges:
            yield as_reply(exchange.move, prompts[script.env.label].call_format)
            yield from exchange.results
            if exchange.ask:
                yield exchange.ask.text


def _with_limits_for(scripts: Sequence[_ScriptedTask], run: RunContext, tokenizer: Any) -> RunContext:
    """Set limits that fit the scripts, so that the cached model owes nothing to the limits of one run."""
    recipe = run.recipe
    call_formats = {env.label: prompt_for(env, recipe.harness, "line").call_format for env in run.envs}
    replies = {
        as_reply(exchange.move, call_formats[script.env.label])
        for script in scripts
        for exchange in script.episode.exchanges
    }
    harness = HarnessSettings(
        **recipe.harness.model_dump(include=SHAPING_THE_PROMPT),
        max_turns=1 + max(script.episode.turns for script in scripts),
        max_turn_tokens=SPARE_TURN_TOKENS + max(len(tokenizer.encode(reply)) for reply in replies),
    )
    # The one model learns every role, whoever is to play it later.
    roles = {
        name: RoleSettings(weights="shared", harness=keys)
        for name, keys in role_prompt_keys(run.roles).items()
    }
    changes = {"harness": harness, "rollout.cache_gb": None, "layers": (), "roles": roles}
    return replace(run, recipe=replace_keys(recipe, changes), endpoints={})
