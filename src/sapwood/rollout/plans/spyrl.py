"""SpyRL's phases, and the checks that its game measures the task at all."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from sapwood.chat.reasoning import without_reasoning
from sapwood.core.episode import Episode, Group
from sapwood.core.errors import RunError
from sapwood.rollout.table import Table
from sapwood.stats.intervals import clustered_wilson
from sapwood.tasks.spy import ABSTAIN, DETECTOR, SPY, Spy

log = logging.getLogger(__name__)

FEW_ABSTAIN, MANY_ABSTAIN = 0.1, 0.5
GIVEAWAY = 0.1  # over chance


@dataclass
class Phases:
    checked: bool = False
    detecting: bool = True
    steps: int = 0  # in this phase

    async def __call__(
        self,
        table: Table,
        *,
        tasks_per_step: int,
        group_size: int,
        phase_steps: int,
        detect_until: float,
        detect_again: float,
        probes: int,
        if_unfit: str,
    ) -> list[Group]:
        if probes and not self.checked:
            await _check(table, probes, must_fit=if_unfit == "stop")
        self.checked = True
        groups = await table.play_each(table.deal(tasks_per_step), group_size)
        table.figures["spy/detecting"] = float(self.detecting) if phase_steps else None
        kept = (
            [Group(g.id, tuple(map(self._in_phase, g.episodes))) for g in groups] if phase_steps else groups
        )

        games = [episode for group in groups for episode in group.episodes if episode.score]
        right = fmean([game.score.outcome for game in games if game.score] or [0.0])
        votes = [turn.reply.strip() for game in games for turn in game.actions if turn.role == DETECTOR]
        table.figures["spy/abstaining"] = abstaining = votes.count(ABSTAIN) / len(votes) if votes else 1.0
        if self.detecting:
            is_over = right >= detect_until and abstaining <= FEW_ABSTAIN
        else:
            is_over = 1 - right - abstaining >= detect_again or abstaining >= MANY_ABSTAIN
        self.steps += 1
        if is_over and self.steps >= phase_steps:
            self.detecting, self.steps = not self.detecting, 0
        return kept

    def _in_phase(self, game: Episode) -> Episode:
        turns = (t if (t.role == DETECTOR) == self.detecting else replace(t, weight=0.0) for t in game.turns)
        return replace(game, turns=tuple(turns))


async def _check(table: Table, probes: int, *, must_fit: bool) -> None:
    groups = await table.play_each(table.deal(probes, extra=1), 1)
    problems = list[str]()
    for label in dict.fromkeys(group.episodes[0].env for group in groups):
        games = [game for group in groups for game in group.episodes if game.env == label and game.score]
        if games and isinstance(env := table.room.harnesses[label].prompt.env, Spy):
            problems += _problems(games, env, table.figures)
    if problems and must_fit:
        raise RunError(
            f"{' '.join(problems)} To train all the same, set algorithm.if_unfit=warn.", "algorithm"
        )
    for problem in problems:
        log.warning("%s", problem)


def _problems(games: Sequence[Episode], env: Spy, figures: dict[str, float | None]) -> Iterator[str]:
    chance = 1 / env.players

    def measured(name: str, hits: Sequence[float]) -> tuple[float, bool]:
        figures[f"spy/by_{name}"] = rate = fmean(hits)
        return rate, clustered_wilson([[hit] for hit in hits])[0] > chance

    def by_rule(suspicion: Callable[[list[str]], float]) -> list[float]:
        return [_hit(game, env, suspicion) for game in games]

    rate, beats_chance = measured("votes", [game.score.outcome for game in games if game.score])
    if not beats_chance:
        yield (
            f"In {len(games)} games, {rate:.0%} of votes found the spy, which is not shown to beat the "
            f"{chance:.0%} of chance. So the votes say nothing of the task. Use a stronger model, "
            "or raise env.masked or algorithm.probes."
        )
    giveaways = {
        "length": (
            max(by_rule(len), by_rule(lambda words: -len(words)), key=fmean),
            "Set env.words below the usual length, or ask for one length in env.instructions.",
        ),
        "mark": (
            by_rule(lambda words: bool(env.mark) and env.mark in " ".join(words)),
            'Set env.mark="", or degrade the input in a way that leaves no mark.',
        ),
    }
    for name, (hits, mend) in giveaways.items():
        rate, beats_chance = measured(name, hits)
        if beats_chance and rate >= chance + GIVEAWAY:
            yield f"The {name} of an output alone gives the spy away in {rate:.0%} of games. {mend}"


def _hit(game: Episode, env: Spy, suspicion: Callable[[list[str]], float]) -> float:
    """The chance that the most suspicious output, as the detectors saw it, is the spy's."""
    performances = {turn.player: turn for turn in game.actions if turn.role != DETECTOR}.values()
    scores = [(suspicion(without_reasoning(t.reply).split()[: env.words]), t.role) for t in performances]
    return fmean(role == SPY for score, role in scores if score == max(scores)[0])
