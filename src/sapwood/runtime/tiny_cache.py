"""Finds the folder that `model.name=tiny` stands for: a warm-started model, made once and then cached."""

from dataclasses import replace
from pathlib import Path

import filelock

from sapwood.config.base import replace_keys
from sapwood.config.harness import SHAPING_THE_PROMPT
from sapwood.config.models import ModelSettings
from sapwood.config.settings import TINY
from sapwood.core.cache import cache_folder
from sapwood.core.digest import digest
from sapwood.core.errors import InputError
from sapwood.model.policy import Policy, load_policy
from sapwood.runs.atomic import replacing
from sapwood.runs.folder import RunFolder
from sapwood.runtime.checkpoint_models import as_model
from sapwood.runtime.checks import require_split
from sapwood.runtime.commits import at_its_commit
from sapwood.runtime.context import RunContext
from sapwood.runtime.number_type import with_earlier_dtype
from sapwood.runtime.roles import local_role_models
from sapwood.runtime.warm_start import TARGET, VERSION, Band, min_probe_tasks, role_prompt_keys, warm_start


def starting_policy(run: RunContext, settings: ModelSettings) -> Policy:
    return load_policy(starting_model(run, settings), run.recipe.seed)


def starting_model(run: RunContext, settings: ModelSettings) -> ModelSettings:
    """Return the settings with a folder for `tiny` or a checkpoint, a commit, and a resumed run's type."""
    settings = with_earlier_dtype(run, as_model(settings))
    if settings.name != TINY:
        run.commits.update(run.earlier_attempt.commits if run.earlier_attempt else {})
        return at_its_commit(settings, run.commits)
    return replace_keys(settings, {"name": str(run.tiny or tiny_model(run))})


def tiny_model(run: RunContext, target: Band = TARGET) -> Path:
    """Return the folder of the warm-started model for these environments and prompts, made on first use."""
    run = _without_ood(run)
    require_split(run.envs, "train")
    folder = _cache_entry(run, target)
    with filelock.FileLock(folder.with_suffix(".lock")):  # runs that start together make it once
        if not folder.exists():
            policy = warm_start(run, target)
            with replacing(folder) as draft:
                policy.export(draft)
    return folder


def with_stored_tiny(run: RunContext, folder: RunFolder) -> RunContext:
    """Let a run of `tiny` resume from the model that it started from, though a new run would get another."""
    model = run.recipe.model
    if model.name != TINY or not folder.holds_run:
        return run
    recorded = folder.manifest().attempts[-1].parts.model
    roles = local_role_models(run.roles, model, model)

    # The first release kept no copy in the run's folder, so search the cache too, the likeliest first.
    cached = [config.parent for config in cache_folder(TINY).glob("[!.]*/config.json")]
    usual = _cache_entry(_without_ood(run), TARGET)
    cached.sort(key=lambda path: (path == usual, path.stat().st_mtime), reverse=True)
    for path in filter(Path.is_dir, [folder.start, *cached]):
        try:
            weights = load_policy(ModelSettings(name=str(path), device="cpu"), seed=0).digest
        except InputError:  # it is damaged
            continue
        # A team's record covers the roles' own models too, which began as copies of the shared one.
        with_roles = digest(weights, dict.fromkeys(roles, weights))
        if recorded in (weights, with_roles):
            return replace(run, tiny=path)
    return run


def _without_ood(run: RunContext) -> RunContext:
    """Leave out the environments that are only evaluated, and their roles."""
    trained_roles = {name for env in run.envs if env.team for name in env.team.roles}
    roles = {name: role for name, role in run.recipe.roles.items() if name in trained_roles}
    return replace(run, ood=(), recipe=replace_keys(run.recipe, {"roles": roles}))


def _cache_entry(run: RunContext, target: Band) -> Path:
    """Name the folder by all that shapes the model. That includes the verifier, which says when to stop."""
    recipe = run.recipe
    prompt = recipe.harness.model_dump(include=SHAPING_THE_PROMPT)
    prompt |= {f"roles.{name}": keys for name, keys in role_prompt_keys(run.roles).items()}
    sources = [env.tasks.source for env in run.envs]
    verifiers = [
        (source.kind.__qualname__, source.files_digest(), [rewards.digest for rewards in source.rewards])
        for source in sources
    ]
    min_tasks = min_probe_tasks(recipe.tasks_version)
    key = digest(VERSION, run.tasks_digest, run.state_digest, verifiers, prompt, target, min_tasks)
    return cache_folder(TINY) / key
