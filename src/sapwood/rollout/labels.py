"""SEAL's labels: why an episode failed, by what it did beside what the reference solution does."""

from collections.abc import Sequence
from typing import Literal

from sapwood.core.env import Action, ToolCall
from sapwood.core.episode import Episode
from sapwood.core.message import images_in
from sapwood.envs.scripted import ScriptedEpisode
from sapwood.harness.harness import Harness

Label = Literal[
    "spurious_tool_call",
    "correct_abstention",
    "empty_turn_model_response",
    "instance_mismatch",
    "response_mismatch",
    "state_mismatch",
    "pass",
]


def label_of(episode: Episode, reference: ScriptedEpisode | None, harness: Harness) -> Label | None:
    """The first that fits. None if the reference or the verifier failed, or there is nothing to compare."""
    if not (episode.score and episode.has_original_task and reference and reference.solved):
        return None
    if any(name.endswith(".start") for name in episode.layers):  # it had only a part of the task
        return None
    actions = [harness.parse_reply(turn.reply) for turn in episode.actions if turn.status != "malformed"]
    called = {call.name for action in actions if isinstance(action, Action) for call in action.calls}
    wanted = {exchange.move.name for exchange in reference.exchanges if isinstance(exchange.move, ToolCall)}
    if harness.prompt.env.tools and not wanted:
        return (
            "spurious_tool_call" if called else "correct_abstention" if episode.solved else "state_mismatch"
        )
    if episode.solved:
        return "pass"
    if not (called if wanted else any(turn.status == "ok" for turn in episode.actions)):
        return "empty_turn_model_response"
    if wanted - called:
        return "instance_mismatch"
    return "state_mismatch" if _has_seen(episode, reference, harness) else "response_mismatch"


def _has_seen(episode: Episode, reference: ScriptedEpisode, harness: Harness) -> bool:
    """All that the reference saw before its last move."""
    seen: Sequence[str] = [
        message.text for turn in episode.actions for message in turn.observation
    ] + episode.results
    told = [
        message
        for exchange in reference.exchanges[:-1]
        for message in harness.exchange_messages(exchange)[1:]
    ]
    has_read = all(any(result.text in text for text in seen) for result in told)
    return has_read and set(images_in(told)) <= set(episode.images)
