"""What must be the same, and what may differ, when a run is resumed."""

import logging
from collections.abc import Set

from sapwood.config.algorithm_table import keys_that_may_change
from sapwood.config.loader import load_recipe, read_stored_recipe
from sapwood.config.objects.files import comparable, paths_in
from sapwood.config.secrets import without_secrets
from sapwood.config.settings import Recipe
from sapwood.config.stages import stages_of
from sapwood.core.errors import InputError
from sapwood.runs.folder import RunFolder
from sapwood.runs.records import PartDigests
from sapwood.runs.secrets import equal_except_secrets
from sapwood.runtime.context import RunContext
from sapwood.train.provenance import verifier_digest

log = logging.getLogger(__name__)

# These say how long or on what a run goes, not what it learns. A method's options say so themselves.
MAY_CHANGE = frozenset(
    {
        "steps",
        "algorithm.overdue",
        "algorithm.staleness",
        "check.rollouts",
        "check.tasks",
        "checkpoint.best",
        "checkpoint.every",
        "checkpoint.keep",
        "doctor.live",
        "doctor.stop_after",
        "env.full_reward",
        "env.success",
        "eval.against",
        "eval.demonstrations",
        "eval.every",
        "eval.harnesses",
        "export.tensorboard",
        "export.wandb",
        "learner.gradient_checkpointing",
        "learner.max_updates",
        "learner.micro_batch_tokens",
        "learner.reuse_gb",
        "model.device",
        "model.dtype",
        "model.concurrency",
        "model.layout",
        "model.prices",
        "model.rate_limit_wait",
        "model.retries",
        "model.timeout",
        "rollout.cache_gb",
        "rollout.call_timeout",
        "rollout.concurrency",
        "rollout.episode_timeout",
        "rollout.isolation",
        "rollout.retries",
    }
)
PLACEMENT = ("cluster.", "evolve.", "sampler.", "serve.")
# These may have moved; their hashes tell whether they are the same.
PLACES = frozenset(
    {
        "model.name",
        "model.revision",
        "model.tokenizer",
        "env.name",
        "env.tasks",
        "env.test_tasks",
        "env.splits",
    }
)


def check_folder(folder: RunFolder, recipe: Recipe, *, resume: bool) -> None:
    """Refuse a folder that is in use, unless it holds a run that this recipe can resume."""
    if folder.is_free:
        return
    if not folder.holds_run:
        raise InputError(f"{folder.path} is not empty and holds no run. Choose another --out.")
    if not resume:
        raise not_resumed(folder, "a run")
    command = "serve" if folder.manifest().attempts[-1].served else "train"
    if not folder.recipe.exists():  # killed between its first two files
        return
    stored = _stored_recipe(folder, recipe)
    difference = first_difference(stored, recipe, MAY_CHANGE | PLACES)
    if difference:
        raise run_otherwise(folder, difference, command)
    done = max(folder.checkpoints(), default=0)
    if done > recipe.steps:
        raise InputError(f"{folder.path} has done {done} steps. Set steps to {done} or more.")
    if done and _stage_starts(stored) != _stage_starts(recipe):
        raise InputError(
            f"The stages of {folder.path} are shares of its {stored.steps} steps, so another number would "
            "move them. Resume it as it was, and then train on from its model."
        )


def _stored_recipe(folder: RunFolder, recipe: Recipe) -> Recipe:
    """Load it with any options that its pieces have gained, unless that would import objects' copies."""
    has_objects = paths_in(recipe.model_dump(mode="json"))
    return read_stored_recipe(folder.recipe) if has_objects else load_recipe(folder.recipe)


def not_resumed(folder: RunFolder, held: str) -> InputError:
    return InputError(
        f"{folder.path} already holds {held}. Pass --resume to go on with it, or choose another --out."
    )


def run_otherwise(folder: RunFolder, difference: str, command: str) -> InputError:
    return InputError(
        f"{folder.path} was run with {difference}. Resume it as it was, with "
        f"`sapwood {command} {folder.recipe} --out {folder.path} --resume`, or choose another --out."
    )


def first_difference(stored: Recipe, recipe: Recipe, ignored: Set[str]) -> str | None:
    """Describe the first key in which the recipes differ, apart from the `ignored` ones."""
    was = comparable(without_secrets(stored).flat())
    now = comparable(without_secrets(recipe).flat())
    free_options = {f"algorithm.{key}" for key in keys_that_may_change(dict(recipe.algorithm))}
    for key in sorted((was.keys() | now.keys()) - ignored - free_options):
        if key.startswith(PLACEMENT):
            continue
        if not equal_except_secrets(was.get(key), now.get(key)):
            return f"{key}={was.get(key)}, not {now.get(key)}"
    return None


def _stage_starts(recipe: Recipe) -> list[int]:
    return [stage.steps.start for stage in stages_of(recipe)]


def check_tasks(folder: RunFolder, tasks_digest: str) -> None:
    if folder.holds_run and folder.manifest().attempts[-1].parts.tasks != tasks_digest:
        raise InputError(
            f"The tasks have changed since {folder.path} was started, or their demonstrations. "
            "Restore them, or choose another --out.",
            "tasks",
        )


def warn_if_result_is_of_other_code(folder: RunFolder, run: RunContext) -> None:
    was = folder.manifest().attempts[-1].parts
    if folder.manifest().is_current and (was.state, was.verifier) != (run.state_digest, verifier_digest(run)):
        log.warning(
            "%s has finished, and this is its result. The environment or the verifier has changed since. "
            "To train with the new one, start a new run.",
            folder.path,
        )


def check_part_digests(folder: RunFolder, now: PartDigests) -> None:
    """Refuse another starting model, and warn of other parts that have changed since the last attempt."""
    if not folder.holds_run:
        return
    was = folder.manifest().attempts[-1].parts
    if was.model != now.model:
        raise InputError(
            f"{folder.path} was started from another model. Give the model.name in {folder.recipe}, "
            "and if that has changed on the Hub, its earlier commit as model.revision. "
            "Or choose another --out.",
            "model",
        )
    if not folder.manifest().is_current:
        return
    # Fixing a crash in the environment is a common reason to resume, so this is no error.
    for name in ("state", "verifier", "harness", "algorithm"):
        label = "environment's code" if name == "state" else name
        if getattr(was, name) != getattr(now, name):
            log.warning("The %s has changed since the last attempt; run.json records both hashes.", label)
