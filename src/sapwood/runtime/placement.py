"""Putting the sampler and the learner where the recipe says. The loop is the same wherever they are."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open

from sapwood.config.models import ModelSettings
from sapwood.config.settings import Recipe
from sapwood.learn.replica import InPlace, MakeReplica
from sapwood.model.hardware import pinned
from sapwood.model.lora import targets_to_resume
from sapwood.model.policy import Policy, load_policy
from sapwood.model.sampler import Engine
from sapwood.runtime.context import ROLES, RunContext
from sapwood.runtime.local_agent import LocalAgent
from sapwood.runtime.role_policies import RolePolicies
from sapwood.runtime.warm_start import starting_model
from sapwood.train.algorithm import ANNOTATIONS, Algorithm

log = logging.getLogger(__name__)


@contextlib.contextmanager
def placed_agent(
    run: RunContext, algorithms: Sequence[Algorithm] = (), checkpoint: Path | None = None
) -> Iterator[LocalAgent]:
    """The recipe's model, with room for the `checkpoint` to resume. Without algorithms it only plays."""
    recipe = run.recipe
    start = pinned(starting_model(run, run.recipe.model))
    model = _fitting(start, checkpoint, "weights.safetensors")
    cluster = recipe.cluster
    sharded = bool(algorithms) and cluster.learners > 1
    learners_on_ray = sharded and bool(cluster.address or cluster.samplers)
    samples_here = not (cluster.samplers or recipe.sampler.server)
    has_critic = any(algorithm.reads & set(ANNOTATIONS) for algorithm in algorithms)
    with contextlib.ExitStack() as stack:
        if (cluster.samplers or learners_on_ray) and model.device == "cuda":
            from sapwood.runtime.cluster.learners import own_gpu

            stack.enter_context(
                own_gpu(cluster.samplers + (cluster.learners if sharded else 1), cluster.timeout)
            )
        make_replica = _learners(model, recipe, stack, on_ray=learners_on_ray) if sharded else InPlace
        # Where it neither samples nor learns, the whole model only passes the weights on.
        idle = sharded and not (samples_here or has_critic)
        placed = model.model_copy(update={"device": "cpu"}) if idle else model
        policy = load_policy(placed, recipe.seed, frozen=not run.trains_shared_weights)
        if algorithms:
            _describe(policy)
        sampler = None if samples_here else _sampler(policy, model, run, stack)
        yield LocalAgent(
            run, policy, sampler, make_replica, load_role_policies(run, start, policy, checkpoint)
        )


def load_role_policies(
    run: RunContext, model: ModelSettings, shared: Policy | None = None, checkpoint: Path | None = None
) -> RolePolicies:
    """`model` is the shared one's. Frozen weights that several roles have in common are held once."""
    policies, frozen = dict[str, Policy](), dict[ModelSettings, Policy]()
    for name, role in run.roles.items():
        if role.weights == "shared" and Path(model.name, ROLES, name).is_dir():
            log.warning(
                "%s has weights for the role %s. To use them, set roles.%s.weights.", model.name, name, name
            )
        if (settings := run.local_model_of(name, model)) is None:
            continue
        settings = _fitting(starting_model(run, settings), checkpoint, f"role.{name}.weights.safetensors")
        if role.trains_its_own or settings not in frozen:
            policy = load_policy(settings, run.recipe.seed, frozen=not role.trains_its_own)
            for other in filter(None, [shared, *policies.values()]):
                policy.share_frozen_weights(other)
        policies[name] = policy if role.trains_its_own else frozen.setdefault(settings, policy)
    return RolePolicies(policies, run.recipe.rollout.cache_gb)


def _fitting(model: ModelSettings, checkpoint: Path | None, file: str) -> ModelSettings:
    """With LoRA on all that the checkpoint has adapters for."""
    if not (checkpoint and model.lora_rank):
        return model
    try:
        with safe_open(checkpoint / file, "pt") as stored:
            targets = targets_to_resume(stored.keys(), model.lora_targets)
    except (OSError, SafetensorError):  # these weights are not trained, or restoring them names the damage
        return model
    return model.model_copy(update={"lora_targets": targets})


def _describe(policy: Policy) -> None:
    for adapter in policy.merged_adapters:
        log.info("The adapter %s is merged into its base, and training starts from the result.", adapter)
    if policy.settings.lora_rank and policy.trained:
        count = sum(weight.numel() for weight in policy.trained.values())
        log.info(
            "LoRA trains %s weights (model.lora_targets=%s).", f"{count:,}", policy.settings.lora_targets
        )


def _sampler(policy: Policy, model: ModelSettings, run: RunContext, stack: contextlib.ExitStack) -> Engine:
    if run.recipe.sampler.server:
        from sapwood.model.servers.opening import open_servers

        return stack.enter_context(open_servers(policy, run.recipe, run.loop))
    from sapwood.runtime.cluster.samplers import ray_samplers

    return stack.enter_context(ray_samplers(policy, model, run.recipe, run.loop))


def _learners(
    model: ModelSettings, recipe: Recipe, stack: contextlib.ExitStack, *, on_ray: bool
) -> MakeReplica:
    from sapwood.learn.ranks.group import Rendezvous
    from sapwood.learn.ranks.launch import leading, local_followers

    rendezvous = Rendezvous("", recipe.cluster.learners, model, recipe.seed, recipe.cluster.timeout)
    if on_ray:
        from sapwood.runtime.cluster.learners import ray_followers

        followers = ray_followers(rendezvous, across_nodes=bool(recipe.cluster.address))
    else:
        followers = local_followers(rendezvous)
    return stack.enter_context(leading(stack.enter_context(followers)))
