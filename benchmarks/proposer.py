"""python -m benchmarks.proposer: how many of a language model's proposals are valid, and pass the screen."""

import argparse
import json
import logging
from collections import Counter
from dataclasses import asdict, dataclass

from sapwood.algorithms.hook import Hook
from sapwood.config.loader import load_recipe
from sapwood.envs.options import open_model
from sapwood.evolve.candidates.drafter import RoundDrafter
from sapwood.evolve.proposers import PROPOSERS
from sapwood.runs.archive import FORMAT, Archive
from sapwood.runtime.lifecycle import open_run
from sapwood.runtime.models import local_helper, open_agent

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
RECIPES = ("envrigger", "envgen", "babyai")
PROPOSALS = 20


@dataclass(frozen=True)
class Tally:
    proposals: int
    valid: int
    distinct: int  # of the valid ones
    for_the_gate: list[object]  # their layers
    problems: dict[str, int]  # of the invalid ones


def tally(name: str, proposer: str) -> Tally:
    """Of the first round of a search, up to the gate."""
    settings = {"model": proposer, "proposals": PROPOSALS, "candidates": PROPOSALS}
    recipe = load_recipe(name, {f"evolve.{key}": value for key, value in settings.items()})
    assert recipe.evolve.model
    with open_run(recipe) as run, open_agent(run, recipe.model) as agent:
        model = open_model("model", recipe.evolve.model, local_helper)
        draft = RoundDrafter(agent, Archive(FORMAT, 0), 0, model)
        drafted = draft.round(Hook.find("evolve.proposer", "model", PROPOSERS), 0, None)
        run.wait(model.close())
    problems = Counter(str(one.problem) for one in drafted.candidates if one.verdict == "invalid")
    return Tally(
        PROPOSALS,
        PROPOSALS - problems.total(),  # a valid one that repeats another is not archived
        len(drafted.candidates) - problems.total(),
        [one.changes["layers"] for one in drafted.waiting],
        dict(problems),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    model = parser.parse_args().model
    logging.basicConfig(level=logging.INFO)
    print(json.dumps({name: asdict(tally(name, model)) for name in RECIPES}, indent=2))


if __name__ == "__main__":
    main()
