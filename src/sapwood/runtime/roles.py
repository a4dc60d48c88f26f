"""The roles of a run's teams: who plays each, and whether the recipe suits a team."""

from collections.abc import Mapping, Sequence

from sapwood.config.loader import with_harness
from sapwood.config.roles import RoleSettings
from sapwood.config.settings import EnvSettings, Recipe
from sapwood.core.errors import InputError, suggest
from sapwood.envs.catalog import named_env
from sapwood.envs.teams import Team
from sapwood.harness.parts.validation import check_harness_settings
from sapwood.rollout.loaded_env import LoadedEnv

_PARTS_FOR_ONE_AGENT = ("function", "search", "rehearsals")


def roles_of(recipe: Recipe, loaded_envs: Sequence[LoadedEnv]) -> dict[str, RoleSettings]:
    """Every role of every team. Teams that name the same role share its player."""
    declared = {
        name: role
        for loaded_env in loaded_envs
        if loaded_env.team
        for name, role in loaded_env.team.roles.items()
    }
    if unknown := [name for name in recipe.roles if name not in declared]:
        mend = suggest(unknown[0], declared) if declared else "The environment is no team, so leave it out."
        raise InputError(f"roles.{unknown[0]} is no role of the environment. {mend}")
    return {
        name: recipe.roles.get(name, RoleSettings()).resolved(frozen=role.frozen)
        for name, role in declared.items()
    }


def check_roles(recipe: Recipe, loaded_envs: Sequence[LoadedEnv], roles: Mapping[str, RoleSettings]) -> None:
    for name, role in roles.items():
        harness = with_harness(recipe, role.harness).harness
        if key := next((key for key in _PARTS_FOR_ONE_AGENT if getattr(harness, key)), None):
            raise InputError(f"harness.{key} is for one agent, and not for a team. Leave it out.", "harness")
        if role.harness:
            check_harness_settings(
                harness,
                [
                    loaded_env.tasks
                    for loaded_env in loaded_envs
                    if loaded_env.team and name in loaded_env.team.roles
                ],
            )
        idle = {"lr": role.lr and not role.trains_its_own}
        idle["lora_rank"] = role.lora_rank != RoleSettings().lora_rank and role.weights != "adapter"
        if key := next((key for key in idle if idle[key]), None):
            raise InputError(
                f"roles.{name}.{key} is for weights that the role trains apart. "
                f"Leave it out, or set roles.{name}.weights=adapter."
            )
    if roles and recipe.eval.demonstrations:
        raise InputError("eval.demonstrations saves conversations of one agent. Leave it out for a team.")


def check_layers(recipe: Recipe, loaded_envs: Sequence[LoadedEnv]) -> None:
    teams = [loaded_env.label for loaded_env in loaded_envs if loaded_env.team]
    for number, layer in enumerate(recipe.layers):
        if layer.kind != "variant" and teams and layer.env in (None, *teams):
            raise InputError(f"layers.{number}: a team takes only the layer variant. Leave it out.")


def refuse_teams(env: EnvSettings, what: str) -> None:
    for member in env.members.values():
        if isinstance(kind := named_env(member.name), type) and issubclass(kind, Team):
            raise InputError(
                f"{what} is for one agent, and {member.name} is a team. "
                "docs/teams.md lists what a team can use.",
                "algorithm",
            )
