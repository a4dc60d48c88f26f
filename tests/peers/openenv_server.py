"""OpenEnv's own template, and three more environments, in one server on loopback. It prints its port."""

import contextlib
import io
import socket
import sys
from typing import Literal

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.cli.__main__ import app as openenv_command
from openenv.core import Action, Environment, MCPEnvironment, Observation, State, create_app
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Stride(Action):
    """Walk along the line."""

    side: Literal["left", "right"]
    steps: int = 1


class Position(Observation):
    at: int
    goal: int


class Line(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def list_splits(self):
        return ["train", "test"]

    def num_tasks(self, split):
        return {"train": 4, "test": 2}[split]

    def reset(self, split="train", index=0, goal=None):
        self.at, self.goal = 0, goal or index + {"train": 1, "test": 11}[split]
        return Position(at=0, goal=self.goal, metadata={"hint": "secret"})

    def step(self, action):
        if action.steps > 99:
            raise OSError("the floor gave way")
        self.at += action.steps if action.side == "right" else -action.steps
        return Position(
            at=self.at, goal=self.goal, done=self.at == self.goal, reward=2 if self.at == self.goal else -0.5
        )


class Safe(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("safe")
        super().__init__(tools)
        self.is_open = False

        @tools.tool
        def dial(number: int) -> str:
            """Try a number."""
            self.is_open = 12 // number == 4
            return "Open." if self.is_open else "Shut."

    def reset(self, seed=None):
        return Observation(metadata={"task": "Open the safe."})

    def _step_impl(self, action, **_):
        raise ValueError("only tools")

    async def step_async(self, action, **_):
        seen = await super().step_async(action)
        seen.done = seen.reward = self.is_open
        return seen


if __name__ == "__main__":
    with contextlib.redirect_stdout(io.StringIO()):
        openenv_command(["init", "echo"], standalone_mode=False)
    sys.path.insert(0, ".")
    from echo.server.app import app as echo

    server = FastAPI()
    server.mount("/echo", echo)
    server.mount("/line", create_app(Line, Stride, Position, env_name="line", max_concurrent_envs=8))
    server.mount("/safe", create_app(Safe, CallToolAction, CallToolObservation, max_concurrent_envs=8))
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(server, log_level="critical")).run([listener])
