"""A refused recipe in one sentence, which names the key and the mend."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from sapwood.config.harness import GuardSettings
from sapwood.config.layers import KINDS
from sapwood.config.models import ModelSettings
from sapwood.config.roles import RoleSettings
from sapwood.config.settings import StageSettings
from sapwood.core.errors import suggest

_TRUNCATED_SAMPLING = ("top_p", "top_k", "min_p")


def explain(error: ValidationError, values: Mapping[str, Any], keys: Sequence[str]) -> str:
    """Its first cause, and the mend. `values` were refused, and `keys` are all that a recipe may have."""
    # A misspelt key also makes the right one missing; the misspelling is the cause.
    problem = min(error.errors(), key=lambda one: one["type"] != "extra_forbidden")
    # A value that may have several types is reported under the name of one, which is no part of its key.
    parts = [str(part) for part in problem["loc"] if not str(part).startswith("constrained-")]
    layer = KINDS[parts.pop(2)] if parts[:1] == ["layers"] and len(parts) > 2 else None
    key = ".".join(parts)
    match problem["type"]:
        case "union_tag_invalid" | "union_tag_not_found":
            return f"{key} needs a known kind. {suggest(problem['ctx'].get('tag', ''), KINDS)}"
        case "extra_forbidden" if layer:
            return f"unknown key {key}. {suggest(parts[-1], layer.model_fields)}"
        case "extra_forbidden":
            if known := _keys_of_inner_table(parts):
                return f"unknown key {key}. {suggest(key.rpartition('.')[2], known)}"
            if key in values and isinstance(inner := problem["input"], dict) and inner:
                key += f".{next(iter(inner))}"
            return f"unknown key {key}. {_nearest_key(key, keys)}"
        case "missing":
            return f"{key} is missing. Add it to the recipe, or pass --set {key}=..."
        case "value_error":
            return f"{problem['ctx']['error']}.".replace("?.", "?")
        case "model_type" if parts[0] == "roles":
            return f"{key} is a section, not a value. Set one of its keys, such as {key}.weights."
        case "model_type":
            example = next((known for known in keys if known.startswith(f"{key}.")), f"{key}.steps")
            return f"{key} is a section, not a value. Set one of its keys, such as {example}."
    return f"{key} cannot be {problem['input']!r:.80}. {problem['msg']}."


def _keys_of_inner_table(parts: Sequence[str]) -> Collection[str]:
    """Empty if the key is directly in a section."""
    match parts:
        case ["harness", "guards", _, *_]:
            return GuardSettings.model_fields
        case ["roles", _, _]:
            return RoleSettings.model_fields
        case (
            ["roles", *_]
            | ["eval", "against", _, *_]
            | ["reward", "judge", _, *_]
            | ["evolve", "model", _, *_]
        ):
            return ModelSettings.model_fields
        case ["stages", _, *_]:
            return StageSettings.model_fields
    return ()


def _nearest_key(key: str, keys: Sequence[str]) -> str:
    section, _, name = key.rpartition(".")
    if name in _TRUNCATED_SAMPLING:
        return (
            f"{name} would make the sampler's distribution differ from the learner's. "
            "Remove it, and lower rollout.temperature instead."
        )
    by_name = {
        known.rpartition(".")[2]: known for known in keys if known.count(".") < 1 or "name" not in known
    }
    by_name |= {
        "learning_rate": "learner.lr",
        "num_generations": "algorithm.group_size",
        "lambda": "algorithm.lam",
    }
    by_name |= {known.rpartition(".")[2]: known for known in keys if known.rpartition(".")[0] == section}
    if near := difflib.get_close_matches(name.lower(), by_name, n=1, cutoff=0.75):
        return f"Did you mean {by_name[near[0]]}?"
    return suggest(key, [known for known in keys if known.startswith(f"{section}.")] or keys)
