"""Completing `[algorithm]`: the preset's values, then the options of the chosen pieces, checked."""

import functools
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, create_model
from pydantic.fields import FieldInfo

from sapwood.config.algorithms import AlgorithmSettings
from sapwood.config.base import is_user_code
from sapwood.config.pieces import PIECE_KINDS, ModelName, Options, keys_of_type, option_classes
from sapwood.config.registry import builtin, find_piece, find_preset, preset_keys
from sapwood.core.errors import InputError

# The options of format 1. Every stored recipe holds them, and the manual lets any piece ask for one by a
# parameter of its name. Their types and defaults are in their methods' modules. The list is closed: a new
# key would overwrite the default of a user's parameter that happened to have its name.
BARE_OPTIONS = """
    anchor_similarity baseline_decay beta clip clip_high demonstrations detect_again detect_until
    divide_by_std dual_clip embedder episode_statistics fork_rounds gamma grounding guidelines if_unfit
    invalid_penalty keep_easy keep_per_task keep_residual label_weights lam max_distance max_group_size
    oversample phase_steps prediction_prompt prediction_tokens probes refills replay_share segment_turns
    separate_channels shown shuffle_labels simulator singleton step_weight trees useful_share whiten
""".split()
BARE_KEYS = frozenset([*AlgorithmSettings.model_fields, *BARE_OPTIONS])

Section = Mapping[str, Any]


def with_preset(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a recipe's plain values with `[algorithm]` and `[critic]` completed.

    Raises `ValidationError` for a bad option. What is too malformed to complete is left for `Recipe`.
    """
    table = as_table(values.get("algorithm", {}))
    if not isinstance(table, dict) or not isinstance(table.get("name", ""), str):
        return dict(values)
    name = _chosen(table, "name")
    of_preset = preset_keys(name, table)
    # The table may have replaced one of the preset's pieces, whose own options then go too.
    for key in chosen_keys({"name": name}) - chosen_keys(table) - BARE_KEYS:
        of_preset.pop(key, None)
    completed = {**values, "algorithm": _with_options(of_preset | table)}
    critic = values.get("critic", {})
    if isinstance(critic, dict):
        completed["critic"] = {**find_preset(name).critic, **critic}
    return completed


def as_table(algorithm: Any) -> Any:
    """Return `[algorithm]` as a table, since a recipe may give a bare name in its place."""
    return {"name": algorithm} if isinstance(algorithm, str) else algorithm


def chosen_options(table: Section) -> list[type[Options]]:
    """Return the option classes of the pieces that a table chooses, itself or through its preset."""
    return _find_options(table)[0]


def chosen_keys(table: Section) -> set[str]:
    return {key for options in chosen_options(table) for key in options.model_fields}


def path_keys(table: Section, annotation: Any) -> set[str]:
    """Return the options that hold a `FileName`, or those that hold a `ModelName`."""
    return {key for options in _known_options(table) for key in keys_of_type(options, annotation)}


def model_options(settings: AlgorithmSettings) -> dict[str, str]:
    """Return the models that the options of the chosen pieces name, by key."""
    table = dict(settings)
    keys = [key for options in chosen_options(table) for key in keys_of_type(options, ModelName)]
    return {key: table[key] for key in keys if table.get(key)}


def keys_that_may_change(table: Section) -> set[str]:
    """Return the options that say of themselves that they may differ on a resume."""
    return {key for options in _known_options(table) for key in options.may_change_on_resume}


def changed_keys(settings: AlgorithmSettings) -> dict[str, Any]:
    """Return the keys that differ from their defaults, for a digest that a later new key does not change."""
    defaults = {key: field.default for key, field in bare_fields().items()}
    return {key: value for key, value in settings if value != defaults.get(key)}


def default_table(name: str) -> dict[str, Any]:
    """Return every key of `[algorithm]` that has a default, as the preset `name` leaves it."""
    table = {"name": name} | preset_keys(name)
    definitions = dict(bare_fields())
    for options in chosen_options(table):
        definitions |= options.model_fields
    return {key: field.default for key, field in definitions.items() if not field.is_required()} | table


@functools.cache
def bare_fields() -> Mapping[str, FieldInfo]:
    """Return the definition of each of `BARE_KEYS`."""
    options = {key: builtin().options[key].model_fields[key] for key in BARE_OPTIONS}
    return {**AlgorithmSettings.model_fields, **options}


def _known_options(table: Section) -> set[type[Options]]:
    return {*builtin().options.values(), *chosen_options(table)}


def _chosen(table: Section, key: str) -> Any:
    return table.get(key, AlgorithmSettings.model_fields[key].default)


def _find_options(table: Section) -> tuple[list[type[Options]], bool]:
    """Return the option classes of the chosen pieces, and whether all of the user's pieces were found.

    A piece that cannot be found is no error here. Training reports it, and `sapwood eval` does without it.
    """
    try:
        table = {**preset_keys(str(_chosen(table, "name")), table), **table}
    except InputError:
        return [], False
    classes: list[type[Options]] = []
    is_complete = True
    for kind in PIECE_KINDS:
        name = _chosen(table, kind)
        if not isinstance(name, str):
            continue
        try:
            classes += option_classes(find_piece(kind, name))
        except InputError:
            is_complete = is_complete and not is_user_code(name)
    return list(dict.fromkeys(classes)), is_complete


def _with_options(table: dict[str, Any]) -> dict[str, Any]:
    classes, is_complete = _find_options(table)
    _refuse_two_defaults(classes)
    if is_complete:
        known = BARE_KEYS.union(builtin().options, *(options.model_fields for options in classes))
        unknown = {key: value for key, value in table.items() if key not in known}
        _validated(Options, unknown)  # it has no fields, so it refuses each of these
    completed = dict(table)
    for options in (_bare_options(), *classes):
        given = {key: table[key] for key in options.model_fields if key in table}
        completed |= _validated(options, given).model_dump(mode="json")
    return completed


def _refuse_two_defaults(classes: list[type[Options]]) -> None:
    """The table is flat, so one piece's default would silently become another's."""
    definitions = dict(bare_fields())
    for options in classes:
        for key, field in options.model_fields.items():
            default = definitions.setdefault(key, field).default
            if field.default != default:
                raise InputError(
                    f"{options.__name__} declares algorithm.{key}, which already has the default "
                    f"{default!r}. Give the option another name, or set its value in a Preset.",
                    "algorithm",
                )


def _validated(options: type[Options], values: Section) -> Options:
    # Validated under the section's name, so that an error has the key's whole path.
    return _section_adapter(options).validate_python({"algorithm": values})["algorithm"]


@functools.cache
def _section_adapter(options: type[Options]) -> TypeAdapter[dict[str, Options]]:
    return TypeAdapter(dict[str, options])  # type: ignore[valid-type]


@functools.cache
def _bare_options() -> type[Options]:
    fields: dict[str, Any] = {
        key: (bare_fields()[key].annotation, bare_fields()[key]) for key in BARE_OPTIONS
    }
    return create_model("BareOptions", __base__=Options, **fields)
