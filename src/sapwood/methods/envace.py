"""EnvACE: the model also simulates the environment. Some episodes are replayed, to see how far off it is."""

import contextlib
import math
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from statistics import fmean
from typing import Literal

from pydantic import Field

from sapwood.algorithms import Models, Needs, Options, piece
from sapwood.algorithms.baselines import credit_turns, for_each_turn, normalise_within
from sapwood.algorithms.bound_piece import BoundPiece
from sapwood.chat.models import ChatModel
from sapwood.config.base import Share
from sapwood.config.settings import Recipe
from sapwood.core.background import gather
from sapwood.core.episode import Credited, Episode, Group
from sapwood.core.errors import InputError
from sapwood.core.metrics import Metrics
from sapwood.core.task import Task
from sapwood.envs.layers.stack import LayeredTask
from sapwood.envs.live import EpisodeEnv, Outage
from sapwood.envs.scripted import ScriptedEpisode
from sapwood.harness.simulation import SimulatedEnv, Simulator
from sapwood.rollout.table import Slot, Table

COMPARED_WORDS = 500  # difflib takes quadratic time


class EnvaceOptions(Options):
    simulator: Literal["policy", "frozen"] = Field(
        default="policy",
        description="Who simulates the environment: the `policy`, or a `frozen` copy of the starting "
        "model. Either has `prediction_tokens` for an answer.",
    )
    replay_share: Share = Field(
        default=0.25,
        description="The share of a group's imagined episodes whose actions are replayed in the real "
        "environment.",
    )


@dataclass(frozen=True)
class _Replay:
    """An imagined episode beside the same actions in the real environment."""

    results: list[tuple[str, str]]  # of each action: as imagined, and as it really was
    imagined_success: float
    real_success: float


def _check_recipe(recipe: Recipe, *, pieces: Mapping[str, BoundPiece]) -> None:
    plan = f"The plan {recipe.algorithm.plan}"
    credit = pieces["credit"]
    if credit.is_declared and not credit.needs.separates_roles:
        raise InputError(f"{plan} gives episodes of two roles; set algorithm.credit=roles.", "algorithm")
    if recipe.harness.search:
        raise InputError(
            f"{plan} needs episodes of one attempt. Leave harness.search out, or set algorithm.plan=groups.",
            "algorithm",
        )
    if recipe.harness.function or recipe.harness.allowed_actions:
        raise InputError(
            f"{plan} needs the built-in harness, and free replies. "
            "Leave out harness.function and harness.allowed_actions.",
            "algorithm",
        )


def _load_simulator(models: Models, *, options: EnvaceOptions) -> ChatModel | None:
    return models.starting_model() if options.simulator == "frozen" else None


@piece(
    "plan",
    "imagine",
    needs=Needs(whole_step=True, single_agent=True, replays_reference=True),
    checks=[_check_recipe],
    extras={"frozen_model": _load_simulator},
)
async def imagine(
    table: Table,
    *,
    tasks_per_step: int,
    group_size: int,
    prediction_tokens: int,
    frozen_model: ChatModel | None,
    options: EnvaceOptions,
) -> list[Group]:
    """Play each group against the simulator. It holds the agent's episodes, and the simulator's."""
    replays: list[_Replay] = []

    async def play(slot: Slot) -> Group:
        reference = await table.play_reference_solution(slot)
        if reference is None or not reference.solved:
            return Group(slot.id, (table.record_bad_reference(slot, "imagined", reference),))
        simulator = Simulator(
            client=table.harness(slot.env).client,
            tools=table.env(slot.env).tools,
            examples=[reference],
            max_tokens=prediction_tokens,
            temperature=table.recipe.rollout.temperature,
            frozen_model=frozen_model,
        )
        played = await _play_simulated(table, slot, group_size, simulator, reference)

        to_replay = played[: math.ceil(options.replay_share * group_size)]
        replayed = await gather(_replay(table, episode, env) for episode, env in to_replay)
        replays.extend(filter(None, replayed))

        # Both roles get the same score, so the simulator gains nothing by announcing success.
        of_simulator = [
            table.record(slot, "prediction", env.turns, episode.score)
            for episode, env in played
            if env.turns and episode.score
        ]
        return Group(slot.id, (*(episode for episode, _ in played), *of_simulator))

    groups = await gather(map(play, table.deal(tasks_per_step)))
    table.metrics |= _replay_metrics(replays)
    return groups


async def _play_simulated(
    table: Table, slot: Slot, count: int, simulator: Simulator, reference: ScriptedEpisode
) -> list[tuple[Episode, SimulatedEnv]]:
    checklist = [exchange.move for exchange in reference.exchanges]
    envs: list[SimulatedEnv] = []

    @contextlib.asynccontextmanager
    async def open_env(task: Task) -> AsyncIterator[EpisodeEnv]:
        env = SimulatedEnv(simulator, task, reference.opening, checklist)
        envs.append(env)
        yield env

    group = await table.play_wrapped(slot, count, lambda _: LayeredTask(slot.task, open_env))
    by_seed = {env.seed: env for env in envs}
    return [
        (table.log(replace(episode, kind="imagined")), by_seed[episode.seed]) for episode in group.episodes
    ]


async def _replay(table: Table, episode: Episode, simulated: SimulatedEnv) -> _Replay | None:
    """Make the same actions in the real environment. Returns None if either gave no score."""
    real_results = []
    try:
        async with table.pool(episode.env).open(episode.task) as env:
            await env.reset(0)  # the seed of the reference, whose opening the agent was shown
            for action in simulated.actions:
                step = await env.step(action)
                real_results.append("\n".join(step.observation).strip())
                if step.done:
                    break
            real_score = await env.verify()
    except Outage as outage:
        table.report_failure(outage.failure, episode.task)
        return None
    if episode.score is None:
        return None
    results = list(zip(simulated.results, real_results, strict=False))
    return _Replay(results, episode.score.outcome, real_score.outcome)


def _replay_metrics(replays: Sequence[_Replay]) -> Metrics:
    metrics: Metrics = {}
    if replays:
        metrics["imagined/real_success"] = fmean(replay.real_success for replay in replays)
        metrics["imagined/overrating"] = fmean(
            replay.imagined_success - replay.real_success for replay in replays
        )
    results = [pair for replay in replays for pair in replay.results]
    if results:
        metrics["imagined/agreement"] = fmean(imagined == real for imagined, real in results)
        metrics["imagined/similarity"] = fmean(_similarity(imagined, real) for imagined, real in results)
    return metrics


def _similarity(imagined: str, real: str) -> float:
    return SequenceMatcher(None, imagined.split()[:COMPARED_WORDS], real.split()[:COMPARED_WORDS]).ratio()


@piece("credit", "roles", needs=Needs(compares_episodes=True, own_samples=True, separates_roles=True))
def within_roles(groups: Sequence[Group], *, divide_by_std: bool) -> Iterator[Credited]:
    """Compare each turn with the turns of its own role, among all of a task's episodes."""
    for group in groups:
        roles = [turn.role for episode in group.episodes for turn in episode.turns]
        rewards = for_each_turn(group.episodes, group.rewards)
        yield from credit_turns(group.episodes, normalise_within(roles, rewards, divide_by_std=divide_by_std))
