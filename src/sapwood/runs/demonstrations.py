"""Verified successes as OpenAI messages, for a model to imitate."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from sapwood.chat.calls import CallFormat
from sapwood.chat.openai_format import openai_messages
from sapwood.chat.reasoning import THINK, style_of_reply
from sapwood.core.episode import Episode
from sapwood.core.message import Message
from sapwood.core.redaction import redact_values

FORMAT = 1


def demonstration_lines(episodes: Iterable[Episode], formats: Mapping[str, CallFormat | None]) -> list[str]:
    """Return a JSON line for each different success. `formats` has each environment's tool format."""
    solved = (episode for episode in episodes if episode.solved and not episode.truncated)
    lines: dict[str, str] = {}
    for episode in solved:
        fields = redact_values(_fields(episode, formats[episode.env]))
        lines.setdefault(json.dumps(fields), json.dumps(fields | {"seed": episode.seed}) + "\n")
    return list(lines.values())


def _fields(episode: Episode, calls: CallFormat | None) -> dict[str, Any]:
    messages: list[Message] = []
    weights: list[int] = []  # of the assistant's messages. Few-shot examples and mistakes are only context
    reasonings = {}  # that are not between <think> tags, by the reply's place
    for turn in episode.actions:
        style = style_of_reply(turn.reply)
        reasoning, text = ("", turn.reply) if style is THINK else style.split(turn.reply)
        messages += [*turn.observation, Message.of("assistant", text)]
        weights += [0 for message in turn.observation if message.speaker == "assistant"]
        reasonings[len(weights)] = reasoning
        weights.append(1 if turn.status == "ok" else 0)
    converted = openai_messages(messages, calls)
    replies = [message for message in converted if message["role"] == "assistant"]
    for place, (reply, weight) in enumerate(zip(replies, weights, strict=True)):
        reply["weight"] = weight
        if reasonings.get(place):  # the student may be of another family
            reply["content"] = THINK.write(reasonings[place], reply["content"])
    source = {"format": FORMAT, "env": episode.env, "task": episode.task.id, "split": episode.task.split}
    return source | {"messages": converted, "tools": calls.schemas() if calls else []}
