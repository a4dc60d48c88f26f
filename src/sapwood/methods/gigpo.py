"""GiGPO: besides whole episodes, compare the actions that followed the same observation, their anchor."""

import difflib
from collections.abc import Iterator, Sequence
from typing import Literal

from pydantic import Field

from sapwood.algorithms import Needs, Options, Preset, piece
from sapwood.algorithms.baselines import (
    credit_turns,
    discounted,
    for_each_turn,
    normalise,
    normalise_within,
    penalised,
)
from sapwood.config.base import NonNegative, Share
from sapwood.core.episode import Credited, Group
from sapwood.core.metrics import Metrics


class GigpoOptions(Options):
    step_weight: NonNegative = Field(default=1.0, description="The weight ω of the turn-level advantage.")
    anchor_similarity: Share = Field(
        default=1.0,
        description="Below 1, an observation joins the first anchor with at least this `difflib` ratio.",
    )
    episode_statistics: Literal["per_step", "per_episode"] = Field(
        default="per_step",
        description="With `per_step`, the first z is taken over turns, as in the authors' code, so long "
        "episodes weigh more.",
    )


@piece("credit", "gigpo", needs=Needs(compares_episodes=True, own_samples=True))
def gigpo(
    groups: Sequence[Group],
    *,
    gamma: float,
    divide_by_std: bool,
    invalid_penalty: float,
    options: GigpoOptions,
    metrics: Metrics,
) -> Iterator[Credited]:
    turn_count = 0
    anchor_count = 0
    for group in groups:
        turns = [turn for episode in group.episodes for turn in episode.turns]

        # The episode-level advantage, repeated for each of the episode's turns.
        if options.episode_statistics == "per_step":
            rewards = penalised(for_each_turn(group.episodes, group.rewards), turns, invalid_penalty)
            episode_advantages = normalise(rewards, divide_by_std=divide_by_std)
        else:
            normalised = normalise(group.rewards, divide_by_std=divide_by_std)
            episode_advantages = for_each_turn(group.episodes, normalised)

        # The step-level advantage: a turn's return, against the returns of the turns with its anchor.
        returns = [value for episode in group.episodes for value in discounted(episode.turn_rewards, gamma)]
        returns = penalised(returns, turns, invalid_penalty)
        texts = anchor_texts([turn.seen for turn in turns], options.anchor_similarity)
        anchors = [(text, turn.seen_images) for text, turn in zip(texts, turns, strict=True)]
        step_advantages = normalise_within(anchors, returns, divide_by_std=divide_by_std)

        advantages = [
            of_episode + options.step_weight * of_step
            for of_episode, of_step in zip(episode_advantages, step_advantages, strict=True)
        ]
        yield from credit_turns(group.episodes, advantages)
        turn_count += len(turns)
        anchor_count += len(set(anchors))
    # Near 1, observations do not repeat, and only the episode-level advantage is left.
    metrics["credit/turns_per_anchor"] = turn_count / anchor_count


def anchor_texts(observations: Sequence[str], similarity: float) -> list[str]:
    """Return, for each observation, the first anchor that is similar to it, or else the observation."""
    if similarity == 1:
        return list(observations)
    anchors: list[str] = []
    anchor_of = {}
    for text in dict.fromkeys(observations):
        for anchor in anchors:
            if _is_similar(anchor, text, similarity):
                anchor_of[text] = anchor
                break
        else:
            anchors.append(text)
            anchor_of[text] = text
    return [anchor_of[text] for text in observations]


def _is_similar(first: str, second: str, similarity: float) -> bool:
    matcher = difflib.SequenceMatcher(None, first, second)
    # The quick ratio is an upper bound, which rules most pairs out cheaply.
    return matcher.quick_ratio() >= similarity and matcher.ratio() >= similarity


GIGPO = Preset("gigpo", credit=gigpo, gamma=0.95)
