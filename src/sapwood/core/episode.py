"""The records of a rollout: turns, episodes (trajectories), groups, and episodes with their advantages.

Sampled token ids are the record, and text is a view of them. History is never tokenized again, so the
learner trains on exactly what the sampler saw.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from sapwood.core.errors import Part
from sapwood.core.image import Image
from sapwood.core.message import Message, images_in
from sapwood.core.sampling import FinishReason, TokenMask
from sapwood.core.task import Task
from sapwood.core.usage import Usage

AGENT = "agent"  # the role of the only agent in a single-agent episode
ANSWERED = "answered"  # the assertion that a reply held one clear answer

# A malformed action could not be parsed. An invalid one was parsed, and the environment refused it.
ActionStatus = Literal["ok", "malformed", "invalid", "tool_error"]
Malformation = Literal[
    "no_call", "bad_json", "missing_name", "non_object_arguments", "unknown_tool", "bad_arguments", "cut"
]
Ending = Literal["done", "token_cap", "turn_cap", "context_limit", "bad_actions", "guard", "failure"]
LIMITS: tuple[Ending, ...] = ("token_cap", "turn_cap", "context_limit")  # the endings that truncate

# Why the model was called. The environment never sees an auxiliary reply, and a trial is an action of an
# attempt that the harness gave up.
AuxiliaryPurpose = Literal["plan", "summary", "reflection", "rating", "memory"]
Purpose = Literal["action", "trial"] | AuxiliaryPurpose

# An episode was played in the environment, or against a model that simulates it. Or it is supervised data:
# replies to imitate, or the prediction of an action's result.
EpisodeKind = Literal["play", "imagined", "demonstration", "prediction"]


def player_name(role: str, seat: int) -> str:
    """Name one of a team's players. The first of a role goes by the role alone."""
    return f"{role}.{seat}" if seat else role


def own_reward(own: Mapping[str, float], role: str, seat: int) -> float | None:
    """Look a player up in `Score.own`, by its seat and then by its role."""
    return own.get(f"{role}.{seat}", own.get(role))


@dataclass(frozen=True)
class Score:
    """A verifier's result for one episode, whose reward is `success` plus all of `shaping`.

    Success is kept apart from shaping, so that evaluations and the doctor can tell a policy that solves
    its tasks from one that collects bonuses.
    """

    success: float | None  # from 0 to 1; None if no reward function judges correctness
    shaping: Mapping[str, float] = field(default_factory=dict)  # further rewards, by channel
    assertions: Mapping[str, bool] = field(default_factory=dict)  # the checks that passed or failed
    own: Mapping[str, float] = field(default_factory=dict)  # a team's rewards by player, in place of success
    # The rest is reported by reward functions, and adds nothing to the reward.
    rewards: Mapping[str, float] = field(default_factory=dict)  # each function's own value, unweighted
    extras: Mapping[str, Any] = field(default_factory=dict)  # whatever else they returned or logged
    judged_by: str | None = None  # the function or key that gave `success`

    @property
    def channels(self) -> dict[str, float]:
        """The terms of the reward by name, success among them."""
        if self.success is None:
            return dict(self.shaping)
        return {"success": self.success, **self.shaping}

    @property
    def total(self) -> float:
        """Success plus shaping."""
        return (self.success or 0.0) + sum(self.shaping.values())

    @property
    def outcome(self) -> float:
        """The number to judge the episode by: its success, or without one the total."""
        return self.total if self.success is None else self.success

    @property
    def solved(self) -> bool:
        """Whether success is full. Partial credit does not count."""
        return self.success is not None and self.success >= 1


@dataclass(frozen=True)
class Failure:
    """An error outside the model that kept an episode from being scored."""

    part: Part  # the part of the run at fault
    summary: str
    traceback: str = ""
    # Whether the model's reply is to blame, as the verifier raised on it. Such an episode is not played
    # again: it counts as failed, or a model would gain by writing what the verifier cannot read.
    is_of_reply: bool = False


@dataclass(frozen=True)
class Turn:
    """One step of a trajectory: an observation and the model's reply, with their exact tokens.

    The reply was sampled in this context, where `previous` is its player's last context and reply:

        previous[:kept] + added_ids

    So an episode that only appends stores each token once, and one whose history is rewritten, as by a
    summary, still records what the model saw.
    """

    observation: tuple[Message, ...]  # the messages that came before this reply and after the last
    kept: int
    added_ids: tuple[int, ...]
    reply_ids: tuple[int, ...]
    sampler_logprobs: tuple[float | None, ...]  # None where the harness or a frozen role wrote the token
    reply: str
    finish_reason: FinishReason
    policy_version: int  # how many updates the weights had had when they sampled the last token
    status: ActionStatus = "ok"
    malformation: Malformation | None = None
    shaping: Mapping[str, float] = field(default_factory=dict)  # the rewards of this turn, by channel
    role: str = AGENT
    allowed_ids: tuple[tuple[int, ...], ...] = ()  # under constrained decoding, each token's choices
    endpoint_tokens: int | None = None  # an endpoint gives a count, and no ids
    weight: float = 1.0  # multiplies the advantage of its tokens
    token_versions: tuple[int, ...] = ()  # each reply token's policy version, if they differ
    purpose: Purpose = "action"
    seat: int = 0  # among the players of its role
    # Under top-p, top-k or a grammar, the choices of each sampled token, by its index: ids or a `TokenMask`.
    # They are too many to be stored.
    kept_ids: Mapping[int, Any] = field(
        default_factory=dict, repr=False, compare=False, metadata={"exclude": True}
    )

    def __post_init__(self) -> None:
        if len(self.reply_ids) != len(self.sampler_logprobs):
            raise ValueError("a turn needs one log-prob, or None, for each reply token")

    @property
    def player(self) -> str:
        """The name of the player that replied."""
        return player_name(self.role, self.seat)

    @property
    def sampled_tokens(self) -> int:
        """How many of the reply's tokens the policy sampled. Only those are trained."""
        return len(self.sampler_logprobs) - self.sampler_logprobs.count(None)

    @property
    def versions(self) -> tuple[int, ...]:
        """The policy version of each reply token."""
        return self.token_versions or (self.policy_version,) * len(self.reply_ids)

    @property
    def is_bad(self) -> bool:
        """Whether the action was the model's own mistake, which a tool's error need not be."""
        return self.status in ("malformed", "invalid")

    @property
    def seen(self) -> str:
        """The text of the observation, without the system prompt and the few-shot examples."""
        return "\n".join(message.text for message in self._env_messages)

    @property
    def seen_images(self) -> tuple[Image, ...]:
        """The images that came with `seen`."""
        return images_in(self._env_messages)

    @property
    def _env_messages(self) -> tuple[Message, ...]:
        # The system prompt comes first, and each few-shot example ends with a reply.
        start = 0
        for index, message in enumerate(self.observation):
            if message.speaker in ("system", "assistant"):
                start = index + 1
        return self.observation[start:]


@dataclass
class Row:
    """One training sequence: a context that only ever grew, and the positions in it that get a loss."""

    ids: list[int] = field(default_factory=list)
    sampled: list[int] = field(default_factory=list)  # the positions that the policy sampled
    sampler_logprobs: list[float] = field(default_factory=list)  # one for each of `sampled`
    allowed_ids: dict[int, Sequence[int]] = field(default_factory=dict)  # by position, if constrained
    masks: dict[int, TokenMask] = field(default_factory=dict, kw_only=True)  # by position, in a grammar
    turn_ends: list[int] = field(default_factory=list)  # the position after each reply
    versions: list[int] = field(default_factory=list)  # the policy version of each of `sampled`
    role: str = AGENT
    images: tuple[Image, ...] = ()  # the episode's, of which `ids` may have only some


@dataclass(frozen=True)
class Branch:
    """The place at which an episode was forked from another."""

    parent: str  # the other episode's id
    turn: int  # how many turns the two share
    root: str  # the id of the episode that began their tree


@dataclass(frozen=True)
class Episode:
    """A trajectory: one attempt at a task, from its first observation to its score.

    An episode that was lost to an outage has a `failure` and no `score`. Its reward is None and never 0,
    so it is in neither a baseline nor the loss.
    """

    id: str
    group_id: str
    task: Task
    seed: int
    turns: tuple[Turn, ...]
    ending: Ending
    score: Score | None
    last_observation: tuple[Message, ...] = ()  # came after the last turn, so the model never saw it
    failure: Failure | None = None
    retried: tuple[Failure, ...] = ()  # what ended the attempts before this one
    env: str = ""  # the environment's label, if the run mixes several
    kind: EpisodeKind = "play"
    branch: Branch | None = None
    expected: str | None = None  # the right answer, if the environment names one
    layers: tuple[str, ...] = ()  # those that it was played under, by place in the recipe and kind
    label: str | None = None  # a method's own classification of the episode
    usage: Usage = field(default_factory=Usage)  # of all models that were called for it

    # Rewards.

    @property
    def channels(self) -> dict[str, float]:
        """The terms of the reward by name, summed over the score and the turns. Empty if unscored."""
        if self.score is None:
            return {}
        totals = self.score.channels
        for turn in self.turns:
            for name, value in turn.shaping.items():
                totals[name] = totals.get(name, 0.0) + value
        return totals

    @property
    def reward(self) -> float | None:
        """The undiscounted return, or None if the episode is unscored."""
        return None if self.score is None else sum(self.channels.values())

    @property
    def turn_rewards(self) -> list[float]:
        """The reward of each turn: its shaping, and for the last action the verifier's score as well."""
        rewards = [sum(turn.shaping.values(), 0.0) for turn in self.turns]
        if self.score and rewards:
            action_indices = [index for index, turn in enumerate(self.turns) if turn.purpose == "action"]
            last_action = action_indices[-1] if action_indices else -1
            rewards[last_action] += self.score.total
        return rewards

    @property
    def success(self) -> float | None:
        """The verifier's success from 0 to 1, if it gave one."""
        return None if self.score is None else self.score.success

    @property
    def outcome(self) -> float | None:
        """Success, or without one the total of the reward functions. None if unscored."""
        return None if self.score is None else self.score.outcome

    @property
    def solved(self) -> bool:
        """Whether it was scored as a full success."""
        return self.score is not None and self.score.solved

    @property
    def unanswered(self) -> bool:
        """Whether the verifier found no single answer, which is not the same as a wrong one."""
        return self.score is not None and not self.score.assertions.get(ANSWERED, True)

    # What happened.

    @property
    def actions(self) -> list[Turn]:
        """The turns that brought about the state which was scored."""
        return [turn for turn in self.turns if turn.purpose == "action"]

    @property
    def own_turns(self) -> tuple[Turn, ...]:
        """The turns after its fork, or all of them if it is no fork."""
        inherited = self.branch.turn if self.branch else 0
        return self.turns[inherited:]

    @property
    def results(self) -> list[str]:
        """The environment's response to each turn. It is empty for a turn that was no action."""
        # An action's result is the next action's observation.
        texts = [turn.seen for turn in self.actions[1:]]
        texts.append("\n".join(message.text for message in self.last_observation))
        remaining = iter(texts)
        return [next(remaining) if turn.purpose == "action" else "" for turn in self.turns]

    @property
    def images(self) -> tuple[Image, ...]:
        """The images in its observations, each of them once."""
        messages = [message for turn in self.turns for message in turn.observation]
        messages += self.last_observation
        return tuple(dict.fromkeys(images_in(messages)))

    @property
    def truncated(self) -> bool:
        """Whether a limit on tokens or turns cut it short."""
        return self.ending in LIMITS

    @property
    def has_original_task(self) -> bool:
        """Whether the answer and the reference solution of `task` hold for it, which some layers undo."""
        return not any(name.endswith((".link", ".variant")) for name in self.layers)

    # Tokens.

    @property
    def sampled_tokens(self) -> int:
        """How many tokens the policy sampled. Only those are trained."""
        return sum(turn.sampled_tokens for turn in self.turns)

    @property
    def reply_tokens(self) -> int:
        """How many tokens its replies have, whoever wrote them."""
        return sum(turn.endpoint_tokens or len(turn.reply_ids) for turn in self.turns)

    def rows(self) -> list[Row]:
        """Merge the turns into training sequences: one for each player, and one more for each rewrite.

        Every sampled token gets its loss in exactly one of them.
        """
        rows: list[Row] = []
        open_rows: dict[str, Row] = {}  # by player
        images = self.images
        for turn in self.turns:
            row = open_rows.get(turn.player)
            # A turn that keeps less than the whole row saw a rewritten history, and cannot extend it.
            if row is None or turn.kept < len(row.ids):
                # The prefix is only context here. Its sampled tokens are trained in the earlier row.
                prefix = row.ids[: turn.kept] if row else []
                row = Row(prefix, role=turn.role, images=images)
                open_rows[turn.player] = row
                rows.append(row)
            _append_turn(row, turn)
        return rows


def _append_turn(row: Row, turn: Turn) -> None:
    row.ids += turn.added_ids
    reply_start = len(row.ids)
    row.allowed_ids.update(enumerate(turn.allowed_ids, reply_start))
    for index, choices in turn.kept_ids.items():
        if isinstance(choices, TokenMask):
            row.masks[reply_start + index] = choices
        else:
            row.allowed_ids[reply_start + index] = choices
    tokens = zip(turn.sampler_logprobs, turn.versions, strict=True)
    for position, (logprob, version) in enumerate(tokens, reply_start):
        if logprob is not None:
            row.sampled.append(position)
            row.sampler_logprobs.append(logprob)
            row.versions.append(version)
    row.ids += turn.reply_ids
    row.turn_ends.append(len(row.ids))


def demonstration_episode(turns: Sequence[Turn]) -> Episode:
    """Wrap turns that are to be imitated, and belong to no task, as a solved episode."""
    return Episode(
        id="",
        group_id="",
        task=Task("", {}),
        seed=0,
        turns=tuple(turns),
        ending="done",
        score=Score(1.0),
        kind="demonstration",
    )


@dataclass(frozen=True)
class Group:
    """The trajectories that are compared with each other, which are usually rollouts of one task.

    An advantage estimator such as GRPO's takes its baseline from the group.
    """

    id: str
    episodes: tuple[Episode, ...]

    @property
    def rewards(self) -> list[float]:
        """The rewards of its scored episodes. An advantage estimator is given no others."""
        return [reward for episode in self.episodes if (reward := episode.reward) is not None]


@dataclass(frozen=True)
class Credited:
    """A trajectory with its advantages, as an advantage estimator gives it and the learner trains on it."""

    episode: Episode
    advantage: float | Sequence[float]  # one for the whole episode, or one for each sampled token
    returns: Sequence[float] = ()  # the critic's target for each sampled token; by default the reward
    # For an estimator that must split the batch and weigh the loss as another trainer does.
    minibatch: int | None = field(default=None, kw_only=True)
    token_weight: float | None = field(default=None, kw_only=True)  # each token's share of that one's loss

    @classmethod
    def by_turn(cls, episode: Episode, advantages: Sequence[float]) -> "Credited":
        """Take one advantage for each turn, and give it to all of that turn's sampled tokens."""
        by_token: list[float] = []
        for turn, advantage in zip(episode.turns, advantages, strict=True):
            by_token += [advantage] * turn.sampled_tokens
        return cls(episode, by_token)

    @property
    def token_advantages(self) -> list[float]:
        """The advantage of each sampled token, times the weight of its turn."""
        weights = [turn.weight for turn in self.episode.turns for _ in range(turn.sampled_tokens)]
        advantages = self.advantage
        if not isinstance(advantages, Iterable):
            advantages = [advantages] * len(weights)
        return [weight * float(advantage) for weight, advantage in zip(weights, advantages, strict=True)]
