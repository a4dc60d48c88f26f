"""From a proposal to a candidate: what it may change, and whether its layers leave something to learn."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sapwood.algorithms.groups import is_mixed
from sapwood.config.harness import SHAPING_THE_PROMPT
from sapwood.config.layers import LayerSettings, VariantLayer
from sapwood.config.loader import amended
from sapwood.config.settings import TINY, Recipe
from sapwood.core.episode import Episode
from sapwood.core.errors import InputError
from sapwood.evolve.candidates.proposals import Layers, Proposal
from sapwood.evolve.experiments.outcomes import mean_outcome
from sapwood.rollout.task_order import group_by_id
from sapwood.runs.archive import Screening
from sapwood.runtime.checks import check_endpoint, check_harness
from sapwood.runtime.context import RunContext
from sapwood.runtime.models import with_tiny_of
from sapwood.stats.gate import Measure
from sapwood.train.preflight import checked_methods

FEWEST_MIXED = 1 / 3
# Never the environment, with its verifier and its tasks, nor what is measured, nor a harness that scores.
_OPEN = ("algorithm.", "critic.", "harness.", "learner.", "pool.", "rollout.", "model.dtype", "model.layout")
_CLOSED = (
    "algorithm.demonstrations",
    "harness.function",
    "harness.feedback",
    "harness.guards",
    "harness.approve",
)
_SEARCHING = ("harness.search", "harness.attempts", "harness.branches")


@dataclass(frozen=True)
class Admission:
    """To the parent that `run` holds, after `step`, around the environment `label`."""

    run: RunContext
    label: str
    step: int
    own_layers: int

    def changes(self, proposal: Proposal) -> dict[str, Any]:
        """Raises `InputError` if it is not valid."""
        parent, changes = self.run.recipe, _plain(proposal.settings)
        for key in _keys(changes):
            if why := closed(key, parent):
                raise InputError(f"A proposal cannot change {key}{why}")
        if "stages" in changes and parent.stages:
            raise InputError("A proposal cannot replace the stages that a recipe has.")
        if proposal.layers is not None:
            if not parent.evolve.trains_at_the_gate:
                raise InputError("A frozen model learns nothing from layers.")
            changes["layers"] = [_written(layer) for layer in (*self._kept(), *self.layers(proposal.layers))]
        if (child := amended(parent, changes)) == parent:
            raise InputError("It changes nothing.")
        run = replace(self.run, recipe=child)
        check_endpoint(child.harness, child.model)
        check_harness(run)
        if not parent.evolve.frozen:
            checked_methods(run)
        shapes = any(key.startswith(f"harness.{name}") for key in changes for name in SHAPING_THE_PROMPT)
        if parent.model.name == TINY and shapes:
            changes["model.name"] = with_tiny_of(self.run, parent).model.name
        return changes

    def layers(self, proposed: Layers) -> tuple[LayerSettings, ...]:
        parent = self.run.recipe
        layers = amended(parent, _plain({"layers": proposed})).layers
        for layer in layers:
            if not layer.train_only or layer.tasks:
                raise InputError("A proposed layer is for training alone, and names no tasks.")
            if isinstance(layer, VariantLayer) and layer.options not in parent.evolve.combinations:
                raise InputError(f"The options {layer.options} are not among evolve.variants.")
        placed = {"env": self.label or None, "since": self.step + 1}
        layers = tuple(layer.model_copy(update=placed) for layer in layers)
        _ = replace(self.run, recipe=parent.model_copy(update={"layers": layers})).stacks  # checks them
        return layers

    def _kept(self) -> list[LayerSettings]:
        """The user's layers. Those of earlier winners stay for the steps that they had."""
        layers = self.run.recipe.layers
        kept = list(layers[: self.own_layers])
        for layer in layers[self.own_layers :]:
            if layer.env != (self.label or None):
                kept.append(layer)
            elif layer.since <= self.step:
                kept.append(layer.model_copy(update={"until": min(self.step, layer.until or self.step)}))
        return kept


def closed(key: str, recipe: Recipe) -> str | None:
    """If a proposal may not set it, the end of a sentence that says so."""
    settings, (section, _, name) = recipe.evolve, key.partition(".")
    if not key.startswith(_OPEN) or key.startswith(_CLOSED):
        return "."
    if key == "harness.code" and not settings.code:
        return " without evolve.code=true."
    if key.startswith(_SEARCHING) and recipe.harness.feedback == "verifier":
        return ", as the search asks the verifier."
    if key.startswith(_SEARCHING) and settings.parts is None:  # it would buy attempts that no budget counts
        return " unless evolve.parts lists it."
    if section != "harness" and (settings.parents or settings.steps == 0):
        return ", which is no part of the harness."
    if section == "harness" and settings.parts is not None and name.partition(".")[0] not in settings.parts:
        return ", which is not among evolve.parts."
    return None


def screening_of(episodes: Sequence[Episode]) -> Screening:
    groups = group_by_id(episodes)
    return Screening(mean_outcome(episodes), sum(map(is_mixed, groups)) / len(groups), len(episodes))


def objection(screening: Screening, recipe: Recipe, measure: Measure) -> str | None:
    """A task that is solved in some tries and not in others is solvable, and not solved already."""
    low, high = recipe.evolve.band
    if measure == "success" and not low <= screening.success <= high:
        return f"Its success of {screening.success:.2f} is outside evolve.band."
    if screening.mixed < FEWEST_MIXED:
        alike = "are never solved, or always" if measure == "success" else "earn the same in every try"
        return f"{1 - screening.mixed:.0%} of its tasks {alike}."
    return None


def _keys(changes: Mapping[str, Any]) -> Iterator[str]:
    """Those of a stage count as the recipe's own."""
    for key, value in changes.items():
        if key != "stages" or not isinstance(value, list):
            yield key
            continue
        sections = (section for stage in value if isinstance(stage, dict) for section in stage.items())
        yield from (f"{section}.{name}" for section, own in sections if isinstance(own, dict) for name in own)


def _written(layer: LayerSettings) -> dict[str, Any]:
    written = layer.model_dump(mode="json", exclude_defaults=True)
    return {"kind": written.pop("kind"), **written}


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(dict(values), allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"A proposal holds only plain values: {error}.") from None
