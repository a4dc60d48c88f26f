"""Sapwood's files of episodes. Only what the doctor needs is decoded, as token ids are most of the bytes."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from sapwood.core.episode import AGENT, ActionStatus, Ending, EpisodeKind, Failure, own_reward
from sapwood.logs.lines import lines_of, parsed
from sapwood.logs.records import Move, Rollout
from sapwood.logs.values import LARGEST, one_answer, whole

_TOOL = re.compile(r'"name"\s*:\s*"([^"]+)"|<function=([^>]+)>')
_LINE_CALL = re.compile(r"\s*([a-z_]+) \S.*\s*")

Number = Annotated[float, msgspec.Meta(ge=-LARGEST, le=LARGEST)]


class _Part(msgspec.Struct, gc=False):
    text: str = ""
    digest: str = ""  # of an image


class _Message(msgspec.Struct, gc=False):
    speaker: str
    content: list[_Part]


class _Turn(msgspec.Struct, gc=False):
    observation: list[_Message]
    reply: str
    reply_ids: list[int]
    status: ActionStatus
    shaping: dict[str, Number]
    role: str = AGENT
    seat: int = 0
    purpose: str = "action"
    endpoint_tokens: Annotated[int, msgspec.Meta(ge=0, le=10**9)] | None = None


class _Score(msgspec.Struct, gc=False):
    success: Number | None
    shaping: dict[str, Number]
    own: dict[str, Number] = {}
    rewards: dict[str, Number] = {}
    judged_by: str | None = None


class _Data(msgspec.Struct, gc=False):
    answer: Any = None


class _Task(msgspec.Struct, gc=False):
    id: str
    data: _Data


class _Episode(msgspec.Struct, gc=False):
    group_id: str
    task: _Task
    turns: list[_Turn]
    ending: Ending
    score: _Score | None
    reward: Number | None
    last_observation: list[_Message]
    failure: Failure | None = None
    env: str = ""
    kind: EpisodeKind = "play"
    expected: str | None = None
    advantages: list[Number | None] | None = None


_DECODER = msgspec.json.Decoder(_Episode)


def read_episodes(path: Path, notes: Counter[str]) -> Iterator[Rollout]:
    """Those that the model played, and no demonstrations or predictions."""
    name = path.name
    step = whole(match[1]) if (match := re.match(r"step-(\d+)", path.name)) else None
    for number, line in enumerate(lines_of(path, notes), 1):
        if (episode := _decoded(line)) and episode.kind == "play":
            yield _rollout(f"{name}:{number}", step, episode)
        elif not episode and line.strip():
            notes[f"Lines of {name} that are cut short or no episode, and were left out"] += 1


def _decoded(line: str) -> _Episode | None:
    try:
        return _DECODER.decode(line)
    except (msgspec.DecodeError, ValueError, RecursionError):
        try:  # strict JSON has no stray surrogates, and no NaN in a task's data
            return msgspec.convert(parsed(line), _Episode)
        except (msgspec.ValidationError, ValueError, OverflowError):
            return None


def _rollout(place: str, step: int | None, episode: _Episode) -> Rollout:
    turns, score, advantages = episode.turns, episode.score, episode.advantages
    acts = [turn.purpose == "action" for turn in turns]
    actions = list(itertools.compress(turns, acts))
    (prompt, images), *results = [
        *(_seen(turn.observation) for turn in actions),
        _seen(episode.last_observation),
    ]
    moves = [
        Move(turn.reply, result, turn.status, _tool(turn.reply), turn.role, seat=turn.seat, images=shown)
        for turn, (result, shown) in zip(actions, results, strict=True)
    ]
    for move, advantage in zip(moves, itertools.compress(advantages or (), acts), strict=False):
        move.advantage = advantage
    channels = _channels(score) if score else {}
    if score:
        for turn in turns:
            for name, value in turn.shaping.items():
                channels[name] = channels.get(name, 0.0) + value
    if score and score.own:
        for move, turn in zip(moves, actions, strict=True):
            if (own := own_reward(score.own, turn.role, turn.seat)) is not None:
                move.reward = sum(channels.values()) - (score.success or 0.0) + own
    credited = [advantage for advantage in advantages or () if advantage is not None]
    return Rollout(
        place,
        f"{episode.env}/{episode.task.id}" if episode.env else episode.task.id,
        prompt,
        moves,
        step,
        group=episode.group_id,
        reward=episode.reward,
        success=score.success if score else None,
        channels=channels,
        ending=episode.ending,
        tokens=sum([turn.endpoint_tokens or len(turn.reply_ids) for turn in turns]),
        answer=episode.expected or one_answer(episode.task.data.answer),
        advantage=sum(credited) / len(credited) if credited else None,
        failure=episode.failure and replace(episode.failure, traceback=""),
        env=episode.env,
        images=images,
    )


def _channels(score: _Score) -> dict[str, float]:
    if score.success is None:
        return dict(score.shaping)
    channels = {"success": score.success, **score.shaping}
    # What is left of the function that gave success is no reward of its own, and would look like one.
    if score.judged_by in score.rewards:
        channels.pop(score.judged_by, None)
    elif score.judged_by and len(score.rewards) == 1:
        channels.update(score.rewards)
    return channels


def _seen(messages: list[_Message]) -> tuple[str, tuple[str, ...]]:
    """The text and the images, without the instructions and worked examples, as in `Turn.seen`."""
    texts: list[str] = []
    images: list[str] = []
    for message in reversed(messages):
        if message.speaker in ("system", "assistant"):
            break
        texts.append("".join([part.text for part in message.content]))
        images[:0] = [part.digest for part in message.content if part.digest]
    return "\n".join(reversed(texts)), tuple(images)


def _tool(reply: str) -> str:
    """The log has the reply, and not the calls that were read from it."""
    match = _LINE_CALL.fullmatch(reply) if len(reply) < 200 else None
    match = match or _TOOL.search(reply[-2000:])
    return match[match.lastindex or 0] if match else ""
