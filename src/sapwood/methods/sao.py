"""SAO: asynchronous RL with one rollout of each task, a critic, and a loss that gates off-policy tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from sapwood.algorithms import Needs, Preset, piece
from sapwood.algorithms.baselines import discounted
from sapwood.algorithms.gae import Critic, td_errors, token_rewards, whitened
from sapwood.algorithms.losses import clip_range
from sapwood.config.settings import Recipe
from sapwood.core.episode import Credited, Group
from sapwood.core.errors import InputError
from sapwood.core.metrics import Estimates
from sapwood.learn.objective import MAX_LOG_RATIO, Tokens, weighted_log_likelihood

if TYPE_CHECKING:
    from torch import Tensor

HORIZON = 1.5  # how far GAE looks ahead, in lengths of the episode


@piece("credit", "sao", needs=Needs(own_samples=True), extras={"values": Critic})
def length_adaptive_gae(
    groups: Sequence[Group], *, values: Estimates, gamma: float, whiten: bool
) -> list[Credited]:
    """GAE whose λ grows with the episode's length, so that a final reward reaches the first token."""
    episodes = [episode for group in groups for episode in group.episodes]
    advantages: list[Sequence[float]] = []
    returns = []
    for episode in episodes:
        rewards = token_rewards(episode, episode.turn_rewards)
        lam = 1 - 1 / (HORIZON * max(1, len(rewards)))
        advantages.append(discounted(td_errors(rewards, values[episode.id], gamma), gamma * lam))
        returns.append(discounted(rewards, gamma))  # the critic learns whole returns, as if λ were 1
    if whiten:
        advantages = whitened(advantages)
    return list(map(Credited, episodes, advantages, returns))


def _refuse_a_second_weight(recipe: Recipe) -> None:
    if recipe.algorithm.importance in ("token", "sequence"):
        raise InputError(
            f"algorithm.loss={recipe.algorithm.loss} has an importance weight of its own; "
            "set algorithm.importance=auto.",
            "algorithm",
        )


@piece(
    "loss",
    "gated",
    needs=Needs(own_samples=True, tokenwise=True, corrects_off_policy=True),
    checks=[_refuse_a_second_weight],
)
def gated(tokens: Tokens, *, clip: float, clip_high: float | None) -> Tensor:
    """Weight each token by its ratio to the sampler, and mask it outside the range, whatever its sign."""
    log_ratios = tokens.learner_logprobs.detach() - tokens.sampler_logprobs
    ratios = log_ratios.clamp(max=MAX_LOG_RATIO).exp()
    low, high = clip_range(clip, clip_high)
    weights = ratios.masked_fill((ratios <= low) | (ratios >= high), 0.0)
    return weights * weighted_log_likelihood(tokens)


SAO = Preset(
    "sao",
    credit=length_adaptive_gae,
    loss=gated,
    clip=0.3,
    clip_high=5.0,  # so the ratio may be from 0.7 to 6
    tasks_per_step=32,
    group_size=1,
    critic={"lr_factor": 5.0, "warmup_steps": 10, "freeze_attention": True},
)
