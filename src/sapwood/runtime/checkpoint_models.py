"""Makes a model of a run's checkpoint, which holds only the weights that were trained."""

import functools
from dataclasses import dataclass
from pathlib import Path

from sapwood.config.base import replace_keys
from sapwood.config.loader import read_stored_recipe
from sapwood.config.models import ModelSettings
from sapwood.config.objects import files as object_files
from sapwood.config.settings import TINY
from sapwood.core.errors import InputError
from sapwood.model.lora import with_targets_of
from sapwood.model.policy import Policy, load_policy
from sapwood.runs.checkpoint_paths import run_of_checkpoint
from sapwood.runs.checksums import STATE, weights_file
from sapwood.runs.folder import RunFolder
from sapwood.runtime.commits import Commits, at_its_commit
from sapwood.runtime.roles import ROLES_FOLDER, local_role_models


@dataclass(frozen=True)
class CheckpointPolicies:
    shared: Policy
    roles: dict[str, Policy]  # that are saved with a run's model


def load_checkpoint(checkpoint: Path) -> CheckpointPolicies:
    """Load the run's starting model on the CPU, and give it the checkpoint's weights. No user code runs."""
    folder = run_of_checkpoint(checkpoint)
    recipe = read_stored_recipe(folder.recipe)
    start = replace_keys(recipe.model, {"name": starting_name(folder, recipe.model)})
    roles = {name: role.resolved(frozen=False) for name, role in recipe.roles.items()}
    role_models = local_role_models(roles, start, start)
    commits = folder.commits()
    policies = CheckpointPolicies(
        shared=_with_weights(start, checkpoint / weights_file(), commits),
        roles={
            name: _with_weights(model, checkpoint / weights_file(name), commits)
            for name, model in role_models.items()
            if roles[name].is_saved
        },
    )
    is_another_base = not role_models and policies.shared.digest != folder.manifest().attempts[-1].parts.model
    if start.has_lora and is_another_base and folder.manifest().is_current:
        raise InputError(
            f"{start.name} is no longer the model that {folder.path} began with. Restore it.", "model"
        )
    return policies


def starting_name(folder: RunFolder, settings: ModelSettings) -> str:
    """Return the name under which a run's starting model is found from now on."""
    if settings.name == TINY:
        # The first release kept no copy. Its result has the same shapes, if it has finished.
        return str(folder.start if folder.start.is_dir() or settings.has_lora else folder.model)
    copy = folder.path / object_files.relative(settings.name)
    return str(copy) if object_files.paths_in(settings.name) else settings.name


def as_model(settings: ModelSettings) -> ModelSettings:
    """If the settings name a checkpoint, name a temporary folder with its model instead."""
    state = Path(settings.name, STATE)
    if settings.url or not state.is_file():
        return settings
    return replace_keys(settings, {"name": str(_temporary_model(state.parent.resolve(), state.read_bytes()))})


@functools.cache
def _temporary_model(checkpoint: Path, state: bytes) -> Path:
    """`state` has the checksums, so a checkpoint that has been replaced is not taken for the old one."""
    policies = load_checkpoint(checkpoint)

    def fill(folder: Path) -> None:
        policies.shared.export(folder, keep_sampling=False)
        for name, policy in policies.roles.items():
            policy.export(folder / ROLES_FOLDER / name, keep_sampling=False)

    return object_files.write("checkpoint", "", fill)


def _with_weights(settings: ModelSettings, file: Path, commits: Commits) -> Policy:
    start = at_its_commit(as_model(settings), commits)
    on_cpu = replace_keys(start, {"device": "cpu", "dtype": "float32", "layout": "flat"})
    policy = load_policy(with_targets_of(file, on_cpu), tuned=False)
    if file.exists():  # or these weights were frozen
        policy.load_trained(file)
    return policy
