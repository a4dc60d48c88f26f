"""Opens the models of a training run: the policy, a judge of rewards, and the extras of its methods."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from sapwood.algorithms.method import Method
from sapwood.chat.models import ChatModel
from sapwood.config.algorithm_table import model_options
from sapwood.config.models import ModelSettings
from sapwood.core.errors import InputError
from sapwood.envs.options import open_model
from sapwood.learn.frozen import FrozenScorer
from sapwood.model.policy import load_policy
from sapwood.runtime.context import RunContext
from sapwood.runtime.local_agent import LocalAgent
from sapwood.runtime.models import local_helper
from sapwood.runtime.number_type import without_int16
from sapwood.runtime.placement import placed_agent
from sapwood.runtime.tiny_cache import starting_model


@contextlib.contextmanager
def open_for_training(
    run: RunContext, methods: Sequence[Method], checkpoint: Path | None = None
) -> Iterator[LocalAgent]:
    """Yield the agent to train. Every stage's models open first, so that a wrong name costs no steps."""
    with contextlib.closing(RunModels(run, methods)) as models:
        for method in methods:
            judge = method.stage.recipe.reward.judge
            if judge:
                method.shaper.judge = models.chat(judge)
            for piece in method.pieces.values():
                piece.open_extras(models)

        has_critic = any(method.critics for method in methods)
        with placed_agent(run, trains=True, has_critic=has_critic, checkpoint=checkpoint) as agent:
            for scorer in models.scorers.values():
                for policy in (agent.policy, *agent.role_policies.trained.values()):
                    scorer.check_can_score(policy, run.recipe.harness.max_context_tokens)
            yield agent


class RunModels:
    """The `Models` that extras are given. Stages that ask for the same model share it."""

    def __init__(self, run: RunContext, methods: Sequence[Method]) -> None:
        self.scorers: dict[str, FrozenScorer] = {}
        self._run = run
        self._keys_by_model = {
            name: f"algorithm.{key}"
            for method in methods
            for key, name in model_options(method.settings).items()
        }
        self._chat_models: dict[ModelSettings, ChatModel] = {}

    def frozen(self, name: str) -> FrozenScorer:
        if name not in self.scorers:
            recipe = self._run.recipe
            settings = without_int16(recipe.model).with_name(name)
            try:
                model = load_policy(starting_model(self._run, settings), frozen=True)
            except InputError as error:
                # The loader takes every model for the recipe's own.
                key = self._keys_by_model.get(name, "a frozen model")
                raise InputError(str(error).replace("model.name", key), error.part) from error
            self.scorers[name] = FrozenScorer(model, recipe.learner, recipe.rollout.temperature)
        return self.scorers[name]

    def starting_model(self) -> ChatModel:
        return self.chat(starting_model(self._run, without_int16(self._run.recipe.model)))

    def chat(self, settings: ModelSettings) -> ChatModel:
        if settings not in self._chat_models:
            load_local = functools.partial(local_helper, commits=self._run.commits)
            self._chat_models[settings] = open_model("judge", settings, load_local)
            self._run.wait(self._chat_models[settings].prepare())
        return self._chat_models[settings]

    def close(self) -> None:
        for model in self._chat_models.values():
            self._run.wait(model.close())
