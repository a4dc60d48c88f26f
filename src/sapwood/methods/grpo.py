"""GRPO: an episode's advantage is its reward, normalised within its group. Dr. GRPO is a preset of it."""

from collections.abc import Iterator, Mapping, Sequence

from sapwood.algorithms import Needs, Preset, piece
from sapwood.algorithms.baselines import credit_turns, normalise
from sapwood.algorithms.options import Singleton
from sapwood.core.episode import Credited, Episode, Group

Channels = Mapping[str, float]


@piece("credit", "grpo", needs=Needs(compares_episodes=True, own_samples=True))
def grpo(
    groups: Sequence[Group],
    *,
    divide_by_std: bool,
    singleton: Singleton,
    separate_channels: bool,
    channel_weights: Mapping[str, Channels],
) -> Iterator[Credited]:
    """A = (R - mean) / (std + 1e-6), over the episodes of one task.

    The keyword arguments are keys of `[algorithm]` (algorithms/options.py), apart from `channel_weights`,
    which is `env.channels` for each environment.
    """
    for group in groups:
        if separate_channels:
            rewards = [episode.channels for episode in group.episodes]
            weights = channel_weights[group.episodes[0].env]
            advantages = normalise_by_channel(rewards, weights, divide_by_std=divide_by_std)
        else:
            advantages = normalise(group.rewards, divide_by_std=divide_by_std, singleton=singleton)
        for episode, advantage in zip(group.episodes, advantages, strict=True):
            yield Credited(episode, advantage)


@piece("credit", "turns", needs=Needs(compares_episodes=True, own_samples=True))
def grpo_over_turns(
    groups: Sequence[Group],
    *,
    divide_by_std: bool,
    separate_channels: bool,
    channel_weights: Mapping[str, Channels],
) -> Iterator[Credited]:
    """Normalise over a group's turns, so that a process reward reaches the turn that earned it."""
    for group in groups:
        rewards = [channels for episode in group.episodes for channels in _turn_channels(episode)]
        if separate_channels:
            weights = channel_weights[group.episodes[0].env]
            advantages = normalise_by_channel(rewards, weights, divide_by_std=divide_by_std)
        else:
            totals = [sum(channels.values()) for channels in rewards]
            advantages = normalise(totals, divide_by_std=divide_by_std)
        yield from credit_turns(group.episodes, advantages)


def normalise_by_channel(
    rewards: Sequence[Channels], weights: Channels, *, divide_by_std: bool
) -> list[float]:
    """Normalise each channel by itself, and weight it afterwards, where no deviation cancels the weight."""
    successes = [channels.get("success", 0.0) for channels in rewards]
    totals = normalise(successes, divide_by_std=divide_by_std)
    names = {name for channels in rewards for name in channels} - {"success"}
    for name in sorted(names):
        values = [channels.get(name, 0.0) for channels in rewards]
        # A shaping channel is always scaled, by its population deviation, so only its weight sets its size.
        normalised = normalise(values, divide_by_std=True, ddof=0)
        weight = abs(weights.get(name, 1.0))  # its sign is in the rewards already
        totals = [total + weight * value for total, value in zip(totals, normalised, strict=True)]
    return totals


def _turn_channels(episode: Episode) -> Iterator[Channels]:
    """Yield each turn's reward: the episode's outcome, plus that turn's own shaping."""
    assert episode.score
    of_score = episode.score.channels
    for turn in episode.turns:
        yield of_score | {name: of_score.get(name, 0.0) + value for name, value in turn.shaping.items()}


GRPO = Preset("grpo", credit=grpo)
DR_GRPO = Preset("dr_grpo", credit=grpo, divide_by_std=False, aggregation="constant")
