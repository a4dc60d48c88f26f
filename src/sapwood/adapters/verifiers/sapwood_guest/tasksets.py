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
from .wire import MAX_LINE_BYTES, Fault, Job, Json, Model, Unfit, Verdict, completion, described

ENDLESS_TASKS = 1000
_HARNESS = "sapwood_harness"  # the package finds one by the name of its module
sys.modules[_HARNESS] = harness


class Tasksets:
    reads_reasoning = False
    held_out = 0

    def __init__(self, job: Job) -> None:
        config = _configured(job)
        seats = agent_config_fields(config)
        if len(ours := [name for name, seat in seats.items() if seat.client is None]) != 1:
            raise Unfit(
                f"exactly one of its agents ({', '.join(seats)}) must be the model in training. "
                "Give each other one a model, and a client with type=eval and a base_url, in env.config.AGENT"
            )
        self._seat = ours[0]
        if vf.default_harness_id(job.id) == job.id and not seats[self._seat].harness:
            raise Unfit(
                "it brings its own harness, which is not supported. "
                f"For a plain chat in its place, give env.config.{self._seat}.harness the id null"
            )
        self.env = vf.load_environment(config.model_copy(update={n: _seated(n, s) for n, s in seats.items()}))
        size = job.size or (None if self.env.taskset.bounded else ENDLESS_TASKS)
        self._tasks = list(itertools.islice(self.env.taskset, size))
        self.tasks = [
            t.data.model_dump(mode="json", exclude={"idx"}, exclude_defaults=True) for t in self._tasks
        ]
        if self._tasks and _uses_runtime(self._tasks[0]) and seats[self._seat].runtime.type != "subprocess":
            raise Unfit(
                "its tasks run programs, perhaps the model's, and would do so with your rights, outside "
                f"the sandbox. To allow that, set env.config.{self._seat}.runtime.type=subprocess"
            )
        self.client: Any = None
        self._models: dict[str, Model] = {}

    async def play(self, task: int, model: Model) -> Verdict | Fault:
        self._models[name := secrets.token_hex(16)] = model
        try:
            episode = await self.env.run_episode(self._tasks[task], vf.ModelContext(name, self.client))
        finally:
            del self._models[name]
        if not episode.ok:
            error = [*episode.errors, *(e for trace in episode.traces for e in trace.errors)][0]
            return Fault(f"{error.type}: {error.message}", in_scoring=" scoring" in error.message)
        if len(traces := [trace for trace in episode.traces if trace.agent.name == self._seat]) != 1:
            return Fault(f"it runs the model {len(traces)} times in an episode, which is not supported")
        if None in (rewards := traces[0].rewards).values() or traces[0].is_timeout:
            return Fault(f"it gave no score ({traces[0].stop_condition})", in_scoring=True)
        return Verdict(traces[0].reward, {name: one.score for name, one in rewards.items() if one.weight > 0})

    async def complete(self, request: web.Request) -> web.Response:
        """The endpoint to which the package sends a call, once its hooks have passed it."""
        body = await request.json()
        model = self._models.get(body["model"])
        if model and (message := await model(body["messages"], body.get("tools", []))):
            return web.json_response(completion(message))
        return web.json_response({"error": {"message": harness.STOPPED}}, status=400)


@contextlib.asynccontextmanager
async def opened(job: Job) -> AsyncIterator[Tasksets]:
    loaded, app = Tasksets(job), web.Application(client_max_size=MAX_LINE_BYTES)
    app.router.add_post("/chat/completions", loaded.complete)
    await (runner := web.AppRunner(app, shutdown_timeout=1)).setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        loaded.client = vf.EvalClientConfig(base_url=url, api_key_var="SAPWOOD_NO_KEY")
        async with loaded.env.serving():
            yield loaded
    finally:
        await runner.cleanup()


def _configured(job: Job) -> Any:
    config: Json = job.config | {"taskset": job.config.get("taskset", {}) | {"id": job.id}}
    try:
        return vf.resolve_env_config(config)
    except (AttributeError, ImportError, TypeError) as error:
        raise Unfit(
            f"it is no taskset that loads ({described(error)}). "
            "If it has load_environment, it needs verifiers 0.3"
        ) from None
    except ValidationError as error:
        problem = error.errors()[0]
        raise Unfit(f"{'.'.join(map(str, ('env.config', *problem['loc'])))}: {problem['msg']}") from None


def _seated(name: str, seat: Any) -> Any:
    """With our harness, and on this machine: by default the package would rent a sandbox."""
    if seat.harness and seat.harness.id != "null":
        raise Unfit(f"its {name} needs the harness {seat.harness.id}, and only a plain chat is supported")
    if seat.runtime not in (vf.AgentConfig().runtime, vf.SubprocessConfig()):
        raise Unfit(f"its {name} needs a {seat.runtime.type} runtime, and only subprocess is supported")
    return seat.model_copy(
        update={"harness": vf.HarnessConfig(id=_HARNESS), "runtime": vf.SubprocessConfig()}
    )


def _uses_runtime(task: Any) -> bool:
    hooks = [*task.hooks("reward"), *task.hooks("metric")]
    hooks += [
        getattr(task, n) for n in ("setup", "finalize") if getattr(type(task), n) is not getattr(vf.Task, n)
    ]
    has_tools_there = any(getattr(one.config, "colocated", False) for one in task.toolsets(task.config))
    return has_tools_there or any("runtime" in inspect.signature(hook).parameters for hook in hooks)
