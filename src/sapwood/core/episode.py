"""What happened. Sampled token ids are the record; text is a view of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from sapwood.core.errors import Part
from sapwood.core.image import Image
from sapwood.core.message import Message, images_in
from sapwood.core.sampling import FinishReason
from sapwood.core.task import Task
from sapwood.core.usage import Usage

AGENT = "agent"  # the role of the only agent in a single-agent episode
ANSWERED = "answered"  # the assertion that a reply held one clear answer

ActionStatus = Literal["ok", "malformed", "invalid", "tool_error"]
Malformation = Literal[
    "no_call", "bad_json", "missing_name", "non_object_arguments", "unknown_tool", "bad_arguments", "cut"
]
Ending = Literal["done", "token_cap", "turn_cap", "context_limit", "bad_actions", "guard", "failure"]
AuxiliaryPurpose = Literal[
    "plan", "summary", "reflection", "rating", "memory"
]  # a reply that no environment sees
Purpose = (
    Literal["action", "trial"] | AuxiliaryPurpose
)  # a trial is an action of an attempt that was given up
# Played for real or in imagination, written by another hand, or a guess at what an action led to.
EpisodeKind = Literal["play", "imagined", "demonstration", "prediction"]
LIMITS: tuple[Ending, ...] = ("token_cap", "turn_cap", "context_limit")


def player_name(role: str, seat: int) -> str:
    return f"{role}.{seat}" if seat else role


def own_reward(own: Mapping[str, float], role: str, seat: int) -> float | None:
    return own.get(f"{role}.{seat}", own.get(role))


@dataclass(frozen=True)
class Score:
    """A verifier's verdict. The reward is `success`, from 0 to 1, plus all of `shaping`."""

    success: float | None  # None if no reward function judges correctness
    shaping: Mapping[str, float] = field(default_factory=dict)
    assertions: Mapping[str, bool] = field(default_factory=dict)
    own: Mapping[str, float] = field(default_factory=dict)  # in a team: rewards in the place of success
    # The rest is of reward functions, and adds nothing to the reward.
    rewards: Mapping[str, float] = field(default_factory=dict)  # each function's own value, unweighted
    extras: Mapping[str, Any] = field(default_factory=dict)  # whatever else they returned or logged
    judged_by: str | None = None  # the function or key that gave `success`

    @property
    def channels(self) -> dict[str, float]:
        success = {} if self.success is None else {"success": self.success}
        return {**success, **self.shaping}

    @property
    def total(self) -> float:
        return (self.success or 0.0) + sum(self.shaping.values())

    @property
    def outcome(self) -> float:
        """What to judge by: success, or without that the total."""
        return self.total if self.success is None else self.success

    @property
    def solved(self) -> bool:
        return self.success is not None and self.success >= 1


@dataclass(frozen=True)
class Failure:
    """Why an episode has no score of its own."""

    part: Part
    summary: str
    traceback: str = ""
    is_of_reply: bool = False  # the verifier raised on this reply, so the episode counts as failed


@dataclass(frozen=True)
class Turn:
    """One reply, and the exact context it was sampled in.

    That context is the first `kept` tokens of its player's last context and reply, then `added_ids`.
    """

    observation: tuple[Message, ...]
    kept: int
    added_ids: tuple[int, ...]
    reply_ids: tuple[int, ...]
    sampler_logprobs: tuple[float | None, ...]  # None where the harness or a frozen role wrote the token
    reply: str
    finish_reason: FinishReason
    policy_version: int
    status: ActionStatus = "ok"
    malformation: Malformation | None = None
    shaping: Mapping[str, float] = field(default_factory=dict)
    role: str = AGENT
    allowed_ids: tuple[tuple[int, ...], ...] = ()  # if draws were limited: what each token was drawn among
    endpoint_tokens: int | None = None  # an endpoint gives a count, and no ids
    weight: float = 1.0  # multiplies the advantage of its tokens
    token_versions: tuple[int, ...] = ()  # each reply token's policy version, if they differ
    purpose: Purpose = "action"
    seat: int = 0  # among the players of its role

    def __post_init__(self) -> None:
        if len(self.reply_ids) != len(self.sampler_logprobs):
            raise ValueError("a turn needs one log-prob, or None, for each reply token")

    @property
    def player(self) -> str:
        return player_name(self.role, self.seat)

    @property
    def sampled_tokens(self) -> int:
        return len(self.sampler_logprobs) - self.sampler_logprobs.count(None)

    @property
    def versions(self) -> tuple[int, ...]:
        """Of the weights that drew each reply token."""
        return self.token_versions or (self.policy_version,) * len(self.reply_ids)

    @property
    def is_bad(self) -> bool:
        """Whether the action was the model's own mistake, which a tool's error need not be."""
        return self.status in ("malformed", "invalid")

    @property
    def seen(self) -> str:
        """What the environment said before it, without the instructions and worked examples."""
        return "\n".join(message.text for message in self._news)

    @property
    def seen_images(self) -> tuple[Image, ...]:
        return images_in(self._news)

    @property
    def _news(self) -> tuple[Message, ...]:
        ours = [at for at, one in enumerate(self.observation) if one.speaker in ("system", "assistant")]
        return self.observation[max(ours, default=-1) + 1 :]


@dataclass
class Row:
    """One unbroken context. Only its `sampled` positions are ever trained."""

    ids: list[int] = field(default_factory=list)
    sampled: list[int] = field(default_factory=list)
    sampler_logprobs: list[float] = field(default_factory=list)
    allowed_ids: dict[int, tuple[int, ...]] = field(default_factory=dict)  # by position, if it was limited
    turn_ends: list[int] = field(default_factory=list)  # the position after each reply
    versions: list[int] = field(default_factory=list)  # of the weights that drew each sampled token
    role: str = AGENT
    images: tuple[Image, ...] = ()  # among them, those whose tokens are in `ids`


@dataclass(frozen=True)
class Branch:
    """Where an episode left another. Its first `turn` turns are that one's."""

    parent: str
    turn: int
    root: str  # the episode that began its tree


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
    kind: EpisodeKind = "play"
    branch: Branch | None = None
    expected: str | None = None  # the right answer, if the environment names one
    layers: tuple[str, ...] = ()  # that it was played under, by their place in the recipe and their kind
    label: str | None = None  # a method's own word for how it went
    usage: Usage = field(default_factory=Usage)  # of all models that were called for it

    @property
    def actions(self) -> list[Turn]:
        """The turns that brought about the state which was scored."""
        return [turn for turn in self.turns if turn.purpose == "action"]

    @property
    def channels(self) -> dict[str, float]:
        """Every named part of the reward; empty if unscored."""
        if self.score is None:
            return {}
        totals = self.score.channels
        for turn in self.turns:
            for name, value in turn.shaping.items():
                totals[name] = totals.get(name, 0.0) + value
        return totals

    @property
    def reward(self) -> float | None:
        return None if self.score is None else sum(self.channels.values())

    @property
    def success(self) -> float | None:
        return None if self.score is None else self.score.success

    @property
    def outcome(self) -> float | None:
        """Success, or without that the total of the reward functions. None if unscored."""
        return None if self.score is None else self.score.outcome

    @property
    def turn_rewards(self) -> list[float]:
        """The reward by when it came: each turn's shaping, and with the last action the verifier's score."""
        rewards = [sum(turn.shaping.values(), 0.0) for turn in self.turns]
        if self.score and rewards:
            acting = (at for at, turn in enumerate(self.turns) if turn.purpose == "action")
            rewards[max(acting, default=-1)] += self.score.total
        return rewards

    @property
    def results(self) -> list[str]:
        """What the environment answered to each turn. Only an action has an answer."""
        last = "\n".join(message.text for message in self.last_observation)
        answers = iter([*(turn.seen for turn in self.actions[1:]), last])
        return [next(answers) if turn.purpose == "action" else "" for turn in self.turns]

    @property
    def images(self) -> tuple[Image, ...]:
        """Each that it was shown, once."""
        shown = [message for turn in self.turns for message in turn.observation]
        return tuple(dict.fromkeys(images_in([*shown, *self.last_observation])))

    @property
    def own_turns(self) -> tuple[Turn, ...]:
        """Without those that it inherited at a fork."""
        return self.turns[self.branch.turn if self.branch else 0 :]

    @property
    def has_original_task(self) -> bool:
        """Whether the environment's answer and reference solution for `task` are this episode's."""
        return not any(name.endswith((".link", ".variant")) for name in self.layers)

    @property
    def solved(self) -> bool:
        return self.score is not None and self.score.solved

    @property
    def unanswered(self) -> bool:
        """Whether the verifier found no one answer, which is not the same as a wrong one."""
        return self.score is not None and not self.score.assertions.get(ANSWERED, True)

    @property
    def truncated(self) -> bool:
        return self.ending in LIMITS

    @property
    def sampled_tokens(self) -> int:
        return sum(turn.sampled_tokens for turn in self.turns)

    @property
    def reply_tokens(self) -> int:
        return sum(turn.endpoint_tokens or len(turn.reply_ids) for turn in self.turns)

    def rows(self) -> list[Row]:
        """One for each player, and another for each rewritten history. A sampled token is trained in one."""
        rows, latest, images = list[Row](), dict[str, Row](), self.images
        for turn in self.turns:
            if (row := latest.get(turn.player)) is None or turn.kept < len(row.ids):
                rows.append(row := Row(row.ids[: turn.kept] if row else [], role=turn.role, images=images))
                latest[turn.player] = row
            row.ids += turn.added_ids
            row.allowed_ids.update(enumerate(turn.allowed_ids, len(row.ids)))
            drawn = zip(turn.sampler_logprobs, turn.versions, strict=True)
            for position, (logprob, version) in enumerate(drawn, len(row.ids)):
                if logprob is not None:
                    row.sampled.append(position)
                    row.sampler_logprobs.append(logprob)
                    row.versions.append(version)
            row.ids += turn.reply_ids
            row.turn_ends.append(len(row.ids))
        return rows


def demonstration_episode(turns: Sequence[Turn]) -> Episode:
    """Turns to imitate that belong to no task."""
    return Episode("", "", Task("", {}), 0, tuple(turns), "done", Score(1.0), kind="demonstration")


@dataclass(frozen=True)
class Group:
    """The episodes that are compared with each other."""

    id: str
    episodes: tuple[Episode, ...]

    @property
    def rewards(self) -> list[float]:
        """Of the scored episodes. A credit rule is given no others."""
        return [reward for episode in self.episodes if (reward := episode.reward) is not None]


@dataclass(frozen=True)
class Credited:
    """An episode and its advantage, which travel together from here to the loss."""

    episode: Episode
    advantage: float | Sequence[float]  # of the whole episode, or of each sampled token
    returns: Sequence[float] = ()  # what a critic should learn for each sampled token; by default the reward

    @classmethod
    def by_turn(cls, episode: Episode, advantages: Sequence[float]) -> "Credited":
        """With one advantage for each turn."""
        turns = zip(episode.turns, advantages, strict=True)
        return cls(episode, [advantage for turn, advantage in turns for _ in range(turn.sampled_tokens)])

    @property
    def token_advantages(self) -> list[float]:
        """For each sampled token, times the weight of its turn."""
        weights = [turn.weight for turn in self.episode.turns for _ in range(turn.sampled_tokens)]
        given = self.advantage if isinstance(self.advantage, Iterable) else [self.advantage] * len(weights)
        return [weight * float(advantage) for weight, advantage in zip(weights, given, strict=True)]
