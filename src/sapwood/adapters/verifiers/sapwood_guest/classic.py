"""The interface of `verifiers` up to 0.3: a module whose `load_environment` gives a data set and a rubric."""

import contextlib
import importlib
import logging
from collections.abc import AsyncIterator
from contextvars import ContextVar
from typing import Any

import verifiers as vf
from openai.types.chat import ChatCompletion

from .wire import EnvFailure, EpisodeScore, GuestRequest, Json, Model, UnsupportedEnv, completion

_reward_errors: ContextVar[list[str]] = ContextVar("reward_errors")


class _RewardErrorHandler(logging.Handler):
    """Collects errors of reward functions, which the package scores as 0 and reports only in its log."""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if message.startswith("Error calling reward function"):
            _reward_errors.get([]).append(message)


class _RelayClient(vf.OpenAIChatCompletionsClient):
    """A client of the package's that calls a `Model` in the place of an API."""

    async def get_native_response(
        self, prompt: list[Json], model: str, sampling_args: Json, tools: list[Json] | None = None, **_: Any
    ) -> ChatCompletion:
        message = await self.client(prompt, tools or [])
        if message is None:
            raise vf.OverlongPromptError  # which ends a rollout, and has it scored
        return ChatCompletion.model_validate(completion(message))

    async def raise_from_native_response(self, response: ChatCompletion) -> None:
        """Raise nothing, so that an empty reply is scored like any other."""

    async def from_native_response(self, response: ChatCompletion) -> Any:
        parsed = await super().from_native_response(response)
        parsed.message.content = parsed.message.content or ""  # and not None, on which a rubric may fail
        return parsed


class ClassicEnv:
    """A `GuestEnv` whose tasks are the rows of its training set, and then those of its evaluation set."""

    reads_reasoning = True  # its parsers look for the tags

    def __init__(self, request: GuestRequest) -> None:
        if not hasattr(importlib.import_module(request.module), "load_environment"):
            raise UnsupportedEnv(
                f"it has no load_environment. A taskset needs verifiers 0.4, and this is {vf.__version__}"
            )
        env = vf.load_environment(request.id, **request.config)
        self._env = env
        if env.requires_group_rollouts:
            raise UnsupportedEnv("its rubric scores whole groups, which is not supported")
        training = _first_rows(env.build_dataset(), request.size)
        held_out = _first_rows(env.build_eval_dataset(), request.size)
        self._rows = training + held_out
        self.held_out = len(held_out)
        self.tasks = [{key: value for key, value in row.items() if key != "example_id"} for row in self._rows]
        functions = zip(env.rubric._get_reward_func_names(), env.rubric._get_reward_weights(), strict=False)
        self._weights = dict(functions)

    async def play(self, task: int, model: Model) -> EpisodeScore | EnvFailure:
        errors: list[str] = []
        _reward_errors.set(errors)
        output = await self._env.run_rollout(self._rows[task], _RelayClient(model), "policy", {})
        if output["error"]:
            return EnvFailure(output["error_chain"])
        # A function without weight is only a metric, so its error does not spoil the reward.
        metrics = [f"function {name}:" for name, weight in self._weights.items() if not weight]
        for error in errors:
            if not any(metric in error for metric in metrics):
                return EnvFailure(error, in_scoring=True)
        parts = {name: value for name, value in output["metrics"].items() if self._weights.get(name, 0) > 0}
        return EpisodeScore(output["reward"], parts)


def _first_rows(dataset: Any, count: int | None) -> list[Json]:
    if dataset is None:
        return []
    return list(dataset.select(range(len(dataset))[:count]))


@contextlib.asynccontextmanager
async def open_env(request: GuestRequest) -> AsyncIterator[ClassicEnv]:
    """Load the environment. The package itself tears it down when the process exits."""
    env = ClassicEnv(request)
    logging.getLogger("verifiers").addHandler(_RewardErrorHandler())
    yield env
