"""`model.name=tiny`: imitate reference solutions, and stop part-way so that RL has something left to do."""

import asyncio
import logging
import os
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock
import torch

from sapwood.chat.transcript import Transcript
from sapwood.core.digest import digest
from sapwood.core.episode import Row
from sapwood.core.errors import InputError
from sapwood.core.message import Message
from sapwood.core.task import Task
from sapwood.learn.batches import WeightedRow
from sapwood.learn.learner import Learner
from sapwood.learn.losses import likelihood
from sapwood.model.policy import Policy
from sapwood.model.tiny import fit_tokenizer, untrained_model
from sapwood.recipes.settings import TINY, HarnessSettings, LearnerSettings, ModelSettings
from sapwood.rollout.harness import Harness
from sapwood.rollout.plan import evaluation_plan
from sapwood.rollout.references import Demonstration, demonstrate
from sapwood.runs.atomic import replacing
from sapwood.runs.folder import without_secrets
from sapwood.train.agent import Agent
from sapwood.train.evaluation import summarise
from sapwood.train.guards import NothingScored
from sapwood.train.stage import Stage

log = logging.getLogger(__name__)

VERSION = 1  # of this procedure; a new one starts a new cache
TARGET = (0.25, 0.35)  # inside 0.2 to 0.4, as success on other tasks will differ a little
DEMONSTRATIONS = 1000
PROBE_TASKS = 200
BATCH = 16
LR = 3e-3
STEPS_PER_PROBE = 16
MAX_STEPS = 1500
MAX_BISECTIONS = 10
SHARPENING = 2.5


def tiny_model(stage: Stage) -> Path:
    """The folder of the warm-started model for this environment and prompt, made on first use."""
    harness = stage.recipe.harness
    key = digest(
        VERSION,
        stage.tasks.digest(),
        stage.tasks.source.code_digest(),
        without_secrets(stage.recipe).env.options,
        stage.prompt.instructions,
        harness.examples,
        harness.tool_format,
    )
    cache = Path(os.environ.get("SAPWOOD_CACHE") or Path.home() / ".cache" / "sapwood").expanduser()
    folder = cache / TINY / key
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot write in {cache}: {error.strerror}. Set SAPWOOD_CACHE to another folder."
        ) from None
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            policy = _warm_start(stage)
            with replacing(folder) as draft:
                policy.export(draft)
    return folder


def _warm_start(stage: Stage) -> Policy:
    rng = random.Random(0)
    training = stage.tasks.split("train")
    tasks = rng.sample(training, min(DEMONSTRATIONS, len(training)))
    log.info("Warm-starting tiny on %d reference solutions. This happens once.", len(tasks))
    demonstrations = stage.loop.submit(_demonstrate_all(stage, tasks)).result()
    texts = [text for shown in demonstrations for turn in shown for text in (*turn.observation, turn.reply)]
    tokenizer = fit_tokenizer([stage.prompt.instructions, *texts])
    policy = Policy(untrained_model(tokenizer), tokenizer, ModelSettings(name=TINY, device="cpu"))
    agent = Agent(_with_room_for(demonstrations, stage, tokenizer), policy)
    rows = [_as_row(demonstration, agent.harness) for demonstration in demonstrations]
    probe = evaluation_plan((stage.tasks.split("dev") or training)[:PROBE_TASKS], seed=0)
    learner = Learner(policy, LearnerSettings(micro_batch_tokens=4096), likelihood)

    def imitate() -> None:
        batch = rng.choices(rows, k=BATCH)
        tokens = sum(len(row.sampled) for row in batch)
        learner.update([WeightedRow(row, 1.0, 1 / tokens) for row in batch], LR)

    def measure() -> float:
        if (success := summarise(episodes := agent.play(probe, 0.0)).success) is None:
            raise NothingScored(episodes, "of the warm start")
        return success

    success = _train_to_target(list(policy.trained.values()), imitate, measure)
    # Half-trained, it is so unsure that its samples would rarely succeed. Greedy replies stay the same.
    policy.network.model.base_model.norm.weight.data *= SHARPENING
    if TARGET[0] <= success <= TARGET[1]:
        log.info("tiny solves %.0f%% of %d tasks.", 100 * success, len(probe))
    else:
        log.warning(
            "tiny solves %.0f%% after its warm start, not 20 to 40%%: RL may show little.", 100 * success
        )
    return policy


def _train_to_target(
    weights: Sequence[torch.Tensor], step: Callable[[], None], measure: Callable[[], float]
) -> float:
    """Success can leap past the target in a few steps, so bisect the line that the weights last moved on."""
    steps, success = 0, 0.0
    while success < TARGET[0] and steps < MAX_STEPS:
        below = [weight.detach().clone() for weight in weights]
        for _ in range(stride := max(STEPS_PER_PROBE, steps // 8)):
            step()
        steps, success = steps + stride, measure()
    if success > TARGET[1]:
        above = [weight.detach().clone() for weight in weights]
        for _ in range(MAX_BISECTIONS):
            middle = [torch.lerp(low, high, 0.5) for low, high in zip(below, above, strict=True)]
            for weight, values in zip(weights, middle, strict=True):
                weight.data.copy_(values)
            if TARGET[0] <= (success := measure()) <= TARGET[1]:
                break
            below, above = (middle, above) if success < TARGET[0] else (below, middle)
    return success


async def _demonstrate_all(stage: Stage, tasks: Sequence[Task]) -> list[Demonstration]:
    seats = asyncio.Semaphore(min(16, stage.recipe.rollout.concurrency))

    async def seated(task: Task) -> Demonstration:
        async with seats:
            return await demonstrate(task, stage.tasks.env, stage.pool, stage.prompt.calls)

    return await asyncio.gather(*map(seated, tasks))


def _with_room_for(demonstrations: Sequence[Demonstration], stage: Stage, tokenizer: Any) -> Stage:
    """The stage with limits that fit the solutions, so that the cached model owes nothing to a run's own."""
    replies = {turn.reply for shown in demonstrations for turn in shown}
    settings = HarnessSettings(
        max_turns=1 + max(map(len, demonstrations)),
        max_turn_tokens=4 + max(len(tokenizer.encode(reply)) for reply in replies),
    )
    recipe = stage.recipe.model_copy(
        update={"harness": settings, "rollout": stage.recipe.rollout.model_copy(update={"cache_gb": None})}
    )
    return replace(stage, recipe=recipe, prompt=replace(stage.prompt, settings=settings))


def _as_row(demonstration: Demonstration, harness: Harness) -> Row:
    transcript, row = Transcript(harness.template), Row()
    for index, turn in enumerate(demonstration):
        opening = (*harness.preamble, Message.of("user", turn.observation[0]))
        transcript.observe(harness.as_messages(turn.observation) if index else opening)
        reply = [*harness.template.encode(turn.reply), *harness.template.stop_ids]
        row.sampled += range(len(transcript.ids), len(transcript.ids) + len(reply))
        transcript.reply(reply, stopped=True)
    return Row(list(transcript.ids), row.sampled, [0.0] * len(row.sampled))
