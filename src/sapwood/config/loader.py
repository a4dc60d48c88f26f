"""Plain values and overrides to a checked `Recipe`."""

import contextlib
import copy
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sapwood.config.base import Settings
from sapwood.config.errors import explain
from sapwood.config.files import builtin_names, read_recipe
from sapwood.config.paths import anchor_paths
from sapwood.config.presets import forget_other_algorithm
from sapwood.config.secrets import remember_secrets
from sapwood.config.settings import FORMAT, Recipe
from sapwood.config.stages import staged, stages_of
from sapwood.core.errors import InputError
from sapwood.core.versioned import refuse_later_format

log = logging.getLogger(__name__)

_MAY_BE_A_BARE_NAME = ("model", "env", "algorithm", "judge", "against", "ood")
_CHANGED = "The changed recipe"
_IN_EVERY_STORED_RECIPE = {"format", "layers", "roles", "stages", "bench", "cluster", "sampler", "serve"}
_NEW_ENV = ("env.name", "env.mix")


def load_recipe(
    source: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    defaults: Mapping[str, Any] | None = None,
) -> Recipe:
    """Load a built-in recipe or a file, and set `overrides` by dotted key. `defaults` fill what is left."""
    return _recipe_of(_migrated(read_recipe(source)), source, overrides, defaults)


def _migrated(written: Mapping[str, Any]) -> Mapping[str, Any]:
    """A stored recipe has every key. If it lacks `tasks_version`, there was only the first then."""
    is_stored = written.keys() >= _IN_EVERY_STORED_RECIPE
    return {"tasks_version": 1, **written} if is_stored else written


def with_stored_tasks(recipe: Recipe, stored: Path) -> Recipe:
    """A run goes on with its tasks read and split as at its start. `stored` is its recipe, if it has one."""
    if not stored.is_file():
        return recipe
    return recipe.model_copy(update={"tasks_version": load_recipe(stored).tasks_version})


def amended(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    """With `changes` by dotted key, checked as those of a file are."""
    return _recipe_of(recipe.model_dump(mode="json"), _CHANGED, changes, None)


def _recipe_of(
    written: Mapping[str, Any],
    source: str | Path,
    overrides: Mapping[str, Any] | None,
    defaults: Mapping[str, Any] | None,
) -> Recipe:
    values: dict[str, Any] = {"model": {}, "env": {}}
    for key, value in written.items():
        if value is not None or key not in _sections():  # YAML reads an empty section as null
            _assign(values, str(key), value)
    anchor_paths(values, Path(source).expanduser().parent)
    if source in builtin_names() and any(key.startswith(_NEW_ENV) for key in overrides or ()):
        if values.get("roles"):
            log.info("The recipe's [roles] were for its own environment, and are left out.")
        values |= {"env": {}, "roles": {}}  # and so were its options
    for notice in list(forget_other_algorithm(values, overrides or {})):
        log.log(logging.DEBUG if source == _CHANGED else logging.INFO, "%s", notice)
    for key, value in (overrides or {}).items():
        _assign(values, key, value)
    for key, value in (defaults or {}).items():
        if not _has(values, key):
            _assign(values, key, value)
    anchor_paths(values, Path.cwd())
    if isinstance(values.get("format"), int):
        refuse_later_format(source, values["format"], FORMAT)
    with _explaining(str(source), values):
        recipe = Recipe.model_validate(values).resolved()
    remember_secrets(recipe)
    for index, stage in enumerate(recipe.stages):
        with _explaining(f"{source}, stages.{index}", values):
            staged(recipe, stage)
    stages_of(recipe)
    others = {f"eval.harnesses.{name}": keys for name, keys in recipe.eval.harnesses.items()}
    others |= {f"roles.{name}.harness": role.harness for name, role in recipe.roles.items()}
    for where, keys in (others | {"bench.reference": recipe.bench.reference or {}}).items():
        with _explaining(f"{source}, {where}", values):
            with_harness(recipe, keys)
    return recipe


def with_harness(recipe: Recipe, keys: Mapping[str, Any]) -> Recipe:
    """With these keys of `[harness]` in the place of its own."""
    if not keys:
        return recipe
    values = recipe.model_dump(mode="json")
    return Recipe.model_validate(values | {"harness": values["harness"] | dict(keys)})


def recipe_keys() -> list[str]:
    sections = _sections()
    inner = [f"{name}.{key}" for name, section in sections.items() for key in section.model_fields]
    return [name for name in Recipe.model_fields if name not in sections] + inner


def _sections() -> dict[str, type[Settings]]:
    kinds = {name: field.annotation for name, field in Recipe.model_fields.items()}
    return {
        name: kind for name, kind in kinds.items() if isinstance(kind, type) and issubclass(kind, Settings)
    }


def _has(values: Mapping[str, Any], key: str) -> bool:
    section, name = key.split(".")
    if isinstance(table := values.get(section), dict):
        return name in table or "mix" in table
    return name == "name" and table is not None


@contextlib.contextmanager
def _explaining(source: str, values: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise InputError(f"{source}: {explain(error, values, recipe_keys())}") from None


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    table = values
    if (
        parents
        and parents[0] in ("stages", "layers")
        and isinstance(listed := values.get(parents[0], []), list)
    ):
        numbered = {str(index): entry for index, entry in enumerate(listed) if isinstance(entry, dict)}
        if len(parents) < 2 or parents[1] not in numbered:
            example = "stages.0.steps" if parents[0] == "stages" else "layers.0.share"
            raise InputError(
                f"Cannot set {key}: the recipe has {len(listed)} {parents[0]}. Count from 0, as in {example}."
            )
        table, parents = numbered[parents[1]], parents[2:]
    for name in parents:
        if table.get(name) is None:
            table[name] = {}
        elif name in _MAY_BE_A_BARE_NAME and isinstance(table[name], str):
            table[name] = {"name": table[name]}
        table = table[name]
        if not isinstance(table, dict):
            raise InputError(f"Cannot set {key}: {name} is a value, not a section. Set {name} itself.")
    if isinstance(value, dict) and isinstance(table.get(last), dict):
        table[last] |= copy.deepcopy(value)
    else:
        table[last] = copy.deepcopy(value)
