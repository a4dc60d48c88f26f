"""The interface of `verifiers` up to 0.3: a module whose `load_environment` gives a data set and a rubric."""

import contextlib
import importlib
import logging
from collections.abc import AsyncIterator
from contextvars import ContextVar
from typing import Any

import verifiers as vf
from openai.types.chat import ChatCompletion

from .wire import Fault, Job, Json, Model, Unfit, Verdict, completion

_failures: ContextVar[list[str]] = ContextVar("failures")


class _Failures(logging.Handler):
    """The package scores a reward function that raises as 0, and only its log tells."""

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()).startswith("Error calling reward function"):
            _failures.get([]).append(message)


class _Client(vf.OpenAIChatCompletionsClient):
    async def get_native_response(
        self, prompt: list[Json], model: str, sampling_args: Json, tools: list[Json] | None = None, **_: Any
    ) -> ChatCompletion:
        if (message := await self.client(prompt, tools or [])) is None:
            raise vf.OverlongPromptError  # which ends a rollout, and has it scored
        return ChatCompletion.model_validate(completion(message))

    async def raise_from_native_response(self, response: ChatCompletion) -> None:
        """An empty reply is scored like any other."""

    async def from_native_response(self, response: ChatCompletion) -> Any:
        parsed = await super().from_native_response(response)
        parsed.message.content = parsed.message.content or ""  # and not None, on which a rubric may fail
        return parsed


class Classic:
    reads_reasoning = True  # its parsers look for the tags

    def __init__(self, job: Job) -> None:
        if not hasattr(importlib.import_module(job.module), "load_environment"):
            raise Unfit(
                f"it has no load_environment. A taskset needs verifiers 0.4, and this is {vf.__version__}"
            )
        self._env = env = vf.load_environment(job.id, **job.config)
        if env.requires_group_rollouts:
            raise Unfit("its rubric scores whole groups, which is not supported")
        training, held_out = (
            [] if rows is None else list(rows.select(range(len(rows))[: job.size]))
            for rows in (env.build_dataset(), env.build_eval_dataset())
        )
        self._rows, self.held_out = [*training, *held_out], len(held_out)
        self.tasks = [{key: value for key, value in row.items() if key != "example_id"} for row in self._rows]
        functions = zip(env.rubric._get_reward_func_names(), env.rubric._get_reward_weights(), strict=False)
        self._weights = dict(functions)

    async def play(self, task: int, model: Model) -> Verdict | Fault:
        _failures.set(failures := list[str]())
        output = await self._env.run_rollout(self._rows[task], _Client(model), "policy", {})
        if output["error"]:
            return Fault(output["error_chain"])
        metrics = [f"function {name}:" for name, weight in self._weights.items() if not weight]
        if counted := [failure for failure in failures if not any(name in failure for name in metrics)]:
            return Fault(counted[0], in_scoring=True)
        parts = {name: value for name, value in output["metrics"].items() if self._weights.get(name, 0) > 0}
        return Verdict(output["reward"], parts)


@contextlib.asynccontextmanager
async def opened(job: Job) -> AsyncIterator[Classic]:
    """The package tears an environment down when the process exits."""
    env = Classic(job)
    logging.getLogger("verifiers").addHandler(_Failures())
    yield env
