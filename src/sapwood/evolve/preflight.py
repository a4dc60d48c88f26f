"""Whether a recipe's `[evolve]` suits its environments, found before a search plays anything."""

import logging

from sapwood.core.errors import InputError
from sapwood.evolve.arms import scoring_split
from sapwood.evolve.asking import proposing_model
from sapwood.evolve.proposers.hsi import open_edits
from sapwood.runtime.agent import check_endpoint
from sapwood.runtime.context import Venue
from sapwood.train.algorithm import checked_algorithms
from sapwood.train.preflight import check_splits
from sapwood.worlds.world import World

log = logging.getLogger(__name__)

FEW_TASKS = 20


def check_search(venue: Venue) -> None:
    recipe, settings = venue.recipe, venue.recipe.evolve
    check_endpoint(recipe, recipe.model)
    if settings.repairs and (recipe.env.mix or not isinstance(venue.arenas[0].tasks.env, World)):
        raise InputError("echoverse repairs one world. Name one in env.name, or set evolve.proposer=rules.")
    if settings.proposer == "hsi" and not recipe.bench.evolver and not open_edits(recipe):
        raise InputError(
            "hsi has no edit for evolve.parts. List others, or for instructions, tools, notes and code, "
            "set evolve.model."
        )
    envs_call_models = any(arena.tasks.source.models for arena in venue.everywhere)
    if settings.spend and envs_call_models and not recipe.has_envs_in_process:
        raise InputError(
            "evolve.spend cannot limit an environment that calls a model from a worker of the cluster. "
            "Leave out cluster.env_workers."
        )
    if settings.frozen:
        check_splits(venue)
    else:
        checked_algorithms(venue)
    if settings.variants and len(venue.arenas) > 1:
        raise InputError("evolve.variants are the options of one environment. Leave them out, or env.mix.")
    for options in settings.combinations:
        venue.variant(venue.arenas[0], options)
    with proposing_model(venue):  # which reaches an endpoint
        pass


def doubt_the_exam(venue: Venue, size: int) -> None:
    split = scoring_split(venue)
    if venue.recipe.eval.split == split:
        log.warning("The %s tasks pick the winner, so its final score on them will flatter it.", split)
    if size < FEW_TASKS:
        log.warning("With %d %s tasks the gate finds only large gains. Add more.", size, split)
