"""The training loop. Every method runs on it, and it never asks which one."""

import random
import time

from sapwood.core.digest import derive_seed
from sapwood.core.metrics import Metrics
from sapwood.train.groups import is_lost, trainable_groups
from sapwood.train.metrics import UpdateResult, step_metrics
from sapwood.train.recorder import Recorder
from sapwood.train.state import TrainState


def train_loop(state: TrainState, steps: range, recorder: Recorder) -> None:
    """Take `steps`. `state` holds all that they change, and `recorder` logs them and saves checkpoints."""
    for step in steps:
        # A new stage brings its own method, new optimisers, and any reference model or critic.
        with recorder.uninterrupted():
            state.enter_stage_of(step)
        method = state.method

        # Roll out. The method's plan chooses tasks, and the policy samples a group of episodes for each
        # (rollout/runner.py). The environment scores every episode as it ends.
        batch = state.collect_rollouts(step)

        # From here on the weights change, so Ctrl-C waits until there is a whole step to save.
        with recorder.uninterrupted():
            started = time.perf_counter()
            rng = random.Random(derive_seed(method.stage.recipe.seed, "learn", step))
            metrics: Metrics = {}

            # Scores. An episode that an outage left unscored is in neither the baseline nor the loss.
            groups = trainable_groups(batch.groups, method.settings, rng)

            # Advantages, by the method's estimator (such as methods/grpo.py), with a critic's values if any.
            estimates = state.learner.estimate(groups)
            credited = method.advantages(groups, estimates, metrics)

            # Update any critic, then the policy by the method's loss (such as algorithms/losses.py), and
            # then by any supervised objective.
            metrics |= state.learner.update_estimators(credited, estimates)
            stats = state.learner.update_policy(credited, step, rng)
            lost = is_lost(batch.episodes, credited, stats, method)
            if not lost:
                metrics |= state.learner.update_supervised(batch.episodes, step, rng)
            state.finish_step(step, lost=lost)

            # Log, and save a checkpoint (train/checkpoints.py).
            update = UpdateResult(
                step=step,
                stage=method.stage,
                credited=credited,
                stats=stats,
                lr=state.learner.learning_rate(step),
                lost=lost,
                seconds=time.perf_counter() - started,
            )
            metrics = step_metrics(batch, update, metrics) | recorder.evaluate_if_due(step)
            recorder.log_step(batch, update, metrics)
            recorder.checkpoint_if_due(state, step)

        recorder.report(batch, update, metrics)
