"""What happened. Sampled token ids are the record; text is a view of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from sapwood.core.errors import Part
from sapwood.core.message import Message
from sapwood.core.sampling import FinishReason
from sapwood.core.task import Task

AGENT = "agent"  # the role of the only agent in a single-agent episode
ANSWERED = "answered"  # the assertion that a reply held one clear answer

ActionStatus = Literal["ok", "malformed", "invalid", "tool_error"]
Malformation = Literal[
    "no_call", "bad_json", "missing_name", "non_object_arguments", "unknown_tool", "bad_arguments", "cut"
]
Ending = Literal["done", "token_cap", "turn_cap", "context_limit", "bad_actions", "failure"]
LIMITS: tuple[Ending, ...] = ("token_cap", "turn_cap", "context_limit")


@dataclass(frozen=True)
class Score:
    """A verifier's verdict. `success`, from 0 to 1, is what evaluation reports; `shaping` only trains."""

    success: float
    shaping: Mapping[str, float] = field(default_factory=dict)
    assertions: Mapping[str, bool] = field(default_factory=dict)


@dataclass(frozen=True)
class Failure:
    """Why an episode has no score."""

    part: Part
    summary: str
    traceback: str = ""


@dataclass(frozen=True)
class Turn:
    """One reply, and the exact context it was sampled in.

    That context is the first `kept` tokens of the previous turn's context and reply, then `added_ids`.
    """

    observation: tuple[Message, ...]
    kept: int
    added_ids: tuple[int, ...]
    reply_ids: tuple[int, ...]
    sampler_logprobs: tuple[float | None, ...]  # None where the harness inserted the token
    reply: str
    finish_reason: FinishReason
    policy_version: int
    status: ActionStatus = "ok"
    malformation: Malformation | None = None
    shaping: Mapping[str, float] = field(default_factory=dict)
    role: str = AGENT
    allowed_ids: tuple[tuple[int, ...], ...] = ()  # if draws were limited: what each token was drawn among
    endpoint_tokens: int | None = None  # an endpoint gives a count, and no ids

    def __post_init__(self) -> None:
        if len(self.reply_ids) != len(self.sampler_logprobs):
            raise ValueError("a turn needs one log-prob, or None, for each reply token")


@dataclass
class Row:
    """One unbroken context. Only its `sampled` positions are ever trained."""

    ids: list[int] = field(default_factory=list)
    sampled: list[int] = field(default_factory=list)
    sampler_logprobs: list[float] = field(default_factory=list)
    allowed_ids: dict[int, tuple[int, ...]] = field(default_factory=dict)  # by position, if it was limited


@dataclass(frozen=True)
class Episode:
    id: str
    group_id: str
    task: Task
    seed: int
    turns: tuple[Turn, ...]
    ending: Ending
    score: Score | None  # None is unscored, which is never a reward of zero
    last_observation: tuple[Message, ...] = ()  # came after the last turn, so the model never saw it
    failure: Failure | None = None
    retried: tuple[Failure, ...] = ()  # what ended the attempts before this one
    env: str = ""  # which one, in a mix

    @property
    def channels(self) -> dict[str, float]:
        """Every named part of the reward; empty if unscored."""
        if self.score is None:
            return {}
        totals = {"success": self.score.success}
        for shaping in (self.score.shaping, *(turn.shaping for turn in self.turns)):
            for name, value in shaping.items():
                totals[name] = totals.get(name, 0.0) + value
        return totals

    @property
    def reward(self) -> float | None:
        return None if self.score is None else sum(self.channels.values())

    @property
    def solved(self) -> bool:
        return self.score is not None and self.score.success >= 1

    @property
    def unanswered(self) -> bool:
        """Whether the verifier found no one answer, which is not the same as a wrong one."""
        return self.score is not None and not self.score.assertions.get(ANSWERED, True)

    @property
    def truncated(self) -> bool:
        return self.ending in LIMITS

    @property
    def sampled_tokens(self) -> int:
        return sum(logprob is not None for turn in self.turns for logprob in turn.sampler_logprobs)

    @property
    def reply_tokens(self) -> int:
        return sum(turn.endpoint_tokens or len(turn.reply_ids) for turn in self.turns)

    def rows(self) -> list[Row]:
        """A row, and another for each time the history was rewritten. A sampled token is trained in one."""
        rows: list[Row] = []
        for turn in self.turns:
            if not rows or turn.kept < len(rows[-1].ids):
                rows.append(Row(rows[-1].ids[: turn.kept] if rows else []))
            row = rows[-1]
            row.ids += turn.added_ids
            row.allowed_ids.update(enumerate(turn.allowed_ids, len(row.ids)))
            for position, logprob in enumerate(turn.sampler_logprobs, len(row.ids)):
                if logprob is not None:
                    row.sampled.append(position)
                    row.sampler_logprobs.append(logprob)
            row.ids += turn.reply_ids
        return rows


@dataclass(frozen=True)
class Group:
    """The episodes that are compared with each other."""

    id: str
    episodes: tuple[Episode, ...]


@dataclass(frozen=True)
class Credited:
    """An episode and its advantage, which travel together from here to the loss."""

    episode: Episode
    advantage: float
