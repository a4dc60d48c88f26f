"""Training, evaluating and checking. Importing this package does not load torch; a local model does."""

from sapwood.core.finding import Finding
from sapwood.envs.checks import CheckReport
from sapwood.learn.losses import Tokens
from sapwood.rollout.own_harness import EnvHandle
from sapwood.rollout.table import Table
from sapwood.rollout.transitions import Exercise
from sapwood.runs.evaluations import EvalReport, Evaluation
from sapwood.runs.records import Summary
from sapwood.train.checking import check
from sapwood.train.evaluating import evaluate
from sapwood.train.memory import Memory
from sapwood.train.progress import StepReport
from sapwood.train.training import dry_run, estimate_memory, train

__all__ = [
    "CheckReport",
    "EnvHandle",
    "EvalReport",
    "Evaluation",
    "Exercise",
    "Finding",
    "Memory",
    "StepReport",
    "Summary",
    "Table",
    "Tokens",
    "check",
    "dry_run",
    "estimate_memory",
    "evaluate",
    "train",
]
