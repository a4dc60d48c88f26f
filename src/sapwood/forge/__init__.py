"""Coding tasks with hidden tests, made from a Python repository.

A task removes the body of one function, and its hidden tests are calls that were recorded from the original.
Start at `pipeline.py`, which runs these stages in order.

Read      `repository` builds a clean workspace, without what `secrets` flags. `units` finds the functions.
Draft     `drafter` takes one function through the checks that can drop it:
          `calls`, `values` and `inputs` make calls, `suite` turns their results into examples and tests,
          `mutants` measures the strength of those tests, and `leaks` looks for a copy of the answer.
          `statement` writes the task's text, with the help of an optional model in `writer`.
Write     `holdout` assigns the splits, and `folder` writes the tasks and the recipe.
Validate  `validation` runs the written tasks in the environment that will train on them.

The repository's code runs only in the sandbox: `executor` sends requests there, and `guest` answers them.
"""

from sapwood.forge.pipeline import forge
from sapwood.forge.report import Dropped, ForgeReport

__all__ = ["Dropped", "ForgeReport", "forge"]
