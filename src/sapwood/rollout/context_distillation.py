"""Context distillation, a layer's `wean`: what the model got right with the layer is imitated without it."""

from sapwood.config.layers import Advice
from sapwood.config.settings import Recipe
from sapwood.core.env import Action, Move
from sapwood.core.episode import Episode
from sapwood.envs.live import Outage
from sapwood.envs.pool import EnvPool
from sapwood.envs.scripted import ScriptedEpisode, play_moves
from sapwood.harness.harness import Harness
from sapwood.harness.parts.guards import GuardRefusal, GuardStop

# The method is context distillation, and a layer's key `wean` turns it on. Its product is an unaided
# demonstration: the model's own actions, without the layer's help. That has this name for its `layers`.
UNAIDED_LAYER = "weaned"


async def unaided_demonstration(
    episode: Episode, recipe: Recipe, harness: Harness, pool: EnvPool
) -> Episode | None:
    """A demonstration of the model's own actions, if they also solve the task in the bare environment."""
    distilled_layers = {
        f"{index}.{layer.kind}"
        for index, layer in enumerate(recipe.layers)
        if isinstance(layer, Advice) and layer.wean
    }
    if not (episode.solved and episode.has_original_task and distilled_layers.intersection(episode.layers)):
        return None
    replay = await replay_valid_actions(episode, harness, pool)
    if not replay.solved:
        return None
    turns = harness.for_task(episode.task).demonstration_turns(replay)
    if not turns:
        return None
    return Episode(
        id=f"{episode.id}.0",
        group_id=episode.group_id,
        task=episode.task,
        seed=episode.seed,
        turns=turns,
        ending="done",
        score=replay.score,
        env=episode.env,
        kind="demonstration",
        layers=(UNAIDED_LAYER,),
    )


async def replay_valid_actions(episode: Episode, harness: Harness, pool: EnvPool) -> ScriptedEpisode:
    """Play an episode's actions again in the bare environment, without its mistakes.

    Nothing is played if a tool is irreversible, or if a guard objects.
    """
    if harness.irreversible_tools:
        return ScriptedEpisode()
    valid_turns = [turn for turn in episode.actions if turn.status == "ok"]
    try:
        # A turn holds the reply as it was sampled, so any redaction is applied again.
        replies = [await harness.guards.check("output", turn.reply) for turn in valid_turns]
    except (GuardRefusal, GuardStop, Outage):
        return ScriptedEpisode()
    moves: list[Move] = []
    for reply in replies:
        action = harness.parse_reply(reply)
        if isinstance(action, Action):
            moves += action.calls or [action.text]
    return await play_moves(moves, episode.task, harness.prompt.env, pool, seed=episode.seed)
