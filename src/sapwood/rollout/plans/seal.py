"""SEAL: common kinds of failure weigh more, and earn a guideline in the prompt."""

import contextlib
import functools
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from sapwood.core.background import gather
from sapwood.core.episode import Episode, Group
from sapwood.core.task import Task
from sapwood.envs.layers.advice import InstructionWrapper
from sapwood.envs.layers.stack import LayeredTask
from sapwood.envs.live import EpisodeEnv
from sapwood.rollout.labels import label_of
from sapwood.rollout.table import Slot, Table

BASE: Mapping[str, float] = {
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
LIGHTEST, HEAVIEST = 0.5, 2.0
TRUSTED = 32  # episodes, from which a label's figures count in full
MOMENTUM = 0.75
FEWEST, RAREST, BEST = 8, 0.1, 0.6  # for a guideline: its episodes, their share of failures, their reward


@dataclass
class Seal:
    weights: dict[str, float] = field(default_factory=lambda: dict(BASE))
    counts: dict[str, int] = field(default_factory=dict)  # in this epoch
    rewards: dict[str, float] = field(default_factory=dict)  # summed
    dealt: int = 0  # in this epoch

    async def __call__(
        self,
        table: Table,
        *,
        tasks_per_step: int,
        group_size: int,
        label_weights: bool,
        guidelines: int,
        shuffle_labels: bool,
    ) -> list[Group]:
        advice = " ".join(GUIDELINES[label] for label in self.worst()[:guidelines])
        if self.dealt >= sum(len(dataset.tasks) for dataset in table.room.datasets):
            self.counts, self.rewards, self.dealt = {}, {}, 0
        slots = table.deal(tasks_per_step)
        groups = await gather(_labelled(table, slot, group_size, advice) for slot in slots)
        labels = [episode.label for group in groups for episode in group.episodes]
        if shuffle_labels:
            table.rng.shuffle(labels)
        episodes = [replace(e, label=labels.pop(0)) for group in groups for e in group.episodes]
        self.dealt += len(slots)
        self.update(episodes)
        table.figures |= {
            f"labels/{label}": n / len(episodes)
            for label, n in Counter(e.label for e in episodes).items()
            if label
        }
        table.figures |= {f"label_weights/{label}": self.weights[label] for label in self.counts}
        episodes = [table.keep(self._weighed(episode) if label_weights else episode) for episode in episodes]
        return [Group(slot.id, tuple(e for e in episodes if e.group_id == slot.id)) for slot in slots]

    def update(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            if episode.label and episode.score:
                self.counts[episode.label] = self.counts.get(episode.label, 0) + 1
                self.rewards[episode.label] = self.rewards.get(episode.label, 0.0) + episode.score.outcome
        for label, base in BASE.items():
            count = self.counts.get(label, 0) * (label != "pass")
            urgency = count / sum(self.counts.values()) * (1 - self._reward(label)) if count else 0.0
            target = min(HEAVIEST, max(LIGHTEST, base * (1 + urgency * min(1, count / TRUSTED))))
            self.weights[label] = MOMENTUM * self.weights[label] + (1 - MOMENTUM) * target

    def worst(self) -> list[str]:
        """The failures that deserve a guideline, the costliest first."""
        failures = {label: count for label, count in self.counts.items() if label in GUIDELINES}
        costs = {
            label: share * (1 - self._reward(label))
            for label, count in failures.items()
            if count >= FEWEST
            and (share := count / sum(failures.values())) >= RAREST
            and self._reward(label) < BEST
        }
        return sorted(costs, key=lambda label: (-costs[label], label))

    def _reward(self, label: str) -> float:
        return self.rewards[label] / self.counts[label]

    def _weighed(self, episode: Episode) -> Episode:
        weight = self.weights[episode.label] if episode.label else 1.0
        return replace(
            episode, turns=tuple(replace(turn, weight=turn.weight * weight) for turn in episode.turns)
        )


async def _labelled(table: Table, slot: Slot, count: int, advice: str) -> Group:
    group = await table.play_amended(slot, count, functools.partial(_advised, advice) if advice else None)
    reference = await table.reference(slot)
    harness = table.room.harnesses[slot.env]
    return Group(group.id, tuple(replace(e, label=label_of(e, reference, harness)) for e in group.episodes))


def _advised(advice: str, layered: LayeredTask) -> LayeredTask:
    @contextlib.asynccontextmanager
    async def opener(task: Task) -> AsyncIterator[EpisodeEnv]:
        async with layered.opener(task) as inner:
            yield InstructionWrapper(inner, advice)

    return LayeredTask(layered.task, opener, (*layered.names, "guidelines"))
