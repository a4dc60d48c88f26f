"""Whether an algorithm fits its environments, its file and its options."""

import logging
from collections.abc import Collection, Mapping, Sequence

from sapwood.config.algorithms import AlgorithmSettings, CriticSettings
from sapwood.config.harness import HarnessSettings
from sapwood.config.layers import LayerSettings
from sapwood.config.stages import Stage
from sapwood.core.env import Env
from sapwood.core.errors import InputError
from sapwood.envs.files.conversations import ConversationExample, read_examples
from sapwood.harness.parts.guards import irreversible_tools
from sapwood.rollout.dictation import misfit
from sapwood.rollout.loaded_env import LoadedEnv
from sapwood.rollout.plans import FORKING
from sapwood.runtime.checks import refuse_teams, require_split
from sapwood.runtime.context import RunContext
from sapwood.tasks.programs import Programs
from sapwood.tasks.spy import Spy
from sapwood.worlds.world import World

log = logging.getLogger(__name__)

_READ_BY_THE_LOOP = frozenset(
    "name plan credit loss auxiliary tasks_per_step group_size truncated aggregation kl epochs minibatches "
    "overlong shuffle_rewards staleness overdue importance importance_cap per_role".split()
)
_PLANS_FOR_ONE_AGENT = ("echoverse", "imagine", "predict", "retry", "seal", "tree")
_READING_SUCCESS = {"plan": ("adaptive", "retry", "roc", "seal"), "credit": ("signbalance", "successes")}
_GAMES: Mapping[str, type[Env]] = {"propose": Programs, "spyrl": Spy}


def checked_examples(settings: AlgorithmSettings, run: RunContext) -> list[ConversationExample]:
    assert settings.demonstrations
    envs = {loaded_env.label: loaded_env.tasks.env for loaded_env in run.envs}
    for example in (examples := read_examples(settings.demonstrations, run.recipe.tasks_version)):
        if settings.credit == "pairs" and not example.rejected:
            problem: str | None = "is no pair. Give `chosen` and `rejected`."
        elif example.held_out:
            problem = "solves a held-out task. Make demonstrations with eval.split=train."
        else:
            problem = misfit(example, envs.get(example.env, run.envs[0].tasks.env).tools)
        if problem:
            raise InputError(f"{settings.demonstrations}: {example.place} {problem}", "tasks")
    return examples


def check_environments(settings: AlgorithmSettings, run: RunContext) -> None:
    plan = settings.plan
    _check_harness(plan, run.recipe.harness)
    if plan == "echoverse" and not any(isinstance(loaded_env.tasks.env, World) for loaded_env in run.envs):
        raise InputError(
            "The plan echoverse tests a world. Name one, or set algorithm.plan=groups.", "algorithm"
        )
    for loaded_env in run.envs:
        irreversible = irreversible_tools(run.recipe.harness, loaded_env.tasks.env.tools)
        _check_references(settings, loaded_env, irreversible)
        _check_success(settings, loaded_env)
        if plan in FORKING and irreversible:
            _refuse_replays(loaded_env, run.recipe.layers, irreversible[0])


def _check_harness(plan: str, harness: HarnessSettings) -> None:
    if harness.function and plan in FORKING:
        raise InputError(
            f"The plan {plan} takes episodes up half-way, which harness.function cannot. "
            "Set algorithm.plan=groups.",
            "algorithm",
        )
    if harness.search and plan in (*FORKING, "imagine"):
        raise InputError(
            f"The plan {plan} needs episodes of one attempt. "
            "Leave harness.search out, or set algorithm.plan=groups.",
            "algorithm",
        )
    if plan == "imagine" and (harness.function or harness.allowed_actions):
        raise InputError(
            "The plan imagine needs the built-in harness, and free replies. "
            "Leave out harness.function and harness.allowed_actions.",
            "algorithm",
        )


def _check_references(
    settings: AlgorithmSettings, loaded_env: LoadedEnv, irreversible: Sequence[str]
) -> None:
    plan = settings.plan
    imitates = plan == "expert" or (plan == "demonstrations" and not settings.demonstrations)
    if imitates and not loaded_env.tasks.has_references():
        raise InputError(
            f"{settings.name} learns from reference solutions, and {loaded_env.tasks.name} has none. "
            "Define reference(task), or use sft with a file in algorithm.demonstrations.",
            "tasks",
        )
    if plan in ("imagine", "seal") and (irreversible or not loaded_env.tasks.has_references()):
        problem = f"the irreversible tool {irreversible[0]}" if irreversible else "none"
        raise InputError(
            f"The plan {plan} plays reference solutions, and {loaded_env.tasks.name} has {problem}. "
            "Set algorithm.plan=groups.",
            "tasks",
        )


def _check_success(settings: AlgorithmSettings, loaded_env: LoadedEnv) -> None:
    grader = loaded_env.pool.grader
    if grader is None or grader.has_success is not False or settings.plan == "demonstrations":
        return
    for key, names in _READING_SUCCESS.items():
        if (name := getattr(settings, key)) in names:
            raise InputError(
                f"algorithm.{key}={name} tells successes from failures, and no reward function of "
                f"{loaded_env.tasks.name} is known to judge that. Name the one that does in env.success.",
                "algorithm",
            )


def _refuse_replays(loaded_env: LoadedEnv, layers: Sequence[LayerSettings], tool: str) -> None:
    """Unless a fork can start from a snapshot, it makes the earlier calls again."""
    if loaded_env.team:
        raise InputError(
            f"Forking the team {loaded_env.tasks.name} would replay its irreversible tool {tool}. "
            "Set algorithm.plan=groups.",
            "state",
        )
    is_layered = any(layer.env in (None, loaded_env.label) for layer in layers)
    if is_layered or type(loaded_env.tasks.env).snapshot is Env.snapshot:
        raise InputError(
            f"Forking {loaded_env.tasks.name} would replay its irreversible tool {tool}. "
            "Define snapshot() and restore() and use no layers, "
            "or choose an algorithm that does not fork.",
            "state",
        )


def check_cast(settings: AlgorithmSettings, run: RunContext, *, has_critic: bool) -> None:
    """Whether it suits the teams, and their roles' weights."""
    plan = settings.plan
    if game := _GAMES.get(plan):
        others = [loaded_env for loaded_env in run.envs if not isinstance(loaded_env.tasks.env, game)]
        if others or (plan == "propose" and len(run.envs) > 1):
            raise InputError(
                f"The plan {plan} plays one game. "
                f"Set env.name={game.__name__.lower()}, or algorithm.plan=groups.",
                "algorithm",
            )
    if plan in _PLANS_FOR_ONE_AGENT:
        refuse_teams(run.recipe.env, f"The plan {plan}")
    for key in ("auxiliary", "demonstrations"):
        if getattr(settings, key):
            refuse_teams(run.recipe.env, f"algorithm.{key}")
    apart = [name for name, role in run.roles.items() if role.trains_its_own]
    if not (apart or run.trains_shared_weights):
        raise InputError(
            "Every role is frozen, so nothing would learn. Set roles.NAME.weights=shared for one."
        )
    if apart and (has_critic or settings.staleness):
        what = "A critic" if has_critic else "algorithm.staleness"
        raise InputError(
            f"{what} follows one set of weights, and the role {apart[0]} trains its own. "
            f"Do without it, or set roles.{apart[0]}.weights=shared.",
            "algorithm",
        )


def name_idle_options(stage: Stage, reads: Collection[str], *, has_critic: bool) -> None:
    recipe, settings = stage.recipe, stage.recipe.algorithm
    is_whole_run = len(stage.steps) == recipe.steps  # else another stage may have the critic
    if recipe.critic != CriticSettings() and is_whole_run and not has_critic:
        log.warning("[critic] has no effect, as the credit rule %s uses none.", settings.credit)
    read = {*reads, *_READ_BY_THE_LOOP, *["auxiliary_every", "auxiliary_weight"] * bool(settings.auxiliary)}
    for key, usual in AlgorithmSettings(name=settings.name):
        if key not in read and getattr(settings, key) != usual:
            log.warning(
                "algorithm.%s has no effect with the plan %s, the credit rule %s and the loss %s.",
                key,
                settings.plan,
                settings.credit,
                settings.loss,
            )


def check_splits(run: RunContext) -> None:
    """That there are tasks to learn from, and others to be measured on."""
    if (settings := run.recipe.eval).split in ("train", "all"):
        raise InputError("Training is measured on held-out tasks. Set eval.split to test, validation or dev.")
    require_split(run.envs, "train")
    if settings.tasks:
        require_split(run.envs, settings.split, ", or set eval.tasks=0")
    for loaded_env in run.envs:
        loaded_env.tasks.refuse_overlap()
