"""DPO on pairs of episodes, and segment DPO, which compares a failure with a retry from its first mistake."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from pydantic import Field

from sapwood.algorithms import Needs, Options, Preset, piece
from sapwood.algorithms.bound_piece import BoundPiece
from sapwood.config.base import Positive, Whole
from sapwood.config.settings import Recipe
from sapwood.core.background import gather
from sapwood.core.episode import Credited, Episode, Group
from sapwood.core.errors import InputError
from sapwood.core.metrics import Metrics
from sapwood.core.tree import shared_length
from sapwood.learn.objective import Tokens, sum_within
from sapwood.rollout.shaping import PROCESS_CHANNEL
from sapwood.rollout.table import Slot, Table
from sapwood.stats.rewards import is_flat

if TYPE_CHECKING:
    from torch import Tensor


class PairOptions(Options):
    segment_turns: Whole = Field(
        default=0,
        description="The most turns that count from where two episodes diverge, with as many on both "
        "sides. With 0, whole episodes count.",
    )


class DpoOptions(Options):
    beta: Positive = Field(default=0.1, description="The β of DPO.")


@piece("credit", "pairs", needs=Needs(compares_episodes=True, gives_pairs=True))
def pairs(groups: Sequence[Group], *, options: PairOptions, metrics: Metrics) -> Iterator[Credited]:
    """Make each pair a group of its own, whose winner has the advantage 1 and whose loser -1."""
    count = 0
    for group in groups:
        for pair in _pair_up(group.episodes):
            loser, winner = sorted(pair, key=_reward)
            segment = _segment(winner, loser, options.segment_turns)
            if not segment or is_flat([_reward(loser), _reward(winner)]):
                continue
            count += 1
            for episode, sign in ((winner, 1.0), (loser, -1.0)):
                advantages = [sign if turn in segment else 0.0 for turn in range(len(episode.turns))]
                yield Credited.by_turn(replace(episode, group_id=f"{winner.id}>{loser.id}"), advantages)
    metrics["credit/pairs"] = count


def _pair_up(episodes: Sequence[Episode]) -> list[tuple[Episode, Episode]]:
    """Pair each with the expert's, or each fork with its parent, or else the best with the worst, inwards."""
    experts = [episode for episode in episodes if episode.kind == "demonstration"]
    sampled = [episode for episode in episodes if episode.kind != "demonstration"]
    if experts and sampled:
        return [(experts[0], episode) for episode in sampled]
    by_id = {episode.id: episode for episode in episodes}
    forks = [
        (by_id[episode.branch.parent], episode)
        for episode in episodes
        if episode.branch and episode.branch.parent in by_id
    ]
    if forks:
        return forks
    ranked = sorted(episodes, key=_reward)
    return list(zip(ranked[: len(ranked) // 2], reversed(ranked), strict=False))


def _segment(winner: Episode, loser: Episode, segment_turns: int) -> range:
    """Return the turns that count. A segment starts where the two diverge, and is as long on both sides."""
    winner_replies = [turn.reply_ids for turn in winner.turns]
    loser_replies = [turn.reply_ids for turn in loser.turns]
    if winner_replies == loser_replies or not (winner.sampled_tokens and loser.sampled_tokens):
        return range(0)
    if not segment_turns:
        return range(max(len(winner_replies), len(loser_replies)))
    start = shared_length(winner_replies, loser_replies)
    return range(start, min(start + segment_turns, len(winner_replies), len(loser_replies)))


def _reward(episode: Episode) -> float:
    return episode.reward or 0.0


def _require_pairs(recipe: Recipe, *, pieces: Mapping[str, BoundPiece]) -> None:
    loss = f"algorithm.loss={recipe.algorithm.loss}"
    credit = pieces["credit"]
    if credit.is_declared and not credit.needs.gives_pairs:
        raise InputError(f"{loss} needs a winner and a loser; set algorithm.credit=pairs.", "algorithm")
    if recipe.algorithm.aggregation != "sequence_mean":
        raise InputError(
            f"{loss} is a mean over pairs; set algorithm.aggregation=sequence_mean.", "algorithm"
        )


@piece("loss", "dpo", needs=Needs(corrects_off_policy=True), checks=[_require_pairs])
def dpo(tokens: Tokens, *, reference: Tensor, options: DpoOptions) -> Tensor:
    """Give each token the loss of its pair, -log sigmoid(β · margin)."""
    # The advantages are 1 and -1, so the sum over a pair is the winner's log-ratio minus the loser's.
    signed_log_ratios = tokens.advantages * (tokens.learner_logprobs - reference)
    margins = options.beta * sum_within(signed_log_ratios, tokens.groups)
    return (-margins).logaddexp(margins.new_zeros(()))


@piece(
    "plan", "retry", needs=Needs(compares_episodes=True, single_agent=True, reads_success=True, forks=True)
)
async def retry(table: Table, *, tasks_per_step: int, group_size: int) -> list[Group]:
    """Play half of a group afresh. The other half retries its failures from their first mistake."""
    retry_count = group_size // 2

    async def play(slot: Slot) -> Group:
        first_tries = (await table.play(slot, group_size - retry_count, forkable=True)).episodes
        failures = [
            episode for episode in first_tries if episode.score and episode.actions and not episode.solved
        ]
        points = []
        for episode in itertools.islice(itertools.cycle(failures), retry_count):
            points.append((episode, slot.rng.choice(first_bad_turns(episode))))
        retries = await gather(table.fork(episode, turn) for episode, turn in points)
        return Group(slot.id, (*first_tries, *retries))

    return await gather(map(play, table.deal(tasks_per_step)))


def first_bad_turns(episode: Episode) -> list[int]:
    """Return the first action that the environment or a process reward faulted, or else all actions."""
    actions = [index for index, turn in enumerate(episode.turns) if turn.purpose == "action"]
    for index in actions:
        turn = episode.turns[index]
        if turn.status != "ok" or turn.shaping.get(PROCESS_CHANNEL, 0) < 0:
            return [index]
    return actions


DPO = Preset(
    "dpo",
    credit=pairs,
    loss=dpo,
    aggregation="sequence_mean",
    keeps=["demonstrations"],
    if_given={"demonstrations": {"plan": "demonstrations"}},
)
