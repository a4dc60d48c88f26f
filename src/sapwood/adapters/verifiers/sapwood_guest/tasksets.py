"""The interface `verifiers.v1`: a taskset, and perhaps an `Env` that plays the user."""

import contextlib
import inspect
import itertools
import secrets
import sys
from collections.abc import AsyncIterator
from typing import Any

import verifiers.v1 as vf
from aiohttp import web
from pydantic import ValidationError
from verifiers.v1.configs.agent import agent_config_fields

from . import harness
from .wire import (
    MAX_LINE_BYTES,
    EnvFailure,
    EpisodeScore,
    GuestRequest,
    Json,
    Model,
    UnsupportedEnv,
    completion,
    describe_error,
)

ENDLESS_TASKS = 1000  # taken from a taskset that has no end
_HARNESS = "sapwood_harness"  # the package finds one by the name of its module
sys.modules[_HARNESS] = harness


class TasksetEnv:
    """A `GuestEnv` in which one agent's model is reached through a local endpoint of ours."""

    reads_reasoning = False
    held_out = 0

    def __init__(self, request: GuestRequest) -> None:
        config = _resolve_config(request)
        agents = agent_config_fields(config)
        without_client = [name for name, agent in agents.items() if agent.client is None]
        if len(without_client) != 1:
            raise UnsupportedEnv(
                f"exactly one of its agents ({', '.join(agents)}) must be the model in training. "
                "Give each other one a model, and a client with type=eval and a base_url, in env.config.AGENT"
            )
        (self._agent_name,) = without_client
        trained = agents[self._agent_name]
        if vf.default_harness_id(request.id) == request.id and not trained.harness:
            raise UnsupportedEnv(
                "it brings its own harness, which is not supported. "
                f"For a plain chat in its place, give env.config.{self._agent_name}.harness the id null"
            )
        local_agents = {name: _with_our_harness(name, agent) for name, agent in agents.items()}
        self.env = vf.load_environment(config.model_copy(update=local_agents))
        size = request.size or (None if self.env.taskset.bounded else ENDLESS_TASKS)
        self._tasks = list(itertools.islice(self.env.taskset, size))
        self.tasks = [
            task.data.model_dump(mode="json", exclude={"idx"}, exclude_defaults=True) for task in self._tasks
        ]
        if self._tasks and _uses_runtime(self._tasks[0]) and trained.runtime.type != "subprocess":
            raise UnsupportedEnv(
                "its tasks run programs, perhaps the model's, and would do so with your rights, outside "
                f"the sandbox. To allow that, set env.config.{self._agent_name}.runtime.type=subprocess"
            )
        self.client: Any = None
        self._models: dict[str, Model] = {}

    async def play(self, task: int, model: Model) -> EpisodeScore | EnvFailure:
        # All episodes share the endpoint, which tells them apart by the model's name.
        model_name = secrets.token_hex(16)
        self._models[model_name] = model
        try:
            episode = await self.env.run_episode(self._tasks[task], vf.ModelContext(model_name, self.client))
        finally:
            del self._models[model_name]
        if not episode.ok:
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            first = errors[0]
            return EnvFailure(f"{first.type}: {first.message}", in_scoring=" scoring" in first.message)
        traces = [trace for trace in episode.traces if trace.agent.name == self._agent_name]
        if len(traces) != 1:
            return EnvFailure(f"it runs the model {len(traces)} times in an episode, which is not supported")
        (trace,) = traces
        if None in trace.rewards.values() or trace.is_timeout:
            return EnvFailure(f"it gave no score ({trace.stop_condition})", in_scoring=True)
        parts = {name: reward.score for name, reward in trace.rewards.items() if reward.weight > 0}
        return EpisodeScore(trace.reward, parts)

    async def complete(self, request: web.Request) -> web.Response:
        """Answer a call of the model, which the package sends here once its hooks have passed it."""
        body = await request.json()
        model = self._models.get(body["model"])
        message = await model(body["messages"], body.get("tools", [])) if model else None
        if message:
            return web.json_response(completion(message))
        return web.json_response({"error": {"message": harness.STOPPED}}, status=400)


@contextlib.asynccontextmanager
async def open_env(request: GuestRequest) -> AsyncIterator[TasksetEnv]:
    """Load the environment, and serve its endpoint on loopback."""
    loaded = TasksetEnv(request)
    app = web.Application(client_max_size=MAX_LINE_BYTES)
    app.router.add_post("/chat/completions", loaded.complete)
    runner = web.AppRunner(app, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        loaded.client = vf.EvalClientConfig(base_url=url, api_key_var="SAPWOOD_NO_KEY")
        async with loaded.env.serving():
            yield loaded
    finally:
        await runner.cleanup()


def _resolve_config(request: GuestRequest) -> Any:
    taskset = request.config.get("taskset", {}) | {"id": request.id}
    config: Json = request.config | {"taskset": taskset}
    try:
        return vf.resolve_env_config(config)
    except (AttributeError, ImportError, TypeError) as error:
        raise UnsupportedEnv(
            f"it is no taskset that loads ({describe_error(error)}). "
            "If it has load_environment, it needs verifiers 0.3"
        ) from None
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, ("env.config", *problem["loc"])))
        raise UnsupportedEnv(f"{key}: {problem['msg']}") from None


def _with_our_harness(name: str, agent: Any) -> Any:
    """Give an agent our harness, and run it on this machine: by default the package rents a sandbox."""
    if agent.harness and agent.harness.id != "null":
        raise UnsupportedEnv(
            f"its {name} needs the harness {agent.harness.id}, and only a plain chat is supported"
        )
    if agent.runtime not in (vf.AgentConfig().runtime, vf.SubprocessConfig()):
        raise UnsupportedEnv(
            f"its {name} needs a {agent.runtime.type} runtime, and only subprocess is supported"
        )
    return agent.model_copy(
        update={"harness": vf.HarnessConfig(id=_HARNESS), "runtime": vf.SubprocessConfig()}
    )


def _uses_runtime(task: Any) -> bool:
    """Return whether one of the task's hooks or tool servers runs programs in the runtime."""
    hooks = [*task.hooks("reward"), *task.hooks("metric")]
    for name in ("setup", "finalize"):
        is_overridden = getattr(type(task), name) is not getattr(vf.Task, name)
        if is_overridden:
            hooks.append(getattr(task, name))
    has_tools_there = any(
        getattr(toolset.config, "colocated", False) for toolset in task.toolsets(task.config)
    )
    return has_tools_there or any("runtime" in inspect.signature(hook).parameters for hook in hooks)
