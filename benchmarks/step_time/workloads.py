from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sapwood.recipes.loading import load_recipe
from sapwood.recipes.settings import Recipe

_ENVS = Path(__file__).with_name("envs.py")


@dataclass(frozen=True)
class Workload:
    steps: int
    changes: Mapping[str, Any]  # to quickstart

    def recipe(self, model: str | None = None, scale: int = 1) -> Recipe:
        changes = {"steps": self.steps, "eval.tasks": 0, "model.device": "cpu", **self.changes} | ({"model.name": model} if model else {})
        recipe = load_recipe("quickstart", {key: value for key, value in changes.items() if key != "env"})
        algorithm = recipe.algorithm.model_copy(update={"tasks_per_step": scale * recipe.algorithm.tasks_per_step})
        env = type(recipe.env)(name=changes["env"]) if "env" in changes else recipe.env
        return recipe.model_copy(update={"algorithm": algorithm, "env": env})


WORKLOADS = {
    "shared": Workload(3, {}),
    "long": Workload(2, {"env": f"{_ENVS}:Quiz", "harness.max_turns": 16, "algorithm.tasks_per_step": 2}),
    "unshared": Workload(2, {"env": f"{_ENVS}:Essay", "harness.max_turns": 1, "harness.max_turn_tokens": 128}),
}
