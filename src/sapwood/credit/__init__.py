"""Rewards to advantages.

A rule takes the batch's groups, in which every episode has a score, and gives `Credited` episodes.
"""

from collections.abc import Callable, Mapping
from typing import Any

from sapwood.credit import (
    gae,
    gigpo,
    grpo,
    pairs,
    reinforce,
    rloo,
    roles,
    sao,
    signbalance,
    spa,
    successes,
    tree,
)

CREDITS: Mapping[str, Callable[..., Any]] = {
    "gae": gae.gae,
    "gigpo": gigpo.gigpo,
    "grpo": grpo.grpo,
    "pairs": pairs.pairs,
    "reinforce": reinforce.Reinforce,
    "rloo": rloo.rloo,
    "roles": roles.roles,
    "sao": sao.sao,
    "signbalance": signbalance.signbalance,
    "spa": spa.spa,
    "successes": successes.successes,
    "tree": tree.tree,
    "turns": grpo.turns,
}
