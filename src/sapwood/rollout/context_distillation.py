"""A layer's `wean`: what the model got right with its help is imitated without."""

from sapwood.config.layers import Advice
from sapwood.config.settings import Recipe
from sapwood.core.env import Action, Move
from sapwood.core.episode import Episode
from sapwood.envs.live import Outage
from sapwood.envs.pool import EnvPool
from sapwood.envs.scripted import ScriptedEpisode, play_moves
from sapwood.harness.harness import Harness
from sapwood.harness.parts.guards import GuardRefusal, GuardStop

UNAIDED_LAYER = "weaned"  # in the place of such a demonstration's layers


async def unaided_demonstration(
    episode: Episode, recipe: Recipe, harness: Harness, pool: EnvPool
) -> Episode | None:
    """The model's own moves, if they solve the task again in the bare environment."""
    weaning = {
        f"{n}.{one.kind}" for n, one in enumerate(recipe.layers) if isinstance(one, Advice) and one.wean
    }
    if not (episode.solved and episode.has_original_task and weaning.intersection(episode.layers)):
        return None
    played = await replay_valid_actions(episode, harness, pool)
    if not (played.solved and (turns := harness.for_task(episode.task).demonstration_turns(played))):
        return None
    return Episode(
        id=f"{episode.id}.0",
        group_id=episode.group_id,
        task=episode.task,
        seed=episode.seed,
        turns=turns,
        ending="done",
        score=played.score,
        env=episode.env,
        kind="demonstration",
        layers=(UNAIDED_LAYER,),
    )


async def replay_valid_actions(episode: Episode, harness: Harness, pool: EnvPool) -> ScriptedEpisode:
    """Its actions without its mistakes, in the bare environment. Nothing, if they may not be made again."""
    if harness.irreversible_tools:
        return ScriptedEpisode()
    try:
        replies = [
            await harness.guards.passed("output", t.reply) for t in episode.actions if t.status == "ok"
        ]
    except (GuardRefusal, GuardStop, Outage):
        return ScriptedEpisode()
    actions = map(harness.parse_reply, replies)
    moves: list[Move] = [
        move for one in actions if isinstance(one, Action) for move in one.calls or [one.text]
    ]
    return await play_moves(moves, episode.task, harness.prompt.env, pool, seed=episode.seed)
