"""Admission: what a proposal may change, so that no candidate can win by changing what is measured."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from sapwood.config.algorithm_table import BARE_KEYS, path_keys
from sapwood.config.harness import SHAPING_THE_PROMPT
from sapwood.config.layers import LayerSettings, VariantLayer
from sapwood.config.loader import amended
from sapwood.config.pieces import FileName, ModelName
from sapwood.config.settings import TINY, Recipe
from sapwood.config.stages import stages_of
from sapwood.core.errors import InputError
from sapwood.evolve.candidates.proposals import Layers, Proposal
from sapwood.runtime.checks import check_endpoint, check_harness
from sapwood.runtime.context import RunContext
from sapwood.runtime.models import with_tiny_of
from sapwood.train.preflight import checked_methods

# These leave out the environment, with its verifier and its tasks, and the evaluation.
_ALLOWED_PREFIXES = (
    "algorithm.",
    "critic.",
    "harness.",
    "learner.",
    "pool.",
    "rollout.",
    "model.dtype",
    "model.layout",
)
# These would bring in outside data or code, show the verifier's answers, or lift a safeguard.
_FORBIDDEN_PREFIXES = (
    "algorithm.demonstrations",
    "harness.function",
    "harness.feedback",
    "harness.guards",
    "harness.approve",
)
_TEST_TIME_SEARCH = ("harness.search", "harness.attempts", "harness.branches")
_PROMPT_KEYS = tuple(f"harness.{name}" for name in SHAPING_THE_PROMPT)


@dataclass(frozen=True)
class Admission:
    """Turns proposals into checked changes to the recipe of `run`, which is their parent."""

    run: RunContext
    env_label: str  # of the environment that proposed layers go around
    step: int  # after which the changes take effect
    user_layer_count: int  # how many of the recipe's first layers are the user's

    def changes(self, proposal: Proposal) -> dict[str, Any]:
        """Return the proposal as changes by dotted key. Raises `InputError` if it is not admitted."""
        parent = self.run.recipe
        changes = _plain_copy(proposal.settings)
        for key in _changed_keys(changes):
            refusal = why_forbidden(key, parent)
            if refusal:
                raise InputError(refusal)
        if "stages" in changes and parent.stages:
            raise InputError("A proposal cannot replace the stages that a recipe has.")
        if proposal.layers is not None:
            if not parent.evolve.trains_at_the_gate:
                raise InputError("A frozen model learns nothing from layers.")
            layers = [*self._inherited_layers(), *self.layers(proposal.layers)]
            changes["layers"] = [_as_written(layer) for layer in layers]

        # Check the child like any other recipe, so that a bad one fails now and not at the gate.
        child = amended(parent, changes)
        if child == parent:
            raise InputError("It changes nothing.")
        brought_in = _outside_inputs(child) - _outside_inputs(parent)
        if brought_in:
            key, _ = min(brought_in)
            raise InputError(f"A proposal cannot change algorithm.{key}, which names a file or a model.")
        child_run = replace(self.run, recipe=child)
        check_endpoint(child.harness, child.model)
        check_harness(child_run)
        if not parent.evolve.frozen:
            checked_methods(child_run)

        # `tiny` is made for its prompt, so a child with another prompt has to name its parent's model.
        changes_prompt = any(key.startswith(_PROMPT_KEYS) for key in changes)
        if parent.model.name == TINY and changes_prompt:
            changes["model.name"] = with_tiny_of(self.run, parent).model.name
        return changes

    def layers(self, proposed: Layers) -> tuple[LayerSettings, ...]:
        """Check proposed layers, and place them around the environment from the next step on."""
        parent = self.run.recipe
        layers = amended(parent, _plain_copy({"layers": proposed})).layers
        for layer in layers:
            if not layer.train_only or layer.tasks:
                raise InputError("A proposed layer is for training alone, and names no tasks.")
            if isinstance(layer, VariantLayer) and layer.options not in parent.evolve.combinations:
                raise InputError(f"The options {layer.options} are not among evolve.variants.")
        placement = {"env": self.env_label or None, "since": self.step + 1}
        layers = tuple(layer.model_copy(update=placement) for layer in layers)
        layered_run = replace(self.run, recipe=parent.model_copy(update={"layers": layers}))
        _ = layered_run.stacks  # building them checks the layers against the environment
        return layers

    def _inherited_layers(self) -> list[LayerSettings]:
        """Keep the user's layers, and end those that earlier winners put around this environment."""
        layers = self.run.recipe.layers
        inherited = list(layers[: self.user_layer_count])
        for layer in layers[self.user_layer_count :]:
            if layer.env != (self.env_label or None):
                inherited.append(layer)
            elif layer.since <= self.step:
                # It stays for the steps that it had, so that the winner's recipe repeats the whole run.
                until = min(self.step, layer.until or self.step)
                inherited.append(layer.model_copy(update={"until": until}))
        return inherited


def why_forbidden(key: str, recipe: Recipe) -> str | None:
    """Return a sentence that says why a proposal may not set `key`, or None if it may."""
    settings = recipe.evolve
    section, _, name = key.partition(".")
    refusal = f"A proposal cannot change {key}"
    if not key.startswith(_ALLOWED_PREFIXES) or key.startswith(_FORBIDDEN_PREFIXES):
        return f"{refusal}."
    if key == "harness.code" and not settings.code:
        return f"{refusal} without evolve.code=true."
    if key.startswith(_TEST_TIME_SEARCH):
        if recipe.harness.feedback == "verifier":
            return f"{refusal}, as the search asks the verifier."
        if settings.parts is None:  # it would buy attempts that no budget counts
            return f"{refusal} unless evolve.parts lists it."
    if section != "harness" and (settings.parents or settings.steps == 0):
        return f"{refusal}, which is no part of the harness."
    if section == "harness" and settings.parts is not None and name.partition(".")[0] not in settings.parts:
        return f"{refusal}, which is not among evolve.parts."
    return None


def _changed_keys(changes: Mapping[str, Any]) -> Iterator[str]:
    """Yield each key. Those inside `stages` count as the recipe's own, so that a stage cannot hide one."""
    for key, value in changes.items():
        if key == "stages" and isinstance(value, list):
            for stage in value:
                yield from _stage_keys(stage)
        else:
            yield key


def _stage_keys(stage: object) -> Iterator[str]:
    # Anything that is no table is refused later, when the recipe is validated.
    if isinstance(stage, dict):
        for section, table in stage.items():
            if isinstance(table, dict):
                yield from (f"{section}.{name}" for name in table)


def _as_written(layer: LayerSettings) -> dict[str, Any]:
    """Write a layer as a user would: its kind first, and no defaults."""
    fields = layer.model_dump(mode="json", exclude_defaults=True)
    kind = fields.pop("kind")
    return {"kind": kind, **fields}


def _plain_copy(values: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a proposal's values through JSON, which refuses whatever the archive could not store."""
    try:
        return json.loads(json.dumps(dict(values), allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"A proposal holds only plain values: {error}.") from None


def _outside_inputs(recipe: Recipe) -> set[tuple[str, str]]:
    """Return the files and models, such as a teacher, that the methods' own options name, with their keys."""
    inputs = set()
    for stage in stages_of(recipe):
        table = dict(stage.recipe.algorithm)
        keys = path_keys(table, FileName) | path_keys(table, ModelName)
        inputs |= {(key, table[key]) for key in keys - BARE_KEYS if table.get(key)}
    return inputs
