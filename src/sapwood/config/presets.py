"""Another `algorithm.name`, for a recipe or a stage: which options stay, and which go."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from sapwood.config.algorithms import CRITIC_PRESETS, AlgorithmSettings, CriticSettings, preset_of

# These belong to no name, and so outlast a change of it.
KEPT_BETWEEN_NAMES = frozenset(
    "tasks_per_step group_size truncated shuffle_rewards auxiliary auxiliary_every auxiliary_weight "
    "shuffle_labels prediction_prompt staleness overdue importance importance_cap per_role".split()
)


def usual_options(name: Any) -> dict[str, Any]:
    """The `[algorithm]` that a name stands for. It may be one that will be refused."""
    return {**dict(AlgorithmSettings()), **preset_of(str(name)), "name": name}


def renamed(values: Mapping[str, Any], name: Any) -> dict[str, Any]:
    """What is left of an `[algorithm]` that is given a name anew. Its other options were for the old one."""
    kept = KEPT_BETWEEN_NAMES | ({"demonstrations"} if name in ("sft", "dpo") else set())
    left = {key: value for key, value in values.items() if key in kept}
    if preset_of(str(name)).get("group_size") == 1:  # as many episodes as before, each of another task
        usual = usual_options(values.get("name"))
        sizes = [left.pop(key, usual[key]) for key in ("tasks_per_step", "group_size")]
        if all(isinstance(size, int) for size in sizes):
            left["tasks_per_step"] = math.prod(sizes)
    return left


def own_critic(values: Mapping[str, Any], name: Any) -> dict[str, Any]:
    """What is left of a `[critic]` without that which came with the algorithm's `name`."""
    usual = dict(CriticSettings()) | dict(CRITIC_PRESETS.get(str(name), {}))
    return {key: value for key, value in values.items() if key not in usual or value != usual[key]}


def forget_other_algorithm(values: dict[str, Any], overrides: Mapping[str, Any]) -> Iterator[str]:
    """Yields word of each option that goes."""
    table = overrides.get("algorithm")
    name = overrides.get("algorithm.name", table.get("name") if isinstance(table, dict) else table)
    if isinstance(was := values.get("algorithm"), str):
        values["algorithm"] = was = {"name": was}
    if isinstance(name, str) and isinstance(was, dict):
        values["algorithm"] = renamed(was, name)
        if isinstance(values.get("critic"), dict) and CRITIC_PRESETS.keys() & {name, str(was.get("name"))}:
            values["critic"] = own_critic(values["critic"], was.get("name"))
        usual = usual_options(was.get("name"))
        for key in was.keys() - values["algorithm"].keys() - {"group_size"}:
            if was[key] != usual.get(key) and f"algorithm.{key}" not in overrides:
                yield f"{name} has its own settings, so the recipe's algorithm.{key} is left out."
