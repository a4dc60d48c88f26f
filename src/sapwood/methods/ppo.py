"""PPO: advantages from a learned critic by GAE. One episode of a task is enough."""

from collections.abc import Sequence

from sapwood.algorithms import Needs, Preset, piece
from sapwood.algorithms.gae import Critic, credit_by_gae
from sapwood.core.episode import Credited, Group
from sapwood.core.metrics import Estimates


@piece("credit", "gae", needs=Needs(own_samples=True), extras={"values": Critic})
def gae(
    groups: Sequence[Group], *, values: Estimates, gamma: float, lam: float, whiten: bool
) -> list[Credited]:
    episodes = [episode for group in groups for episode in group.episodes]
    rewards = [episode.turn_rewards for episode in episodes]
    return credit_by_gae(episodes, rewards, values, gamma=gamma, lam=lam, whiten=whiten)


PPO = Preset("ppo", credit=gae, epochs=2)
