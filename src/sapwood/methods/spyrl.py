"""SpyRL: a game of finding the spy turns a task without an answer into one with verifiable rewards.

Detectors and performers learn in alternating phases. Before the first update, a probe checks that the votes
measure the task at all.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Literal, Self

from pydantic import Field, model_validator

from sapwood.algorithms import Needs, Options, piece
from sapwood.algorithms.baselines import moving_average, normalise
from sapwood.chat.reasoning import without_reasoning
from sapwood.config.base import Share, Whole
from sapwood.config.settings import Recipe
from sapwood.core.env import Env
from sapwood.core.episode import Credited, Episode, Group
from sapwood.core.errors import InputError, RunError
from sapwood.core.metrics import Metrics
from sapwood.core.players import role_of
from sapwood.rollout.table import Table
from sapwood.stats.intervals import clustered_wilson
from sapwood.tasks.spy import ABSTAIN, DETECTOR, SPY, Spy

log = logging.getLogger(__name__)

FEW_ABSTAIN = 0.1
MANY_ABSTAIN = 0.5
GIVEAWAY_MARGIN = 0.1  # over chance, from which a superficial rule gives the spy away


class SpyOptions(Options):
    may_change_on_resume = frozenset({"probes", "if_unfit"})

    phase_steps: Whole = Field(
        default=5,
        description="The fewest steps in a phase, in which only the detectors or only the performers "
        "learn. With 0, both learn at once.",
    )
    detect_until: Share = Field(
        default=0.9,
        description="The performing phase begins at this share of right votes, if at most 10% abstain.",
    )
    detect_again: Share = Field(
        default=0.4,
        description="The detecting phase begins at this share of wrong votes, or if half abstain.",
    )
    probes: Whole = Field(
        default=64,
        description="The number of games that check the task before the first update. With 0, nothing is "
        "checked.",
    )
    if_unfit: Literal["stop", "warn"] = Field(
        default="stop",
        description="Whether a task that fails those checks stops the run or only gets a warning.",
    )

    @model_validator(mode="after")
    def _keep_the_phases_apart(self) -> Self:
        if self.detect_until <= 1 - self.detect_again:
            raise ValueError(
                "a phase would end as it began; raise algorithm.detect_until or algorithm.detect_again"
            )
        return self


def _require_its_game(recipe: Recipe, *, envs: Mapping[str, Env]) -> None:
    if not all(isinstance(env, Spy) for env in envs.values()):
        raise InputError(
            f"The plan {recipe.algorithm.plan} plays one game. Set env.name=spy, or algorithm.plan=groups.",
            "algorithm",
        )


@piece("plan", "spyrl", needs=Needs(whole_step=True), checks=[_require_its_game])
@dataclass
class Phases:
    checked: bool = False
    detecting: bool = True
    steps: int = 0  # in this phase

    async def __call__(
        self, table: Table, *, tasks_per_step: int, group_size: int, options: SpyOptions
    ) -> list[Group]:
        if options.probes and not self.checked:
            await _probe(table, options)
        self.checked = True
        groups = await table.play_each(table.deal(tasks_per_step), group_size)

        trained = groups
        table.metrics["spy/detecting"] = None
        if options.phase_steps:
            trained = [
                Group(group.id, tuple(map(self._mask_other_phase, group.episodes))) for group in groups
            ]
            table.metrics["spy/detecting"] = float(self.detecting)

        games = [episode for group in groups for episode in group.episodes if episode.score]
        votes = [turn.reply.strip() for game in games for turn in game.actions if turn.role == DETECTOR]
        right = fmean(_outcomes(games)) if games else 0.0
        abstaining = votes.count(ABSTAIN) / len(votes) if votes else 1.0
        table.metrics["spy/abstaining"] = abstaining
        self._advance(right, abstaining, options)
        return trained

    def _mask_other_phase(self, game: Episode) -> Episode:
        turns = []
        for turn in game.turns:
            is_learning = (turn.role == DETECTOR) == self.detecting
            turns.append(turn if is_learning else replace(turn, weight=0.0))
        return replace(game, turns=tuple(turns))

    def _advance(self, right: float, abstaining: float, options: SpyOptions) -> None:
        """End the phase once the detectors have caught up, or once the performers fool them again."""
        if self.detecting:
            is_over = right >= options.detect_until and abstaining <= FEW_ABSTAIN
        else:
            wrong = 1 - right - abstaining
            is_over = wrong >= options.detect_again or abstaining >= MANY_ABSTAIN
        self.steps += 1
        if is_over and self.steps >= options.phase_steps:
            self.detecting = not self.detecting
            self.steps = 0


@piece("credit", "spyrl", needs=Needs(own_samples=True))
@dataclass
class SpyAdvantages:
    """Votes are compared within their group, and performances with a running mean for their role."""

    baselines: dict[str, float] = field(default_factory=dict)

    def __call__(
        self, groups: Sequence[Group], *, baseline_decay: float, per_role: bool
    ) -> Iterator[Credited]:
        rewards_by_role: dict[str, list[float]] = {}
        for group in groups:
            votes = Group(group.id, tuple(vote for vote in group.episodes if role_of(vote) == DETECTOR))
            yield from map(Credited, votes.episodes, normalise(votes.rewards, divide_by_std=True))
            for episode, reward in zip(group.episodes, group.rewards, strict=True):
                role = role_of(episode)
                if role == DETECTOR:
                    continue
                rewards_by_role.setdefault(role, []).append(reward)
                baseline = self.baselines.get(role, 0.0) if per_role else 0.0
                yield Credited(episode, reward - baseline)
        for role, rewards in rewards_by_role.items():
            self.baselines[role] = moving_average(
                self.baselines.get(role, 0.0), fmean(rewards), baseline_decay
            )


async def _probe(table: Table, options: SpyOptions) -> None:
    groups = await table.play_each(table.deal(options.probes, extra=1), 1)
    episodes = [episode for group in groups for episode in group.episodes]
    problems: list[str] = []
    for label in dict.fromkeys(episode.env for episode in episodes):
        games = [game for game in episodes if game.env == label and game.score]
        env = table.env(label)
        if games and isinstance(env, Spy):
            problems += _problems(games, env, table.metrics)
    if problems and options.if_unfit == "stop":
        raise RunError(
            f"{' '.join(problems)} To train all the same, set algorithm.if_unfit=warn.", "algorithm"
        )
    for problem in problems:
        log.warning("%s", problem)


def _problems(games: Sequence[Episode], env: Spy, metrics: Metrics) -> Iterator[str]:
    """Yield each reason to doubt that the votes depend on how well the task was performed."""
    chance = 1 / env.players

    def beats_chance(hits: Sequence[float]) -> bool:
        low, _ = clustered_wilson([[hit] for hit in hits])
        return low > chance

    def hits_of(suspicion: Callable[[list[str]], float]) -> list[float]:
        return [_chance_of_hit(game, env, suspicion) for game in games]

    votes = _outcomes(games)
    metrics["spy/by_votes"] = fmean(votes)
    if not beats_chance(votes):
        yield (
            f"In {len(games)} games, {fmean(votes):.0%} of votes found the spy, which is not shown to "
            f"beat the {chance:.0%} of chance. So the votes say nothing of the task. Use a stronger model, "
            "or raise env.masked or algorithm.probes."
        )

    by_longest = hits_of(len)
    by_shortest = hits_of(lambda words: -len(words))
    by_mark = hits_of(lambda words: bool(env.mark) and env.mark in " ".join(words))
    giveaways = {
        "length": (
            max(by_longest, by_shortest, key=fmean),
            "Set env.words below the usual length, or ask for one length in env.instructions.",
        ),
        "mark": (by_mark, 'Set env.mark="", or degrade the input in a way that leaves no mark.'),
    }
    for name, (hits, fix) in giveaways.items():
        rate = fmean(hits)
        metrics[f"spy/by_{name}"] = rate
        if beats_chance(hits) and rate >= chance + GIVEAWAY_MARGIN:
            yield f"The {name} of an output alone gives the spy away in {rate:.0%} of games. {fix}"


def _chance_of_hit(game: Episode, env: Spy, suspicion: Callable[[list[str]], float]) -> float:
    """Return the chance that the most suspicious output, as the detectors saw it, is the spy's."""
    performances = {turn.player: turn for turn in game.actions if turn.role != DETECTOR}
    suspicions = {
        player: suspicion(without_reasoning(turn.reply).split()[: env.words])
        for player, turn in performances.items()
    }
    highest = max(suspicions.values())
    suspects = [performances[player] for player, value in suspicions.items() if value == highest]
    return fmean(turn.role == SPY for turn in suspects)


def _outcomes(games: Sequence[Episode]) -> list[float]:
    return [game.score.outcome for game in games if game.score]
