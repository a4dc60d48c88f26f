"""GRPO: an episode is as good as its reward is above its group's."""

from collections.abc import Iterator, Mapping, Sequence

from sapwood.config.algorithms import Singleton
from sapwood.core.episode import Credited, Episode, Group
from sapwood.credit.baselines import centre, centre_apart, handed_back

ChannelWeights = Mapping[str, Mapping[str, float]]  # `env.channels`, by the environment's label


def grpo(
    groups: Sequence[Group],
    *,
    divide_by_std: bool,
    singleton: Singleton,
    separate_channels: bool,
    channel_weights: ChannelWeights,
) -> Iterator[Credited]:
    for group in groups:
        if separate_channels:
            rows, weights = [e.channels for e in group.episodes], channel_weights[group.episodes[0].env]
            advantages = centre_apart(rows, weights, divide_by_std=divide_by_std)
        else:
            advantages = centre(group.rewards, divide_by_std=divide_by_std, singleton=singleton)
        yield from map(Credited, group.episodes, advantages)


def turns(
    groups: Sequence[Group], *, divide_by_std: bool, separate_channels: bool, channel_weights: ChannelWeights
) -> Iterator[Credited]:
    """GRPO over a group's turns, each of which scores its episode's outcome and its own shaping."""
    for group in groups:
        rows = [row for episode in group.episodes for row in _turn_channels(episode)]
        if separate_channels:
            advantages = centre_apart(
                rows, channel_weights[group.episodes[0].env], divide_by_std=divide_by_std
            )
        else:
            advantages = centre([sum(row.values()) for row in rows], divide_by_std=divide_by_std)
        yield from handed_back(group.episodes, advantages)


def _turn_channels(episode: Episode) -> Iterator[dict[str, float]]:
    assert episode.score
    outcome = episode.score.channels
    for turn in episode.turns:
        yield outcome | {name: outcome.get(name, 0.0) + value for name, value in turn.shaping.items()}
