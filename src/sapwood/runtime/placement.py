"""Puts the sampler and the learner where the recipe says. The loop is the same wherever they are."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import torch

from sapwood.config.base import replace_keys
from sapwood.config.models import ModelSettings
from sapwood.config.placement import ClusterSettings
from sapwood.learn.replica import LocalReplica, MakeReplica
from sapwood.model.hardware import with_resolved_hardware
from sapwood.model.lora import with_targets_of
from sapwood.model.policy import Policy, load_policy
from sapwood.model.sampler import Engine
from sapwood.model.servers.launch import check_installed
from sapwood.runs.checksums import weights_file
from sapwood.runtime.context import RunContext
from sapwood.runtime.local_agent import LocalAgent
from sapwood.runtime.number_type import prefers_int16, without_int16
from sapwood.runtime.role_policies import RolePolicies
from sapwood.runtime.roles import ROLES_FOLDER, local_role_models
from sapwood.runtime.tiny_cache import starting_model, starting_policy

log = logging.getLogger(__name__)


@contextlib.contextmanager
def placed_agent(
    run: RunContext, *, trains: bool = False, has_critic: bool = False, checkpoint: Path | None = None
) -> Iterator[LocalAgent]:
    """Load the recipe's model, and start any samplers and learners that it has elsewhere.

    `has_critic` keeps the whole model on this process's device, since a critic is a copy of it.
    `checkpoint` is not restored here: it only decides which LoRA adapters are made for it to fill.
    """
    recipe = run.recipe
    cluster = recipe.cluster
    if recipe.sampler.is_started_here:
        check_installed(recipe.sampler)
    # `auto` is resolved here, so that every other process gets the same device and number type.
    start = with_resolved_hardware(starting_model(run, recipe.model))
    model = with_targets_of(checkpoint / weights_file(), start) if checkpoint else start

    is_sharded = trains and cluster.learners > 1
    learners_on_ray = is_sharded and bool(cluster.address or cluster.samplers)
    samples_here = not (cluster.samplers or recipe.sampler.server)

    with contextlib.ExitStack() as stack:
        if (cluster.samplers or learners_on_ray) and model.device == "cuda":
            from sapwood.runtime.cluster.learners import own_gpu  # needs the extra `ray`

            learners = cluster.learners if is_sharded else 1
            stack.enter_context(own_gpu(cluster.samplers + learners, cluster.timeout))

        make_replica: MakeReplica = LocalReplica
        if is_sharded:
            make_replica = _start_learners(model, cluster, recipe.seed, stack, on_ray=learners_on_ray)

        # Where the whole model neither samples nor learns, it only passes the shards' weights on to the
        # samplers, and so can stay in main memory.
        only_relays = is_sharded and not samples_here and not has_critic
        local_copy = replace_keys(model, {"device": "cpu"}) if only_relays else model
        is_frozen = not run.trains_shared_weights
        policy = load_policy(
            local_copy, recipe.seed, frozen=is_frozen, prefers_int16=trains and prefers_int16(run)
        )
        if trains:
            _log_trained_weights(policy)

        sampler = None if samples_here else _start_samplers(policy, model, run, stack)
        role_policies = load_role_policies(run, start, policy, checkpoint)
        yield LocalAgent(run, policy, sampler, make_replica, role_policies)


@contextlib.contextmanager
def open_local_agent(run: RunContext, model: ModelSettings) -> Iterator[LocalAgent]:
    """Load the recipe's model, or another such as `eval.against`, to play and not to train."""
    if model is run.recipe.model:
        with placed_agent(run) as agent:
            yield agent
    else:
        # Any samplers on Ray or on servers hold the recipe's model, so another model samples here.
        policy = starting_policy(run, model)
        yield LocalAgent(run, policy, role_policies=load_role_policies(run, model, policy))


def load_role_policies(
    run: RunContext, model: ModelSettings, shared: Policy | None = None, checkpoint: Path | None = None
) -> RolePolicies:
    """Load the roles' own models beside the shared `model`. Frozen weights in common are held once."""
    recipe = run.recipe
    for name, role in run.roles.items():
        if role.weights == "shared" and Path(model.name, ROLES_FOLDER, name).is_dir():
            log.warning(
                "%s has weights for the role %s. To use them, set roles.%s.weights.", model.name, name, name
            )

    policies: dict[str, Policy] = {}
    frozen_policies: dict[ModelSettings, Policy] = {}
    role_models = local_role_models(run.roles, without_int16(model), without_int16(recipe.model))
    for name, role_model in role_models.items():
        start = starting_model(run, role_model)
        settings = with_targets_of(checkpoint / weights_file(name), start) if checkpoint else start
        is_frozen = not run.roles[name].trains_its_own
        if is_frozen and settings in frozen_policies:
            policies[name] = frozen_policies[settings]
            continue
        policy = load_policy(settings, recipe.seed, frozen=is_frozen)
        for other in (shared, *policies.values()):
            if other:
                policy.share_frozen_weights(other)
        if is_frozen:
            frozen_policies[settings] = policy
        policies[name] = policy
    return RolePolicies(policies, recipe.rollout)


def _log_trained_weights(policy: Policy) -> None:
    for adapter in policy.merged_adapters:
        log.info("The adapter %s is merged into its base, and training starts from the result.", adapter)
    if policy.settings.has_lora and policy.trained:
        count = sum(weight.numel() for weight in policy.trained.values())
        settings = policy.settings
        source = "model.adapter" if settings.adapter else f"model.lora_targets={settings.lora_targets}"
        log.info("LoRA trains %s weights (%s).", f"{count:,}", source)


def _start_samplers(
    policy: Policy, model: ModelSettings, run: RunContext, stack: contextlib.ExitStack
) -> Engine:
    """Reach the inference servers, or else start samplers on Ray."""
    if run.recipe.sampler.server:
        from sapwood.model.servers.connection import open_servers

        return stack.enter_context(open_servers(policy, run.recipe, run.loop, torch.device(model.device)))
    from sapwood.runtime.cluster.samplers import ray_samplers  # needs the extra `ray`

    return stack.enter_context(ray_samplers(policy, model, run.recipe, run.loop))


def _start_learners(
    model: ModelSettings, cluster: ClusterSettings, seed: int, stack: contextlib.ExitStack, *, on_ray: bool
) -> MakeReplica:
    """Start the other ranks of FSDP2, with this process as rank 0."""
    from sapwood.learn.ranks.group import Rendezvous  # these load torch.distributed
    from sapwood.learn.ranks.launch import leading, local_followers

    rendezvous = Rendezvous(url="", ranks=cluster.learners, model=model, seed=seed, timeout=cluster.timeout)
    if on_ray:
        from sapwood.runtime.cluster.learners import ray_followers  # needs the extra `ray`

        followers = ray_followers(rendezvous, across_nodes=bool(cluster.address))
    else:
        followers = local_followers(rendezvous)
    rendezvous = stack.enter_context(followers)  # now with its URL
    return stack.enter_context(leading(rendezvous))
