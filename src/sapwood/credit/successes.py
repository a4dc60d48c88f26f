"""Imitation's credit: each different success counts once, and nothing else counts at all."""

from collections.abc import Iterator, Sequence

from sapwood.core.episode import Credited, Episode, Group


def successes(groups: Sequence[Group], *, keep_per_task: int) -> Iterator[Credited]:
    for group in groups:
        different = {tuple(t.reply_ids for t in e.turns): e for e in group.episodes if _is_right(e)}
        best = sorted(different.values(), key=lambda episode: -(episode.reward or 0))
        yield from (Credited(episode, 1.0) for episode in best[:keep_per_task])


def _is_right(episode: Episode) -> bool:
    """Where no reward function judges correctness, a demonstration is taken on trust."""
    return episode.solved or (episode.kind == "demonstration" and episode.success is None)
