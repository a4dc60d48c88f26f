"""The training loop."""

import logging
import time

from sapwood.runs.atomic import replacing
from sapwood.runs.folder import RunFolder
from sapwood.runs.records import Summary
from sapwood.train.checkpoints import restore_checkpoint, save_checkpoint
from sapwood.train.evaluator import Evaluator
from sapwood.train.guards import Guards, NothingScored, is_lost
from sapwood.train.interrupts import Interrupts
from sapwood.train.metrics import step_metrics
from sapwood.train.progress import OnStep, StepReport
from sapwood.train.provenance import describe_attempt
from sapwood.train.resume import check_parts
from sapwood.train.venue import Venue
from sapwood.train.trainer import Trainer
from sapwood.train.warm_start import starting_policy

log = logging.getLogger(__name__)


def run(venue: Venue, folder: RunFolder, on_step: OnStep | None, started: float) -> Summary:
    recipe, done = venue.recipe, max(folder.checkpoints(), default=0)
    trainer = Trainer(venue, starting_policy(venue, recipe.model))
    evaluator = Evaluator(venue, trainer.agent, folder)
    attempt = describe_attempt(venue, trainer.agent, done)
    check_parts(folder, attempt.parts)
    log.info("%s on %s; %s. Writing to %s.", recipe.model.name, attempt.hardware, attempt.layout, folder.path)
    if not done:
        folder.begin(recipe, attempt)
    before, ood_before = evaluator.held_out("before"), evaluator.out_of_domain("before")
    if done:
        restore_checkpoint(folder.checkpoints()[done], trainer.learner)
        folder.begin(recipe, attempt)
        log.info("Resuming after step %d.", done)

    def checkpoint() -> None:
        if done and done not in folder.checkpoints():
            with folder.new_checkpoint(done, recipe.checkpoint.keep) as draft:
                save_checkpoint(draft, trainer.learner, done)

    guards, interrupts = Guards(recipe.env), Interrupts()
    try:
        for step in range(done + 1, recipe.steps + 1):
            batch = trainer.sample(step)
            with interrupts.deferred():
                metrics = step_metrics(batch, trainer.learn(batch)) | evaluator.track(step)
                folder.log_step(step, batch.episodes, metrics)
                if not is_lost(metrics):
                    done = step  # else a resumed run will do it again
                if step % recipe.checkpoint.every == 0 or step == recipe.steps:
                    checkpoint()
            guards.check(batch.episodes, metrics)
            if on_step:
                on_step(StepReport(step, recipe.steps, metrics))
        if done < recipe.steps:
            raise NothingScored(batch.episodes, "of the last step")
    except (KeyboardInterrupt, NothingScored):
        if not interrupts.torn:
            checkpoint()
        raise

    after, ood_after = evaluator.held_out("after"), evaluator.out_of_domain("after")
    with replacing(folder.model) as draft:
        trainer.agent.policy.export(draft)
    seconds = time.monotonic() - started
    summary = Summary(
        recipe.steps, seconds, before, after, str(folder.model), str(folder.path), ood_before, ood_after
    )
    folder.finish(summary)
    return summary
