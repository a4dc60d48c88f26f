"""The training loop."""

import contextlib
import logging
import time
from collections.abc import Sequence
from pathlib import Path

from sapwood.config.settings import TINY
from sapwood.core.errors import RunError
from sapwood.core.metrics import Metrics
from sapwood.eval.evaluator import Evaluator
from sapwood.rollout.outcomes import NothingScored
from sapwood.runs.atomic import replacing
from sapwood.runs.folder import RunFolder
from sapwood.runs.records import Summary
from sapwood.runtime.answers import with_answers
from sapwood.runtime.context import RunContext
from sapwood.runtime.local_agent import LocalAgent
from sapwood.runtime.placement import placed_agent
from sapwood.runtime.tiny_cache import with_stored_tiny
from sapwood.train.algorithm import Algorithm, has_critic
from sapwood.train.checkpoints import restore_checkpoint, save_checkpoint
from sapwood.train.exports import Export, exporting
from sapwood.train.grading import forget_other_graders
from sapwood.train.helpers import helper_models
from sapwood.train.interrupts import Interrupts
from sapwood.train.itinerary import Itinerary
from sapwood.train.metrics import step_metrics
from sapwood.train.monitor import RunMonitor
from sapwood.train.movement import Movement
from sapwood.train.pool import choose_pool, datasets_of
from sapwood.train.progress import OnStep, StepReport
from sapwood.train.provenance import describe_attempt
from sapwood.train.resume import check_parts
from sapwood.train.sources import MakeSource, Outside, own_play
from sapwood.train.trainer import Batch, Lesson

log = logging.getLogger(__name__)


def run_training(
    run: RunContext,
    algorithms: Sequence[Algorithm],
    folder: RunFolder,
    on_step: OnStep | None,
    started: float,
    outside: Outside | None,
) -> Summary:
    done = folder.last_intact_checkpoint()
    run = with_stored_tiny(run, folder)
    with (
        helper_models(algorithms, run),
        placed_agent(
            run, trains=True, has_critic=has_critic(algorithms), checkpoint=folder.checkpoints().get(done)
        ) as agent,
        outside(agent) if outside else contextlib.nullcontext(own_play) as make_source,
    ):
        return _run(agent, algorithms, make_source, folder, done, on_step, started)


def _run(
    agent: LocalAgent,
    algorithms: Sequence[Algorithm],
    make_source: MakeSource,
    folder: RunFolder,
    done: int,
    on_step: OnStep | None,
    started: float,
) -> Summary:
    run = agent.run
    recipe = agent.run.recipe
    movement = Movement(agent)
    evaluator = Evaluator(agent, folder)
    attempt = describe_attempt(agent, algorithms, done, served=make_source is not own_play)
    check_parts(folder, attempt.parts)
    log.info("%s on %s; %s. Writing to %s.", recipe.model.name, attempt.hardware, attempt.layout, folder.path)
    pool = folder.pool() or choose_pool(agent)
    itinerary = Itinerary(algorithms, agent, datasets_of(pool, run), make_source)
    if not done:
        itinerary.trainer_for(1)
    forget_other_graders(folder, run)
    if not done:
        folder.begin(recipe, attempt, pool)
    before = evaluator.held_out("before")
    ood_before = evaluator.out_of_domain("before")
    if done:
        restore_checkpoint(folder.checkpoints()[done], itinerary)
        folder.begin(recipe, attempt, pool)
        log.info("Resuming after step %d.", done)
    if recipe.model.name == TINY:  # the cache may be emptied, and another grader would make another
        folder.save_start_model(Path(agent.policy.settings.name))

    with exporting(recipe, folder, done) as export:
        _take_steps(done, agent, itinerary, evaluator, movement, folder, export, on_step)
    itinerary.leave()
    if not movement.has_moved:
        log.warning("No step changed a weight. The result is the starting model; ask `sapwood doctor` why.")

    after = evaluator.held_out("after")
    ood_after = evaluator.out_of_domain("after")
    agent.sampler.sync_weights()  # while there still are adapters to send
    with replacing(folder.model) as draft:
        agent.policy.export(draft)
        agent.role_policies.export(draft, run.roles)
    seconds = time.monotonic() - started
    summary = Summary(
        recipe.steps, seconds, before, after, str(folder.model), str(folder.path), ood_before, ood_after
    )
    folder.finish(summary)
    return summary


def _take_steps(
    done: int,
    agent: LocalAgent,
    itinerary: Itinerary,
    evaluator: Evaluator,
    movement: Movement,
    folder: RunFolder,
    export: Export,
    on_step: OnStep | None,
) -> None:
    run = agent.run
    recipe = run.recipe
    monitor = RunMonitor(recipe, folder)
    interrupts = Interrupts()

    def checkpoint() -> None:
        if done and itinerary.trainer and done not in folder.checkpoints():
            with folder.new_checkpoint(done, recipe.checkpoint.keep) as draft:
                save_checkpoint(draft, itinerary.trainer, done)

    def take(step: int) -> tuple[Batch, Lesson, Metrics]:
        nonlocal done
        with interrupts.deferred():
            trainer = itinerary.trainer_for(step)
        batch = trainer.sample(step)
        with interrupts.deferred():
            lesson = trainer.learn(batch)
            metrics = step_metrics(batch, lesson)
            metrics |= interrupts.unless_stopping(lambda: evaluator.track(step)) or {}
            folder.log_step(step, with_answers(run, batch.episodes), lesson.credited, metrics)
            done = done if lesson.lost else step
            if step % recipe.checkpoint.every == 0 or step == recipe.steps:
                checkpoint()
        return batch, lesson, metrics

    try:
        for step in range(done + 1, recipe.steps + 1):
            batch, lesson, metrics = take(step)
            export(step, metrics)
            monitor.check(step, batch.episodes, metrics, lost=lesson.lost)
            agent.sampler.check_step(lesson.measures.logprob_gaps)
            movement.check(metrics, is_last=step == recipe.steps)
            if on_step:
                on_step(StepReport(step, recipe.steps, metrics))
        if done < recipe.steps:
            raise NothingScored(batch.episodes, "of the last step")
    except (KeyboardInterrupt, RunError):
        if not interrupts.torn:
            with interrupts.deferred():
                checkpoint()
        raise
