"""Which keys of `[algorithm]` survive when an override or a stage chooses another method."""

import math
from collections.abc import Mapping
from typing import Any

from sapwood.config.algorithm_table import BARE_KEYS, Section, as_table, chosen_keys, default_table
from sapwood.config.algorithms import AlgorithmSettings, CriticSettings
from sapwood.config.registry import builtin, find_preset
from sapwood.core.errors import InputError
from sapwood.core.user_code import named_parameters

# These keys describe the run and not a method, so they outlast a change of `name`.
_OF_THE_RUN = frozenset(
    "tasks_per_step group_size truncated shuffle_rewards auxiliary auxiliary_every auxiliary_weight "
    "staleness overdue importance importance_cap per_role".split()
)


def change_method(values: dict[str, Any], changes: Section) -> list[str]:
    """Remove from a recipe's plain values what belongs to the method that `changes` replace.

    `changes` are keys of `[algorithm]`, which the caller applies afterwards. Returns the keys that were
    removed although the recipe had given them a value of its own.
    """
    old = as_table(values.get("algorithm"))
    if not isinstance(old, dict):
        return []
    new = dict(old)
    if isinstance(changes.get("name"), str):
        new = _kept_for(changes["name"], old)
        if isinstance(values.get("critic"), dict):
            values["critic"] = _own_critic(values["critic"], old, changes["name"])
    # Unlike the bare keys, a piece's own options exist only while that piece is chosen.
    for key in chosen_keys(old) - chosen_keys({**new, **changes}) - BARE_KEYS:
        new.pop(key, None)
    values["algorithm"] = new

    defaults = _defaults_of(old)
    removed = old.keys() - new.keys() - changes.keys() - {"group_size"}
    return sorted(key for key in removed if old[key] != defaults.get(key))


def _kept_for(name: str, old: Section) -> dict[str, Any]:
    preset = find_preset(name)
    # The auxiliary objective stays, and so do its options. Those of the new method stay if only it has them.
    kept = _OF_THE_RUN | _auxiliary_keys(old) | set(preset.keeps) | (chosen_keys({"name": name}) - BARE_KEYS)
    new = {key: value for key, value in old.items() if key in kept}
    if preset.keys.get("group_size") == 1:
        # The step keeps its number of episodes, and each is of another task.
        defaults = _defaults_of(old)
        sizes = [new.pop(key, defaults[key]) for key in ("tasks_per_step", "group_size")]
        if all(isinstance(size, int) for size in sizes):
            new["tasks_per_step"] = math.prod(sizes)
    return new


def _auxiliary_keys(table: Section) -> set[str]:
    keys = chosen_keys({"auxiliary": table.get("auxiliary")}) - chosen_keys({})
    for function in builtin().pieces["auxiliary"].values():
        keys.update(named_parameters(function))
    return keys


def _own_critic(critic: Section, old: Section, name: str) -> dict[str, Any]:
    """Return `[critic]` without the values that came with the old preset."""
    old_preset = find_preset(_defaults_of(old)["name"]).critic
    if not (old_preset or find_preset(name).critic):
        return dict(critic)
    defaults = {**dict(CriticSettings()), **old_preset}
    return {key: value for key, value in critic.items() if key not in defaults or value != defaults[key]}


def _defaults_of(table: Section) -> Mapping[str, Any]:
    default_name = AlgorithmSettings.model_fields["name"].default
    try:
        return default_table(str(table.get("name", default_name)))
    except InputError:  # a misspelt name may be what the override puts right
        return default_table(default_name)
