"""python -m benchmarks.proposer: how many of a language model's proposals are valid, and pass the screen."""

import argparse
import json
import logging
from collections import Counter
from dataclasses import asdict, dataclass

from sapwood.algorithms.recipe_function import RecipeFunction
from sapwood.config.loader import load_recipe
from sapwood.evolve.candidates.drafter import RoundDrafter
from sapwood.evolve.candidates.proposer_model import open_proposer_model
from sapwood.evolve.proposers import PROPOSERS
from sapwood.runs.archive import FORMAT, Archive
from sapwood.runtime.lifecycle import open_run
from sapwood.runtime.models import open_agent

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
RECIPES = ("envrigger", "envgen", "babyai")
PROPOSALS = 20


@dataclass(frozen=True)
class ProposalCounts:
    """What became of one round's proposals."""

    proposals: int
    valid: int
    distinct: int  # of the valid ones
    for_the_gate: list[object]  # the layers of those that passed the screening
    problems: dict[str, int]  # of the invalid ones


def count_proposals(recipe_name: str, proposer_model: str) -> ProposalCounts:
    """Run the first round of a search, up to the gate."""
    overrides = {
        "evolve.model": proposer_model,
        "evolve.proposals": PROPOSALS,
        "evolve.candidates": PROPOSALS,
    }
    recipe = load_recipe(recipe_name, overrides)
    with open_run(recipe) as run, open_agent(run, recipe.model) as agent, open_proposer_model(run) as model:
        drafter = RoundDrafter(agent, Archive(FORMAT, 0), step=0, proposer_model=model)
        findings = drafter.diagnose()
        proposals = drafter.propose(RecipeFunction.find("evolve.proposer", "model", PROPOSERS), findings)
        first_round = drafter.admit_and_screen(proposals, findings, steps=0)

    invalid = [candidate for candidate in first_round.candidates if candidate.verdict == "invalid"]
    return ProposalCounts(
        proposals=PROPOSALS,
        valid=PROPOSALS - len(invalid),  # a valid one that repeats another is not archived
        distinct=len(first_round.candidates) - len(invalid),
        for_the_gate=[candidate.changes["layers"] for candidate in first_round.waiting],
        problems=dict(Counter(str(candidate.problem) for candidate in invalid)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    model = parser.parse_args().model
    logging.basicConfig(level=logging.INFO)
    print(json.dumps({name: asdict(count_proposals(name, model)) for name in RECIPES}, indent=2))


if __name__ == "__main__":
    main()
