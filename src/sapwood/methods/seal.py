"""SEAL: each failure gets a label. Common kinds of failure weigh more, and earn a guideline in the prompt."""

import contextlib
import functools
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pydantic import Field

from sapwood.algorithms import Needs, Options, piece
from sapwood.config.base import Whole
from sapwood.core.background import gather
from sapwood.core.env import Action, ToolCall
from sapwood.core.episode import Episode, Group
from sapwood.core.message import images_in
from sapwood.core.metrics import Metrics
from sapwood.core.task import Task
from sapwood.envs.layers.advice import InstructionWrapper
from sapwood.envs.layers.stack import LayeredTask
from sapwood.envs.live import EpisodeEnv
from sapwood.envs.scripted import ScriptedEpisode
from sapwood.harness.harness import Harness
from sapwood.rollout.table import Slot, Table
from sapwood.rollout.task_order import group_by_id

BASE_WEIGHTS: Mapping[str, float] = {
    "spurious_tool_call": 2.0,
    "correct_abstention": 1.8,
    "empty_turn_model_response": 1.5,
    "instance_mismatch": 0.6,
    "state_mismatch": 1.0,
    "response_mismatch": 0.9,
    "pass": 1.0,
}
GUIDELINES: Mapping[str, str] = {
    "spurious_tool_call": "Call no tool if the task needs none.",
    "empty_turn_model_response": "Act with every reply, in the form that the instructions give.",
    "instance_mismatch": "Use each tool that the task needs.",
    "response_mismatch": "Take every step on the way before you finish.",
    "state_mismatch": "Check your last action against the results so far.",
}
MIN_WEIGHT = 0.5
MAX_WEIGHT = 2.0
TRUSTED_COUNT = 32  # episodes, from which a label's statistics count in full
MOMENTUM = 0.75
# A failure earns a guideline if it is this common, and if its mean reward is below this.
GUIDELINE_MIN_COUNT = 8
GUIDELINE_MIN_SHARE = 0.1
GUIDELINE_MAX_REWARD = 0.6


class SealOptions(Options):
    label_weights: bool = Field(
        default=True, description="Whether advantages are multiplied by the weights of their labels."
    )
    guidelines: Whole = Field(default=3, description="The most guidelines that are shown in a prompt.")


@piece(
    "plan",
    "seal",
    needs=Needs(whole_step=True, single_agent=True, reads_success=True, replays_reference=True),
)
@dataclass
class Seal:
    weights: dict[str, float] = field(default_factory=lambda: dict(BASE_WEIGHTS))
    # The rest covers the present epoch.
    counts: dict[str, int] = field(default_factory=dict)
    rewards: dict[str, float] = field(default_factory=dict)  # summed
    dealt: int = 0  # tasks

    async def __call__(
        self,
        table: Table,
        *,
        tasks_per_step: int,
        group_size: int,
        shuffle_labels: bool,
        options: SealOptions,
    ) -> list[Group]:
        advice = " ".join(GUIDELINES[label] for label in self.costliest_failures()[: options.guidelines])
        if self.dealt >= sum(len(dataset.tasks) for dataset in table.datasets):
            self.counts = {}
            self.rewards = {}
            self.dealt = 0
        slots = table.deal(tasks_per_step)
        groups = await gather(_play_and_label(table, slot, group_size, advice) for slot in slots)
        self.dealt += len(slots)

        episodes = [episode for group in groups for episode in group.episodes]
        if shuffle_labels:
            labels = [episode.label for episode in episodes]
            table.rng.shuffle(labels)
            episodes = [
                replace(episode, label=label) for episode, label in zip(episodes, labels, strict=True)
            ]
        self.update(episodes)
        table.metrics |= self._metrics(episodes)

        if options.label_weights:
            episodes = [self._weighted(episode) for episode in episodes]
        return group_by_id(map(table.log, episodes))

    def update(self, episodes: Sequence[Episode]) -> None:
        """Count the labels, and move each weight towards how common and how costly its label is."""
        for episode in episodes:
            if episode.label and episode.score:
                self.counts[episode.label] = self.counts.get(episode.label, 0) + 1
                self.rewards[episode.label] = self.rewards.get(episode.label, 0.0) + episode.score.outcome
        for label, base in BASE_WEIGHTS.items():
            target = min(MAX_WEIGHT, max(MIN_WEIGHT, base * (1 + self._urgency(label))))
            self.weights[label] = MOMENTUM * self.weights[label] + (1 - MOMENTUM) * target

    def costliest_failures(self) -> list[str]:
        """Return the failures that deserve a guideline, the costliest first."""
        failures = {label: count for label, count in self.counts.items() if label in GUIDELINES}
        costs = {}
        for label, count in failures.items():
            share = count / sum(failures.values())
            reward = self._mean_reward(label)
            if (
                count >= GUIDELINE_MIN_COUNT
                and share >= GUIDELINE_MIN_SHARE
                and reward < GUIDELINE_MAX_REWARD
            ):
                costs[label] = share * (1 - reward)
        return sorted(costs, key=lambda label: (-costs[label], label))

    def _urgency(self, label: str) -> float:
        count = self.counts.get(label, 0)
        if label == "pass" or not count:
            return 0.0
        share = count / sum(self.counts.values())
        confidence = min(1, count / TRUSTED_COUNT)
        return share * (1 - self._mean_reward(label)) * confidence

    def _mean_reward(self, label: str) -> float:
        return self.rewards[label] / self.counts[label]

    def _weighted(self, episode: Episode) -> Episode:
        weight = self.weights[episode.label] if episode.label else 1.0
        turns = tuple(replace(turn, weight=turn.weight * weight) for turn in episode.turns)
        return replace(episode, turns=turns)

    def _metrics(self, episodes: Sequence[Episode]) -> Metrics:
        counts = Counter(episode.label for episode in episodes if episode.label)
        metrics: Metrics = {f"labels/{label}": count / len(episodes) for label, count in counts.items()}
        return metrics | {f"label_weights/{label}": self.weights[label] for label in self.counts}


async def _play_and_label(table: Table, slot: Slot, count: int, advice: str) -> Group:
    wrap = functools.partial(_with_advice, advice) if advice else None
    group = await table.play_wrapped(slot, count, wrap)
    reference = await table.play_reference_solution(slot)
    harness = table.harness(slot.env)
    labelled = (replace(episode, label=label_of(episode, reference, harness)) for episode in group.episodes)
    return Group(group.id, tuple(labelled))


def _with_advice(advice: str, layered: LayeredTask) -> LayeredTask:
    @contextlib.asynccontextmanager
    async def opener(task: Task) -> AsyncIterator[EpisodeEnv]:
        async with layered.opener(task) as inner:
            yield InstructionWrapper(inner, advice)

    return LayeredTask(layered.task, opener, (*layered.names, "guidelines"))


def label_of(episode: Episode, reference: ScriptedEpisode | None, harness: Harness) -> str | None:
    """Label an episode by what it did beside the reference solution, or None if they cannot be compared."""
    if not (episode.score and episode.has_original_task and reference and reference.solved):
        return None
    if any(name.endswith(".start") for name in episode.layers):  # it had only a part of the task
        return None
    actions = [harness.parse_reply(turn.reply) for turn in episode.actions if turn.status != "malformed"]
    called = {call.name for action in actions if isinstance(action, Action) for call in action.calls}
    needed = {exchange.move.name for exchange in reference.exchanges if isinstance(exchange.move, ToolCall)}

    if harness.prompt.env.tools and not needed:
        if called:
            return "spurious_tool_call"
        return "correct_abstention" if episode.solved else "state_mismatch"
    if episode.solved:
        return "pass"
    has_acted = bool(called) if needed else any(turn.status == "ok" for turn in episode.actions)
    if not has_acted:
        return "empty_turn_model_response"
    if needed - called:
        return "instance_mismatch"
    return "state_mismatch" if _has_seen_the_same(episode, reference, harness) else "response_mismatch"


def _has_seen_the_same(episode: Episode, reference: ScriptedEpisode, harness: Harness) -> bool:
    """Return whether the episode saw every result that the reference saw before its last move."""
    observations = [message.text for turn in episode.actions for message in turn.observation]
    observations += episode.results
    # An exchange's first message is the move itself.
    results = [
        message
        for exchange in reference.exchanges[:-1]
        for message in harness.exchange_messages(exchange)[1:]
    ]
    has_read = all(any(result.text in text for text in observations) for result in results)
    return has_read and set(images_in(results)) <= set(episode.images)
