"""The reader of Sapwood's own files of episodes.

Token ids and log-probs are most of their bytes, so the structs here name only the fields that the doctor
needs, and msgspec skips the others.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from sapwood.core.episode import AGENT, ActionStatus, Ending, EpisodeKind, Failure, own_reward
from sapwood.logs.lines import parse_json, read_lines
from sapwood.logs.records import Move, Rollout
from sapwood.logs.values import LARGEST, single_answer, to_count

_MAX_LINE_CALL = 200  # characters
_SEARCHED_FOR_A_CALL = 2000  # at the end of a reply
_TAGGED_CALL = re.compile(r'"name"\s*:\s*"([^"]+)"|<function=([^>]+)>')
_LINE_CALL = re.compile(r"\s*([a-z_]+) \S.*\s*")

Number = Annotated[float, msgspec.Meta(ge=-LARGEST, le=LARGEST)]


class _StoredContent(msgspec.Struct, gc=False):
    text: str = ""
    digest: str = ""  # of an image


class _StoredMessage(msgspec.Struct, gc=False):
    speaker: str
    content: list[_StoredContent]


class _StoredTurn(msgspec.Struct, gc=False):
    observation: list[_StoredMessage]
    reply: str
    reply_ids: list[int]
    status: ActionStatus
    shaping: dict[str, Number]
    role: str = AGENT
    seat: int = 0
    purpose: str = "action"
    endpoint_tokens: Annotated[int, msgspec.Meta(ge=0, le=10**9)] | None = None


class _StoredScore(msgspec.Struct, gc=False):
    success: Number | None
    shaping: dict[str, Number]
    own: dict[str, Number] = {}
    rewards: dict[str, Number] = {}
    judged_by: str | None = None


class _StoredTaskData(msgspec.Struct, gc=False):
    answer: Any = None


class _StoredTask(msgspec.Struct, gc=False):
    id: str
    data: _StoredTaskData


class _StoredEpisode(msgspec.Struct, gc=False):
    group_id: str
    task: _StoredTask
    turns: list[_StoredTurn]
    ending: Ending
    score: _StoredScore | None
    reward: Number | None
    last_observation: list[_StoredMessage]
    failure: Failure | None = None
    env: str = ""
    kind: EpisodeKind = "play"
    expected: str | None = None
    advantages: list[Number | None] | None = None


_DECODER = msgspec.json.Decoder(_StoredEpisode)


def read_episodes(path: Path, notes: Counter[str]) -> Iterator[Rollout]:
    """Yield the episodes that the model played, and no demonstrations or predictions."""
    name = path.name
    numbered = re.match(r"step-(\d+)", name)
    step = to_count(numbered[1]) if numbered else None
    for number, line in enumerate(read_lines(path, notes), 1):
        episode = _decode(line)
        if episode is None:
            if line.strip():
                notes[f"Lines of {name} that are cut short or no episode, and were left out"] += 1
        elif episode.kind == "play":
            yield _rollout(f"{name}:{number}", step, episode)


def _decode(line: str) -> _StoredEpisode | None:
    try:
        return _DECODER.decode(line)
    except (msgspec.DecodeError, ValueError, RecursionError):
        try:  # strict JSON has no stray surrogates, and no NaN in a task's data
            return msgspec.convert(parse_json(line), _StoredEpisode)
        except (msgspec.ValidationError, ValueError, OverflowError):
            return None


def _rollout(place: str, step: int | None, episode: _StoredEpisode) -> Rollout:
    score = episode.score
    channels = _channels(score, episode.turns) if score else {}
    is_action = [turn.purpose == "action" for turn in episode.turns]
    actions = list(itertools.compress(episode.turns, is_action))

    # The first observation is the prompt, and each later one is the result of the action before it.
    observations = [_observation(turn.observation) for turn in actions]
    observations.append(_observation(episode.last_observation))
    prompt, prompt_images = observations[0]
    moves = [
        Move(turn.reply, result, turn.status, _tool(turn.reply), turn.role, seat=turn.seat, images=images)
        for turn, (result, images) in zip(actions, observations[1:], strict=True)
    ]

    turn_advantages = episode.advantages or []
    for move, advantage in zip(moves, itertools.compress(turn_advantages, is_action), strict=False):
        move.advantage = advantage
    advantages = [advantage for advantage in turn_advantages if advantage is not None]

    if score and score.own:
        shaping = sum(channels.values()) - (score.success or 0.0)
        for move in moves:
            own = own_reward(score.own, move.role, move.seat)
            if own is not None:
                move.reward = shaping + own

    return Rollout(
        place=place,
        task=f"{episode.env}/{episode.task.id}" if episode.env else episode.task.id,
        prompt=prompt,
        moves=moves,
        step=step,
        group=episode.group_id,
        reward=episode.reward,
        success=score.success if score else None,
        channels=channels,
        ending=episode.ending,
        tokens=sum([turn.endpoint_tokens or len(turn.reply_ids) for turn in episode.turns]),
        answer=episode.expected or single_answer(episode.task.data.answer),
        advantage=sum(advantages) / len(advantages) if advantages else None,
        failure=replace(episode.failure, traceback="") if episode.failure else None,
        env=episode.env,
        images=prompt_images,
    )


def _channels(score: _StoredScore, turns: list[_StoredTurn]) -> dict[str, float]:
    channels = _score_channels(score)
    for turn in turns:
        for name, value in turn.shaping.items():
            channels[name] = channels.get(name, 0.0) + value
    return channels


def _score_channels(score: _StoredScore) -> dict[str, float]:
    if score.success is None:
        return dict(score.shaping)
    channels = {"success": score.success, **score.shaping}
    # What is left of the function that gave success is no reward of its own, and would look like one.
    if score.judged_by in score.rewards:
        channels.pop(score.judged_by, None)
    elif score.judged_by and len(score.rewards) == 1:
        channels.update(score.rewards)
    return channels


def _observation(messages: list[_StoredMessage]) -> tuple[str, tuple[str, ...]]:
    """Return the text and the images, without the system prompt and few-shot examples, like `Turn.seen`."""
    texts: list[str] = []
    images: list[str] = []
    for message in reversed(messages):
        if message.speaker in ("system", "assistant"):
            break
        texts.append("".join([part.text for part in message.content]))
        images[:0] = [part.digest for part in message.content if part.digest]
    return "\n".join(reversed(texts)), tuple(images)


def _tool(reply: str) -> str:
    """Guess which tool a reply calls. The log has its text, and not the calls that were parsed from it."""
    match = _LINE_CALL.fullmatch(reply) if len(reply) < _MAX_LINE_CALL else None
    match = match or _TAGGED_CALL.search(reply[-_SEARCHED_FOR_A_CALL:])
    return match[match.lastindex or 0] if match else ""
