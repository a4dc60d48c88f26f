"""Checking that a recipe's `[evolve]` suits its environments, before a search plays anything."""

import logging

from sapwood.core.errors import InputError
from sapwood.evolve.candidates.proposer_model import open_proposer_model
from sapwood.evolve.experiments.eval_set import scoring_split
from sapwood.runtime.checks import check_endpoint
from sapwood.runtime.context import RunContext
from sapwood.train.preflight import check_splits, checked_methods
from sapwood.worlds.world import World

log = logging.getLogger(__name__)

FEW_TASKS = 20


def check_search(run: RunContext) -> None:
    """Raise `InputError` for a search that could only fail later."""
    recipe = run.recipe
    settings = recipe.evolve
    check_endpoint(recipe.harness, recipe.model)
    if settings.repairs and (recipe.env.mix or not isinstance(run.envs[0].tasks.env, World)):
        raise InputError("echoverse repairs one world. Name one in env.name, or set evolve.proposer=rules.")

    # The limit is kept in this process, and does not see a call that a cluster's worker makes.
    envs_call_models = any(loaded_env.tasks.source.models for loaded_env in run.all_envs)
    if settings.spend and envs_call_models and not recipe.has_envs_in_process:
        raise InputError(
            "evolve.spend cannot limit an environment that calls a model from a worker of the cluster. "
            "Leave out cluster.env_workers."
        )

    if settings.frozen:
        check_splits(run)
    else:
        checked_methods(run)

    if settings.variants and len(run.envs) > 1:
        raise InputError("evolve.variants are the options of one environment. Leave them out, or env.mix.")
    for options in settings.combinations:
        run.loader.variant(run.envs[0], recipe, options)  # raises for an option that the environment lacks

    with open_proposer_model(run):  # raises if its endpoint does not answer
        pass


def warn_about_eval_set(run: RunContext, size: int) -> None:
    """Warn if the gate's tasks are also those of the final score, or if they are few."""
    split = scoring_split(run)
    if run.recipe.eval.split == split:
        log.warning("The %s tasks pick the winner, so its final score on them will flatter it.", split)
    if size < FEW_TASKS:
        log.warning("With %d %s tasks the gate finds only large gains. Add more.", size, split)
