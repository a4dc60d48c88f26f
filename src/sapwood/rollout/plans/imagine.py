"""EnvACE: the model also plays the environment. Some episodes are replayed, to see how far it is off."""

import contextlib
import math
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from statistics import fmean

from sapwood.chat.models import ChatModel
from sapwood.core.background import gather
from sapwood.core.episode import Episode, Group
from sapwood.core.task import Task
from sapwood.envs.layers.stack import LayeredTask
from sapwood.envs.live import EpisodeEnv, Outage
from sapwood.harness.simulation import SimulatedEnv, Simulator
from sapwood.rollout.table import Slot, Table


@dataclass(frozen=True)
class _Replay:
    results: list[tuple[str, str]]  # as imagined, and as they really were
    imagined_success: float
    real_success: float


async def imagine(
    table: Table,
    *,
    tasks_per_step: int,
    group_size: int,
    prediction_tokens: int,
    replay_share: float,
    simulator: ChatModel | None,
) -> list[Group]:
    replays: list[_Replay | None] = []

    async def play(slot: Slot) -> Group:
        if not ((reference := await table.reference(slot)) and reference.solved):
            return Group(slot.id, (table.unplayable(slot, "imagined", reference),))
        harness, worlds = table.room.harnesses[slot.env], list[SimulatedEnv]()
        temperature, tools = table.room.recipe.rollout.temperature, harness.prompt.env.tools
        player = Simulator(harness.client, tools, [reference], prediction_tokens, temperature, simulator)

        @contextlib.asynccontextmanager
        async def opener(task: Task) -> AsyncIterator[EpisodeEnv]:
            worlds.append(
                SimulatedEnv(player, task, reference.opening, [e.move for e in reference.exchanges])
            )
            yield worlds[-1]

        played = await table.play_amended(slot, group_size, lambda _: LayeredTask(slot.task, opener))
        by_seed = {world.seed: world for world in worlds}
        pairs = [(table.keep(replace(e, kind="imagined")), by_seed[e.seed]) for e in played.episodes]
        checked = pairs[: math.ceil(replay_share * group_size)]
        replays.extend(await gather(_replay(table, *pair) for pair in checked))
        answers = [
            table.record(slot, "prediction", w.turns, e.score) for e, w in pairs if w.turns and e.score
        ]
        return Group(slot.id, (*(episode for episode, _ in pairs), *answers))

    groups = await gather(map(play, table.deal(tasks_per_step)))
    if known := [replay for replay in replays if replay]:
        table.figures["imagined/real_success"] = fmean(one.real_success for one in known)
        table.figures["imagined/overrating"] = fmean(one.imagined_success - one.real_success for one in known)
    if results := [pair for replay in known for pair in replay.results]:
        table.figures["imagined/agreement"] = fmean(imagined == real for imagined, real in results)
        table.figures["imagined/similarity"] = fmean(_similarity(*pair) for pair in results)
    return groups


async def _replay(table: Table, episode: Episode, world: SimulatedEnv) -> _Replay | None:
    """The same actions in the real environment. None if it failed."""
    real = list[str]()
    try:
        async with table.room.pools[episode.env].open(episode.task) as live:
            await live.reset(0)  # as for the reference, whose opening was shown
            for action in world.actions:
                real.append("\n".join((step := await live.step(action)).observation).strip())
                if step.done:
                    break
            success = (await live.verify()).outcome
    except Outage as outage:
        table.room.runner.log_first_failure(outage.failure, episode.task)
        return None
    return (
        _Replay(list(zip(world.results, real, strict=False)), episode.score.outcome, success)
        if episode.score
        else None
    )


def _similarity(imagined: str, real: str) -> float:
    return SequenceMatcher(None, imagined.split()[:500], real.split()[:500]).ratio()
