"""SAO's credit: GAE that looks further ahead in a longer episode, and a critic that learns whole returns."""

from collections.abc import Sequence

from sapwood.core.episode import Credited, Group
from sapwood.credit.baselines import discounted
from sapwood.credit.gae import Estimates, on_tokens, surprises, whitened

REACH = 1.5  # of GAE, in lengths of the episode


def sao(groups: Sequence[Group], *, values: Estimates, gamma: float, whiten: bool) -> list[Credited]:
    episodes = [episode for group in groups for episode in group.episodes]
    advantages, returns = [], []
    for episode in episodes:
        rewards = on_tokens(episode, episode.turn_rewards)
        lam = 1 - 1 / (REACH * max(1, len(rewards)))
        advantages.append(discounted(surprises(rewards, values[episode.id], gamma), gamma * lam))
        returns.append(discounted(rewards, gamma))
    return list(map(Credited, episodes, whitened(advantages) if whiten else advantages, returns))
