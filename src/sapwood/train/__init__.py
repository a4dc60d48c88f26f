"""Training. Importing this package does not load torch; starting a run does."""

from sapwood.runs.records import Evaluation, Summary
from sapwood.train.api import check_recipe, train
from sapwood.train.progress import StepReport

__all__ = ["Evaluation", "StepReport", "Summary", "check_recipe", "train"]
