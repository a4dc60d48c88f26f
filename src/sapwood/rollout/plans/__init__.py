"""Sampling plans: which episodes a step plays, and which of them it learns from.

A plan is an async function of a `Table`, and returns groups.
"""

from collections.abc import Callable, Mapping
from typing import Any

from sapwood.rollout.plans import (
    adaptive,
    demonstrations,
    echoverse,
    forks,
    groups,
    imagine,
    predict,
    roc,
    seal,
)

PLANS: Mapping[str, Callable[..., Any]] = {
    "adaptive": adaptive.Adaptive,
    "demonstrations": demonstrations.demonstrations,
    "echoverse": echoverse.Echoverse,
    "expert": demonstrations.expert,
    "groups": groups.groups,
    "imagine": imagine.imagine,
    "predict": predict.predict,
    "refill": groups.refill,
    "retry": forks.retry,
    "roc": roc.roc,
    "seal": seal.Seal,
    "tree": forks.tree,
}
FORKING = frozenset({"retry", "tree"})
