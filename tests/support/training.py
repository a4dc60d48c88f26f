"""One step of the training loop at a time, and pieces called on their own."""

import functools
import inspect
from types import SimpleNamespace

from sapwood.algorithms.method import Method
from sapwood.config.algorithm_table import chosen_keys, default_table
from sapwood.config.pieces import annotated_options
from sapwood.config.registry import builtin
from sapwood.config.stages import stages_of
from sapwood.rollout.task_order import group_by_id
from sapwood.train.callbacks import LoopCallbacks
from sapwood.train.loop import train_loop
from sapwood.train.state import TrainState

# The presets that run with no further key.
COMPLETE_PRESETS = [
    name for name in sorted(builtin().presets) if chosen_keys({"name": name}) <= default_table(name).keys()
]


def state_of(agent):
    """The state of the recipe's last stage."""
    run = agent.run
    return TrainState(agent, [Method(stages_of(run.recipe)[-1])], run.datasets("train"))


def learn_from(state, batch, step=1):
    """Takes a step on these rollouts, and returns its `UpdateResult`."""
    updates = []

    async def collect(step, version):
        return batch

    callbacks = LoopCallbacks()
    callbacks.log_step = lambda batch, update, metrics: updates.append(update)
    state.source = SimpleNamespace(collect=collect)
    train_loop(state, range(step, step + 1), callbacks)
    return updates[0]


def with_keys(function, **given):
    """Binds a piece's parameters and options to `given`, and the rest to the defaults of `[algorithm]`."""
    offered = default_table("grpo") | {"metrics": {}, "channel_weights": {"": {}}} | given
    options = annotated_options(function)
    if options:
        offered["options"] = options(**{key: offered[key] for key in options.model_fields})
    names = list(inspect.signature(function).parameters)[1:]
    return functools.partial(function, **{name: offered[name] for name in names if name in offered})


def credit(estimator, episodes, **given):
    """Calls an advantage estimator, given as a function or by its name."""
    if isinstance(estimator, str):
        estimator = builtin().pieces["credit"][estimator]
    return list(with_keys(estimator, **given)(group_by_id(episodes)))
