"""Dr. MAS: each turn scores its player's reward, against all the turns of its role on that task."""

from collections.abc import Iterator, Sequence

from sapwood.algorithms import Needs, piece
from sapwood.algorithms.baselines import credit_turns, for_each_turn, normalise, penalised
from sapwood.algorithms.options import Singleton
from sapwood.core.episode import Credited, Group


@piece("credit", "dr_mas", needs=Needs(compares_episodes=True, own_samples=True))
def dr_mas(
    groups: Sequence[Group], *, divide_by_std: bool, singleton: Singleton, invalid_penalty: float
) -> Iterator[Credited]:
    # A group holds the episodes of one role, unless `per_role` is off.
    for group in groups:
        turns = [turn for episode in group.episodes for turn in episode.turns]
        rewards = penalised(for_each_turn(group.episodes, group.rewards), turns, invalid_penalty)
        advantages = normalise(rewards, divide_by_std=divide_by_std, singleton=singleton)
        yield from credit_turns(group.episodes, advantages)
