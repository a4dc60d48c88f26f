"""A whole training run: load the models, evaluate, loop over the steps, evaluate again, and save."""

import contextlib
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sapwood.algorithms.method import Method
from sapwood.config.objects.files import shown
from sapwood.config.settings import TINY
from sapwood.eval.evaluator import Evaluator
from sapwood.rollout.tool_formats import log_served_tool_format, log_tool_formats
from sapwood.runs.folder import RunFolder
from sapwood.runs.records import Summary
from sapwood.runtime.context import RunContext
from sapwood.runtime.local_agent import LocalAgent
from sapwood.runtime.number_type import warn_of_new_dtype
from sapwood.runtime.tiny_cache import with_stored_tiny
from sapwood.train.best_checkpoint import go_back_to_the_best, score_checkpoints
from sapwood.train.callbacks import MakeCallbacks, RunCallbacks
from sapwood.train.checkpoints import method_to_resume, restore_checkpoint
from sapwood.train.grader_changes import supersede_if_grader_changed
from sapwood.train.loop import train_loop
from sapwood.train.models import open_for_training
from sapwood.train.outputs import describe_agent, write_outputs
from sapwood.train.progress import OnStep
from sapwood.train.provenance import describe_attempt
from sapwood.train.resume import check_part_digests
from sapwood.train.sources import ExternalRollouts, own_rollouts
from sapwood.train.state import TrainState
from sapwood.train.task_pool import choose_pool, datasets_of
from sapwood.train.trackers import exporting
from sapwood.train.weight_check import WeightCheck

log = logging.getLogger(__name__)


def run_training(
    run: RunContext,
    methods: Sequence[Method],
    folder: RunFolder,
    on_step: OnStep | None,
    external: ExternalRollouts | None,
    started: float,
    make_callbacks: MakeCallbacks | None = None,
) -> Summary:
    """Train from the folder's last checkpoint, if it has one. `started` is when the command began."""
    recipe = run.recipe
    steps_done = folder.last_intact_checkpoint()
    checkpoint = folder.checkpoints().get(steps_done)
    run = with_stored_tiny(run, folder)
    run = replace(run, earlier_attempt=folder.last_attempt())

    with contextlib.ExitStack() as stack:
        agent = stack.enter_context(open_for_training(run, methods, checkpoint))
        make_source = stack.enter_context(external(agent)) if external else own_rollouts

        # Nothing is written until all that can refuse the run has been tried.
        weight_check = WeightCheck(agent)
        attempt = describe_attempt(agent, methods, steps_done, served=external is not None)
        check_part_digests(folder, attempt.parts)
        warn_of_new_dtype(run, attempt)
        log.info(
            "%s on %s; %s. Writing to %s.",
            shown(recipe.model.name),
            attempt.hardware,
            attempt.layout,
            folder.path,
        )
        if external:
            log_served_tool_format(agent.client)
        else:
            log_tool_formats(agent.harnesses)
        pool = folder.pool() or choose_pool(agent)
        first = method_to_resume(checkpoint, methods) if checkpoint else methods[0]
        state = TrainState(agent, methods, datasets_of(pool, run), make_source, first)
        supersede_if_grader_changed(folder, run)
        if not checkpoint:
            folder.begin(recipe, attempt, pool)

        # The starting model is evaluated before a checkpoint replaces it. A stored result is only read.
        evaluator = Evaluator(agent, folder)
        before = evaluator.held_out("before")
        ood_before = evaluator.out_of_domain("before")
        if checkpoint:
            score_checkpoints(agent, folder, attempt)
            restore_checkpoint(checkpoint, state)
            folder.begin(recipe, attempt, pool)  # only now, as this sets aside the logs of later steps
            log.info("Resuming after step %d.", steps_done)
        folder.write_agent_file(describe_agent(agent))
        if recipe.model.name == TINY:  # the cache may be emptied, and another grader would make another
            folder.save_start_model(Path(agent.policy.settings.name))

        with exporting(recipe, folder, steps_done) as export:
            callbacks = (make_callbacks or RunCallbacks)(agent, folder, weight_check, export, on_step)
            with callbacks.checkpoint_on_stop(state):
                train_loop(state, range(steps_done + 1, recipe.steps + 1), callbacks)
        state.close()
        if not weight_check.has_moved:
            log.warning(
                "No step changed a weight. The result is the starting model; ask `sapwood doctor` why."
            )

        model_step = go_back_to_the_best(agent, folder)
        after = evaluator.held_out("after")
        ood_after = evaluator.out_of_domain("after")
        summary = Summary(
            steps=recipe.steps,
            seconds=time.monotonic() - started,
            before=before,
            after=after,
            model=str(folder.model),
            out=str(folder.path),
            ood_before=ood_before,
            ood_after=ood_after,
            model_step=model_step,
        )
        summary = _save_model(agent, folder, summary)
        summary = replace(summary, seconds=time.monotonic() - started)
        folder.finish(summary)
        return summary


def _save_model(agent: LocalAgent, folder: RunFolder, summary: Summary) -> Summary:
    # Saving merges any adapters for good, so samplers elsewhere must get theirs first.
    agent.sampler.sync_weights()
    roles = agent.role_policies.saved(agent.run.roles)
    step = summary.step_of_model
    write_outputs(folder, folder, agent.run.recipe, agent.policy, roles, step, summary)
    return folder.located(summary)
