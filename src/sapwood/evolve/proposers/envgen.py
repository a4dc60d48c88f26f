"""EnvGen: a mix of the generator's settings, from the model's success at each."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from sapwood.evolve.candidates.proposals import Evidence, Proposal
from sapwood.evolve.experiments.outcomes import rate_among

# The weight of a skill that is never solved: it may come within reach before the next look.
OUT_OF_REACH = 0.05


@dataclass(frozen=True)
class Skill:
    options: Mapping[str, Any]
    success: float

    def __str__(self) -> str:
        return f"{' '.join(f'{key}={value}' for key, value in self.options.items())}: {self.success:.0%}"


def envgen(evidence: Evidence) -> Iterator[Proposal]:
    """Each setting counts as much as its rewards vary, which is most at a success of one half."""
    if evidence.tried:  # from the same weights, a second mix would differ only by luck
        return
    skills = measured(evidence)
    weights = [max(one.success * (1 - one.success), OUT_OF_REACH * (one.success < 0.5)) for one in skills]
    if any(0 < skill.success < 1 for skill in skills):
        shares = [round(evidence.recipe.evolve.share * weight / sum(weights), 2) for weight in weights]
        layers = [
            {"kind": "variant", "options": skill.options, "share": share}
            for skill, share in zip(skills, shares, strict=True)
            if share
        ]
        title = "Success" if evidence.measure == "success" else "From the lowest reward to the highest,"
        yield Proposal(f"{title} at {', '.join(map(str, skills))}.", layers)


def measured(evidence: Evidence) -> list[Skill]:
    combinations = evidence.recipe.evolve.combinations
    played = [evidence.try_out([{"kind": "variant", "options": options}], ()) for options in combinations]
    everyone = [episode for episodes in played for episode in episodes]
    return [
        Skill(options, rate_among(episodes, everyone))
        for options, episodes in zip(combinations, played, strict=True)
    ]
