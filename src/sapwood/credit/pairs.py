"""Preferences: each pair becomes a group of its own, whose winner has advantage 1 and whose loser -1."""

from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import replace

from sapwood.core.episode import Credited, Episode, Group
from sapwood.core.tree import shared_length
from sapwood.stats.rewards import is_flat


def pairs(
    groups: Sequence[Group], *, segment_turns: int, metrics: MutableMapping[str, float]
) -> Iterator[Credited]:
    metrics["credit/pairs"] = 0
    for group in groups:
        for pair in _matches(group.episodes):
            loser, winner = sorted(pair, key=_reward)
            if is_flat([_reward(loser), _reward(winner)]) or not (
                span := _span(winner, loser, segment_turns)
            ):
                continue
            metrics["credit/pairs"] += 1
            for episode, sign in ((winner, 1.0), (loser, -1.0)):
                paired = replace(episode, group_id=f"{winner.id}>{loser.id}")
                yield Credited.by_turn(paired, [sign * (at in span) for at in range(len(episode.turns))])


def _matches(episodes: Sequence[Episode]) -> list[tuple[Episode, Episode]]:
    """Each with the expert's, or each fork with its parent, or else the best with the worst and so on."""
    played = [episode for episode in episodes if episode.kind != "demonstration"]
    if played and (experts := [episode for episode in episodes if episode.kind == "demonstration"]):
        return [(experts[0], episode) for episode in played]
    by_id = {episode.id: episode for episode in episodes}
    if forks := [(by_id[e.branch.parent], e) for e in episodes if e.branch and e.branch.parent in by_id]:
        return forks
    ranked = sorted(episodes, key=_reward)
    return list(zip(ranked[: len(ranked) // 2], reversed(ranked), strict=False))


def _span(winner: Episode, loser: Episode, segment_turns: int) -> range:
    """The turns that count. A segment starts where the two part, and is as long on both sides."""
    first, second = ([turn.reply_ids for turn in episode.turns] for episode in (winner, loser))
    if first == second or not (winner.sampled_tokens and loser.sampled_tokens):
        return range(0)
    if not segment_turns:
        return range(max(len(first), len(second)))
    start = shared_length(first, second)
    return range(start, min(start + segment_turns, len(first), len(second)))


def _reward(episode: Episode) -> float:
    return episode.reward or 0.0
