"""SignBalance: a success counts the same however rare it is, so a lucky guess gets no extra weight."""

from collections.abc import Iterator, Sequence

from sapwood.algorithms import Needs, Preset, piece
from sapwood.config.settings import Recipe
from sapwood.core.episode import Credited, Group
from sapwood.core.errors import InputError


def _refuse_added_rewards(recipe: Recipe) -> None:
    reward = recipe.reward
    if reward.process or reward.rubric or reward.assertion_scale:
        raise InputError(
            f"{recipe.algorithm.credit} reads success alone; leave [reward] out, or set algorithm.name=grpo.",
            "algorithm",
        )


@piece(
    "credit",
    "signbalance",
    needs=Needs(compares_episodes=True, own_samples=True, reads_success=True),
    checks=[_refuse_added_rewards],
)
def signbalance(groups: Sequence[Group]) -> Iterator[Credited]:
    for group in groups:
        successes = sum(episode.solved for episode in group.episodes)
        failures = len(group.episodes) - successes
        for episode in group.episodes:
            if not failures:
                yield Credited(episode, 0.0)
            elif episode.solved:
                yield Credited(episode, 1.0)
            else:
                yield Credited(episode, -successes / failures)  # so that the group's advantages sum to 0


SIGNBALANCE = Preset("signbalance", credit=signbalance, epochs=2)
