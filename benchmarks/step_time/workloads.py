"""The steps that are timed: with long shared prefixes, many turns, almost nothing shared, and an agent's."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import transformers

from sapwood.config.loader import load_recipe
from sapwood.config.settings import EnvSettings, Recipe
from sapwood.core.cache import cache_folder
from sapwood.core.digest import digest

_ENVS = Path(__file__).with_name("envs.py")

# As those of reasoning models do, it opens the reasoning itself and leaves that of earlier replies out.
REASONING_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content.rpartition('</think>')[2] if message.role == 'assistant' else message.content }}"
    "<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n<think>\n' if add_generation_prompt }}"
)


@dataclass(frozen=True)
class Workload:
    """The first steps of quickstart, or of a variation on it."""

    steps: int
    tasks_per_step: int
    env: str | None = None
    changes: Mapping[str, Any] = field(default_factory=dict)
    env_options: Mapping[str, Any] = field(default_factory=dict)
    template: str | None = None  # in the place of the model's own
    trl_micro_batch: int | None = None  # where there is no other to try

    def recipe(
        self, model: str | None = None, scale: int = 1, more: Mapping[str, Any] | None = None
    ) -> Recipe:
        changes = {
            "eval.tasks": 0,
            "model.device": "cpu",
            "model.name": model or load_recipe("quickstart").model.name,
            "algorithm.tasks_per_step": scale * self.tasks_per_step,
            **self.changes,
            **(more or {}),
        }
        if self.template:
            changes["model.name"] = _with_template(changes["model.name"], self.template)
        recipe = load_recipe("quickstart", changes)
        env = EnvSettings(name=f"{_ENVS}:{self.env}", **self.env_options) if self.env else recipe.env
        return recipe.model_copy(update={"env": env})


def _with_template(model: str, template: str) -> str:
    """Return a folder with the model and another chat template."""
    folder = cache_folder("benchmarks") / digest(model, template)
    if not (folder / "chat_template.jinja").exists():
        transformers.AutoModelForCausalLM.from_pretrained(model).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(model, chat_template=template).save_pretrained(folder)
    return str(folder)


def quiz(turns: int, tasks: int = 2, group_size: int = 8, steps: int = 2) -> Workload:
    changes = {"harness.max_turns": turns, "algorithm.group_size": group_size}
    return Workload(steps, tasks, "Quiz", changes, {"questions": turns})


def audit(*, tools: int, turns: int, rows: int, reply_tokens: int, tasks: int, group_size: int) -> Workload:
    changes = {
        "harness.max_turns": turns,
        "harness.max_turn_tokens": reply_tokens,
        "algorithm.group_size": group_size,
    }
    return Workload(2, tasks, "Audit", changes, {"tools": tools, "turns": turns, "rows": rows})


WORKLOADS = {
    "shared": Workload(steps=3, tasks_per_step=4),
    "long": quiz(turns=16),
    "unshared": Workload(
        steps=2,
        tasks_per_step=4,
        env="Essay",
        changes={"harness.max_turns": 1, "harness.max_turn_tokens": 128},
    ),
    "agent": replace(
        audit(tools=36, turns=12, rows=5, reply_tokens=24, tasks=1, group_size=4),
        steps=1,
        template=REASONING_TEMPLATE,
        trl_micro_batch=1,  # one row is thousands of tokens, and two would pass the limit of memory
    ),
}
