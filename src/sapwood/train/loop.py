"""The training loop."""

import logging
import time

from sapwood.model.policy import Policy, load_policy
from sapwood.recipes.settings import TINY
from sapwood.runs.atomic import replacing
from sapwood.runs.folder import RunFolder
from sapwood.runs.records import Summary
from sapwood.train.checkpoints import restore_checkpoint, save_checkpoint
from sapwood.train.evaluation import evaluate
from sapwood.train.guards import Guards, NothingScored
from sapwood.train.interrupts import Interrupts
from sapwood.train.metrics import step_metrics
from sapwood.train.progress import OnStep, StepReport
from sapwood.train.provenance import describe_attempt
from sapwood.train.resume import check_parts
from sapwood.train.stage import Stage
from sapwood.train.trainer import Trainer
from sapwood.train.warm_start import tiny_model

log = logging.getLogger(__name__)


def run(stage: Stage, folder: RunFolder, on_step: OnStep | None, started: float) -> Summary:
    recipe, done = stage.recipe, max(folder.checkpoints(), default=0)
    trainer = Trainer(stage, starting_policy(stage))
    attempt = describe_attempt(stage, trainer.agent, done)
    check_parts(folder, attempt.parts)
    log.info("%s on %s; %s. Writing to %s.", recipe.model.name, attempt.hardware, attempt.layout, folder.path)
    if done:
        before = evaluate("before", stage, trainer.agent, folder)
        restore_checkpoint(folder.checkpoints()[done], trainer.learner)
        log.info("Resuming after step %d.", done)
    folder.begin(recipe, attempt)
    if not done:
        before = evaluate("before", stage, trainer.agent, folder)

    def checkpoint() -> None:
        if done and done not in folder.checkpoints():
            with folder.new_checkpoint(done, recipe.checkpoint.keep) as draft:
                save_checkpoint(draft, trainer.learner, done)

    guards, interrupts = Guards(), Interrupts()
    try:
        for step in range(done + 1, recipe.steps + 1):
            batch = trainer.sample(step)
            with interrupts.deferred():
                metrics = step_metrics(batch, trainer.learn(batch))
                folder.log_step(step, batch.episodes, metrics)
                if any(episode.score for episode in batch.episodes):
                    done = step  # else it changed nothing, and a resumed run will do it again
                if step % recipe.checkpoint.every == 0 or step == recipe.steps:
                    checkpoint()
            guards.check(batch.episodes, metrics)
            if on_step:
                on_step(StepReport(step, recipe.steps, metrics))
    except (KeyboardInterrupt, NothingScored):
        if not interrupts.torn:
            checkpoint()
        raise

    after = evaluate("after", stage, trainer.agent, folder)
    with replacing(folder.model) as draft:
        trainer.agent.policy.export(draft)
    seconds = time.monotonic() - started
    summary = Summary(recipe.steps, seconds, before, after, str(folder.model), str(folder.path))
    folder.finish(summary)
    return summary


def starting_policy(stage: Stage) -> Policy:
    settings = stage.recipe.model
    if settings.name == TINY:
        settings = settings.model_copy(update={"name": str(tiny_model(stage))})
    return load_policy(settings, stage.recipe.seed)
