"""The steps that are timed: with long shared prefixes, with many turns, and with almost nothing shared."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sapwood.config.loader import load_recipe
from sapwood.config.settings import EnvSettings, Recipe

_ENVS = Path(__file__).with_name("envs.py")


@dataclass(frozen=True)
class Workload:
    """The first steps of quickstart, or of a variation on it."""

    steps: int
    tasks_per_step: int
    env: str | None = None
    changes: Mapping[str, Any] = field(default_factory=dict)

    def recipe(
        self, model: str | None = None, scale: int = 1, more: Mapping[str, Any] | None = None
    ) -> Recipe:
        changes = {
            "eval.tasks": 0,
            "model.device": "cpu",
            "algorithm.tasks_per_step": scale * self.tasks_per_step,
            **self.changes,
            **(more or {}),
        }
        if model:
            changes["model.name"] = model
        recipe = load_recipe("quickstart", changes)
        env = EnvSettings(name=f"{_ENVS}:{self.env}") if self.env else recipe.env
        return recipe.model_copy(update={"env": env})


WORKLOADS = {
    "shared": Workload(steps=3, tasks_per_step=4),
    "long": Workload(steps=2, tasks_per_step=2, env="Quiz", changes={"harness.max_turns": 16}),
    "unshared": Workload(
        steps=2,
        tasks_per_step=4,
        env="Essay",
        changes={"harness.max_turns": 1, "harness.max_turn_tokens": 128},
    ),
}
