"""`model.name=tiny`: imitate reference solutions, and stop part-way so that RL has something left to do."""

import asyncio
import logging
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock
import torch

from sapwood.chat.calls import as_reply
from sapwood.config.harness import SHAPING_THE_PROMPT, HarnessSettings
from sapwood.config.models import ModelSettings
from sapwood.config.roles import RoleSettings
from sapwood.config.settings import TINY, LearnerSettings
from sapwood.core.cache import cache_folder
from sapwood.core.digest import digest
from sapwood.core.env import Env
from sapwood.core.episode import Credited, Episode, Score, demonstration_episode
from sapwood.core.errors import InputError
from sapwood.core.heartbeat import Heartbeat
from sapwood.core.redaction import redact
from sapwood.core.task import Task
from sapwood.envs.live import Outage
from sapwood.envs.scripted import ScriptedEpisode, reference_of
from sapwood.eval.scores import summarise
from sapwood.learn.batches import weigh
from sapwood.learn.learner import Learner
from sapwood.model.policy import Policy, load_policy
from sapwood.model.tiny import fit_tokenizer, untrained_model
from sapwood.rollout.loaded_env import LoadedEnv
from sapwood.rollout.task_order import evaluation_requests
from sapwood.runs.atomic import replacing
from sapwood.runs.folder import RunFolder
from sapwood.runtime.context import RunContext
from sapwood.runtime.local_agent import LocalAgent
from sapwood.train.monitor import NothingScored
from sapwood.train.provenance import state_digest

log = logging.getLogger(__name__)

VERSION = 3  # of this procedure; a new one starts a new cache
TARGET = (0.25, 0.35)  # inside 0.2 to 0.4, as success on other tasks will differ a little
DEMONSTRATIONS = 1000
PROBE_TASKS = 200
MIN_PROBE_TASKS = 20
BATCH = 16
LR = 3e-3
STEPS_PER_PROBE = 16
MAX_STEPS = 1500
MAX_BISECTIONS = 10
SHARPENING = 2.5
RANDOM_GAMES, MAX_RANDOM_MOVES = 200, 50  # for the vocabulary of a game

Band = tuple[float, float]
Shown = Sequence[tuple[LoadedEnv, Task, ScriptedEpisode]]


def starting_policy(run: RunContext, settings: ModelSettings) -> Policy:
    return load_policy(starting_model(run, settings), run.recipe.seed)


def starting_model(run: RunContext, settings: ModelSettings) -> ModelSettings:
    """With a folder in the place of `tiny`."""
    if settings.name != TINY:
        return settings
    return settings.model_copy(update={"name": str(run.tiny or tiny_model(run))})


def with_own_start(run: RunContext, folder: RunFolder) -> RunContext:
    """A run of `tiny` resumes from the model that it started from, though a new run would get another."""
    if run.recipe.model.name != TINY or not folder.holds_run:
        return run
    recorded = folder.manifest().attempts[-1].parts.model
    roles = [name for name in run.roles if run.local_model_of(name, run.recipe.model)]
    cached = [config.parent for config in cache_folder(TINY).glob("[!.]*/config.json")]
    usual = _cache_entry(_as_taught(run), TARGET)
    cached.sort(key=lambda path: (path == usual, path.stat().st_mtime), reverse=True)
    for path in filter(Path.is_dir, [folder.start, *cached]):  # the first release kept no copy
        try:
            weights = load_policy(ModelSettings(name=str(path), device="cpu"), seed=0).digest
        except InputError:  # it is damaged
            continue
        if recorded in (weights, digest(weights, dict.fromkeys(roles, weights))):
            return replace(run, tiny=path)
    return run


def tiny_model(run: RunContext, target: Band = TARGET) -> Path:
    """The folder of the warm-started model for these environments and prompts, made on first use."""
    run = _as_taught(run)
    run.require("train")
    folder = _cache_entry(run, target)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            policy = _warm_start(run, target)
            with replacing(folder) as draft:
                policy.export(draft)
    return folder


def _as_taught(run: RunContext) -> RunContext:
    """Without the environments that are only evaluated, and their roles."""
    trained = {name for loaded_env in run.envs if loaded_env.team for name in loaded_env.team.roles}
    roles = {name: role for name, role in run.recipe.roles.items() if name in trained}
    return replace(run, ood=(), recipe=run.recipe.model_copy(update={"roles": roles}))


def _cache_entry(run: RunContext, target: Band) -> Path:
    """Named by all that shapes the model. That includes the verifier, which says when to stop."""
    prompt = run.recipe.harness.model_dump(include=SHAPING_THE_PROMPT)
    prompt |= {f"roles.{name}": keys for name, keys in _role_prompts(run).items()}
    sources = [loaded_env.tasks.source for loaded_env in run.envs]
    verifiers = [
        (source.kind.__qualname__, source.files_digest(), [rewards.digest for rewards in source.rewards])
        for source in sources
    ]
    key = digest(VERSION, run.tasks_digest, state_digest(run), verifiers, prompt, target, _least_probe(run))
    return cache_folder(TINY) / key


def _least_probe(run: RunContext) -> int:
    """Fewer dev tasks measure too roughly, and it may never solve them, however well it learns the rest."""
    return MIN_PROBE_TASKS if run.recipe.tasks_version > 1 else 1  # a stored run needs its start again


def _warm_start(run: RunContext, target: Band) -> Policy:
    rng = random.Random(0)
    shown = run.wait(_demonstrate(run, rng))
    tokenizer = fit_tokenizer(map(redact, _texts(run, shown)))
    policy = Policy(untrained_model(tokenizer), tokenizer, ModelSettings(name=TINY, device="cpu"))
    if all(map(_is_a_game, run.envs)):  # to imitate random moves, it would learn to read nothing
        log.info("tiny starts untrained, as there are no reference solutions.")
        return policy
    agent = LocalAgent(_with_room_for(shown, run, tokenizer), policy)
    lessons = [
        Credited(
            demonstration_episode(
                agent.harnesses[loaded_env.label].for_task(task).demonstration_turns(played)
            ),
            1.0,
        )
        for loaded_env, task, played in shown
    ]
    most = PROBE_TASKS // len(run.envs) or 1
    datasets = zip(run.datasets("dev", most), run.datasets("train", most), strict=True)
    least = _least_probe(run)
    probe = evaluation_requests(
        [dev if len(dev.tasks) >= least else train for dev, train in datasets], seed=0
    )
    learner = Learner(policy, LearnerSettings(micro_batch_tokens=4096))

    def imitate() -> None:
        learner.learn([weigh(rng.choices(lessons, k=BATCH))], LR)

    # Where the verifier accepts no reference that we can write, the aim is to give that reference.
    unverified = {loaded_env.label: loaded_env for loaded_env in run.envs if not _is_a_game(loaded_env)}
    for loaded_env, _, played in shown:
        if played.solved:
            unverified.pop(loaded_env.label, None)

    def measure() -> float:
        episodes = [
            _scored_by_reference(episode, unverified[episode.env]) if episode.env in unverified else episode
            for episode in agent.play(probe, 0.0)
        ]
        if (success := summarise(episodes).success) is None:
            raise NothingScored(episodes, "of the warm start")
        return success

    success = _train_to_target(list(policy.trained.values()), imitate, measure, target)
    # Half-trained, it is so unsure that its samples would rarely succeed. Greedy replies stay the same.
    policy.network.model.base_model.norm.weight.data *= SHARPENING
    if target[0] <= success <= target[1]:
        verb = "gives the answer to" if unverified else "solves"
        log.info("tiny %s %.0f%% of %d tasks.", verb, 100 * success, len(probe))
    else:
        log.warning(
            "tiny solves %.0f%% after its warm start, not 20 to 40%%: RL may show little.", 100 * success
        )
    return policy


def _scored_by_reference(episode: Episode, loaded_env: LoadedEnv) -> Episode:
    replies = [turn.reply.split() for turn in episode.actions]
    reference = [str(move).split() for move in reference_of(episode.task, loaded_env.tasks.env)]
    return replace(episode, score=Score(float(replies == reference)))


def _train_to_target(
    weights: Sequence[torch.Tensor], step: Callable[[], None], measure: Callable[[], float], target: Band
) -> float:
    """Success can leap past the target in a few steps, so bisect the line that the weights last moved on."""
    steps, success, heartbeat = 0, 0.0, Heartbeat()
    while success < target[0] and steps < MAX_STEPS:
        below = [weight.detach().clone() for weight in weights]
        for _ in range(stride := max(STEPS_PER_PROBE, steps // 8)):
            step()
        steps, success = steps + stride, measure()
        if heartbeat.is_due():
            log.info("After %d of at most %d steps, it solves %.0f%%.", steps, MAX_STEPS, 100 * success)
    if success > target[1]:
        above = [weight.detach().clone() for weight in weights]
        for _ in range(MAX_BISECTIONS):
            middle = [torch.lerp(low, high, 0.5) for low, high in zip(below, above, strict=True)]
            for weight, values in zip(weights, middle, strict=True):
                weight.data.copy_(values)
            if target[0] <= (success := measure()) <= target[1]:
                break
            below, above = (middle, above) if success < target[0] else (below, middle)
    return success


async def _demonstrate(run: RunContext, rng: random.Random) -> Shown:
    chosen: list[tuple[LoadedEnv, Task]] = []
    for loaded_env, dataset in zip(run.envs, run.datasets("train"), strict=True):
        count = min(DEMONSTRATIONS // len(run.envs) or 1, len(dataset.tasks))
        tasks = (
            rng.choices(dataset.tasks, k=RANDOM_GAMES)
            if _is_a_game(loaded_env)
            else rng.sample(dataset.tasks, count)
        )
        chosen += [(loaded_env, task) for task in tasks]
    log.info("Warm-starting tiny on %d scripted episodes. This happens once.", len(chosen))
    seats = asyncio.Semaphore(min(16, run.recipe.rollout.concurrency))

    async def seated(seed: int, loaded_env: LoadedEnv, task: Task) -> tuple[LoadedEnv, Task, ScriptedEpisode]:
        async with seats:
            playing = (
                _at_random(loaded_env, task, seed) if _is_a_game(loaded_env) else loaded_env.demonstrate(task)
            )
            return loaded_env, task, await playing

    return await asyncio.gather(*(seated(seed, *one) for seed, one in enumerate(chosen)))


def _is_a_game(loaded_env: LoadedEnv) -> bool:
    return bool(loaded_env.team) and type(loaded_env.tasks.env).reference is Env.reference


async def _at_random(loaded_env: LoadedEnv, task: Task, seed: int) -> ScriptedEpisode:
    rng = random.Random(seed)
    try:
        async with loaded_env.pool.open(task) as live:
            played = ScriptedEpisode(await live.reset(seed))
            while not played.done and len(played.exchanges) < MAX_RANDOM_MOVES:
                await played.play_move(rng.choice(await live.allowed_actions()), live, loaded_env.tasks.env)
    except Outage as outage:
        raise InputError(
            f"model.name=tiny needs reference(task), or options in every Ask. On task {task.id}, {outage}.",
            "tasks",
        ) from None
    return played


def _texts(run: RunContext, shown: Shown) -> Iterator[str]:
    prompts = {loaded_env.label: loaded_env.prompt(run.recipe.harness, "line") for loaded_env in run.envs}
    yield from (prompt.system_text() for prompt in prompts.values())
    for loaded_env in run.envs:
        if loaded_env.team:
            for role in loaded_env.team.roles:
                yield replace(loaded_env, role=role).prompt(run.recipe.harness, "line").system_text()
    for loaded_env, _, played in shown:
        yield from (message.text for message in played.opening)
        for exchange in played.exchanges:
            yield from (as_reply(exchange.move, prompts[loaded_env.label].call_format), *exchange.results)
            yield from [exchange.ask.text] if exchange.ask else ()


def _with_room_for(shown: Shown, run: RunContext, tokenizer: Any) -> RunContext:
    """The venue with limits that fit the solutions, so that the cached model owes nothing to a run's own."""
    calls = {
        loaded_env.label: loaded_env.prompt(run.recipe.harness, "line").call_format for loaded_env in run.envs
    }
    replies = {
        as_reply(turn.move, calls[loaded_env.label])
        for loaded_env, _, played in shown
        for turn in played.exchanges
    }
    settings = HarnessSettings(
        **run.recipe.harness.model_dump(include=SHAPING_THE_PROMPT),
        max_turns=1 + max(played.turns for *_, played in shown),
        max_turn_tokens=4 + max(len(tokenizer.encode(reply)) for reply in replies),
    )
    rollout = run.recipe.rollout.model_copy(update={"cache_gb": None})
    roles = {name: RoleSettings(weights="shared", harness=keys) for name, keys in _role_prompts(run).items()}
    changes = {"harness": settings, "rollout": rollout, "layers": (), "roles": roles}
    return replace(run, recipe=run.recipe.model_copy(update=changes), endpoints={})


def _role_prompts(run: RunContext) -> dict[str, dict[str, Any]]:
    """It learns every role, whoever is to play it."""
    return {
        name: {key: value for key, value in role.harness.items() if key in SHAPING_THE_PROMPT}
        for name, role in run.roles.items()
    }
