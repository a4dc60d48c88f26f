"""EnvGen: a training mix of an environment's options, from the model's success with each."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from sapwood.config.settings import Recipe
from sapwood.core.errors import InputError
from sapwood.evolve.candidates.proposals import Evidence, Proposal
from sapwood.evolve.experiments.outcomes import normalized_outcome
from sapwood.evolve.proposers.layers import require_training

# The least weight of a skill that is seldom solved, since it may come within reach before the next search.
MIN_HARD_WEIGHT = 0.05


@dataclass(frozen=True)
class Skill:
    """One combination of `evolve.variants`, and the model's success at it."""

    options: Mapping[str, Any]
    success: float

    @property
    def weight(self) -> float:
        """A skill counts as much as its rewards vary, which is most at a success of one half."""
        variance = self.success * (1 - self.success)
        return max(variance, MIN_HARD_WEIGHT) if self.success < 0.5 else variance

    def __str__(self) -> str:
        options = " ".join(f"{key}={value}" for key, value in self.options.items())
        return f"{options}: {self.success:.0%}"


def check(recipe: Recipe) -> None:
    """Raise `InputError` unless there are options to mix, and a model that trains on the mix."""
    if not recipe.evolve.variants:
        raise InputError(
            "envgen chooses among an environment's options; set evolve.variants.hops=[1,2], say."
        )
    require_training(recipe.evolve)


def envgen(evidence: Evidence) -> Iterator[Proposal]:
    """Propose a `variant` layer for each skill, with shares in proportion to their weights."""
    if evidence.tried:  # from the same weights, a second mix would differ only by luck
        return
    skills = measure_skills(evidence)
    if not any(0 < skill.success < 1 for skill in skills):
        return
    total_weight = sum(skill.weight for skill in skills)
    layers = []
    for skill in skills:
        share = round(evidence.recipe.evolve.share * skill.weight / total_weight, 2)
        if share:
            layers.append({"kind": "variant", "options": skill.options, "share": share})
    title = "Success" if evidence.measure == "success" else "From the lowest reward to the highest,"
    yield Proposal(f"{title} at {', '.join(map(str, skills))}.", layers)


def measure_skills(evidence: Evidence) -> list[Skill]:
    """Play tasks of each combination of `evolve.variants`."""
    combinations = evidence.recipe.evolve.combinations
    batches = [evidence.try_out([{"kind": "variant", "options": options}], ()) for options in combinations]
    all_episodes = [episode for episodes in batches for episode in episodes]
    return [
        Skill(options, normalized_outcome(episodes, all_episodes))
        for options, episodes in zip(combinations, batches, strict=True)
    ]
