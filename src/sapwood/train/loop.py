"""The training loop. Every method runs on it, and it never asks which one."""

import random
import time

from sapwood.core.digest import derive_seed
from sapwood.core.metrics import Metrics
from sapwood.train.callbacks import LoopCallbacks
from sapwood.train.metrics import UpdateResult, step_metrics
from sapwood.train.state import TrainState
from sapwood.train.trainable import has_too_few_scores, trainable_groups


def train_loop(state: TrainState, steps: range, callbacks: LoopCallbacks) -> None:
    """Take `steps`. `state` holds all that they change, and `callbacks` log them and save checkpoints."""
    for step in steps:
        # A new stage brings its own method, new optimisers, and any reference model or critic.
        with callbacks.uninterrupted():
            state.enter_stage_of(step)
        method = state.method

        # Roll out. The method's plan chooses tasks, and the policy samples a group of episodes for each
        # (rollout/runner.py, model/token_sampling.py). The environment scores every episode as it ends.
        batch = state.collect_rollouts(step)

        # From here on the weights change, so Ctrl-C waits until there is a whole step to save.
        with callbacks.uninterrupted():
            started = time.perf_counter()
            rng = random.Random(derive_seed(method.stage.recipe.seed, "learn", step))
            method_metrics: Metrics = {}

            # Scores. An episode that an outage left unscored is in neither the baseline nor the loss.
            groups = trainable_groups(batch.groups, method.settings, rng)

            # Advantages, by the method's own rule (such as methods/grpo.py), from a critic's values if any.
            values = state.learner.predict_values(groups)
            credited = method.advantages(groups, values, method_metrics)

            # Update any critic, then the policy by the method's loss (such as algorithms/losses.py, which
            # learn/learner.py applies), and then by any supervised objective.
            method_metrics |= state.learner.update_critics(credited, values)
            stats = state.learner.update_policy(credited, step, rng)
            # If an outage left too few scores to learn from, the step must change nothing else either.
            too_few_scores = has_too_few_scores(batch.episodes, credited, stats, method)
            if not too_few_scores:
                method_metrics |= state.learner.update_supervised(batch.episodes, step, rng)
            state.finish_step(step, is_void=too_few_scores)

            # Log, and save a checkpoint (train/checkpoints.py).
            update = UpdateResult(
                step=step,
                stage=method.stage,
                credited=credited,
                stats=stats,
                lr=state.learner.learning_rate(step),
                too_few_scores=too_few_scores,
                seconds=time.perf_counter() - started,
            )
            metrics = step_metrics(batch, update, method_metrics)
            metrics |= callbacks.evaluate_if_due(step)
            callbacks.log_step(batch, update, metrics)
            callbacks.checkpoint_if_due(state, step)

        callbacks.after_step(batch, update, metrics)
