"""A harness in which a user's function plays the episode, and calls the model through the proxy."""

import asyncio
import functools
import traceback
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from sapwood.chat.calls import BadCall, HermesFormat
from sapwood.chat.openai_format import openai_messages
from sapwood.core.digest import digest
from sapwood.core.env import Action, Step, ToolCall
from sapwood.core.episode import Ending, Score
from sapwood.core.errors import InputError
from sapwood.core.message import Message, images_in
from sapwood.core.user_code import describe_error
from sapwood.envs.live import EpisodeEnv, Outage
from sapwood.harness.env_control import step_env, turn_weight
from sapwood.harness.harness import Harness
from sapwood.harness.trace import Trace
from sapwood.proxy.codec import MessageCodec
from sapwood.proxy.function import HarnessFunction
from sapwood.proxy.recorder import RequestRecorder


class EnvHandle:
    """One episode's environment, as `harness.function` sees it. It has already been reset."""

    def __init__(self, harness: Harness, env: EpisodeEnv, opening: Sequence[Message], trace: Trace) -> None:
        self._harness = harness
        self._env = env
        self._trace = trace
        self._format = HermesFormat(harness.prompt.tools)
        self.messages = openai_messages(harness.first_messages(opening), harness.prompt.call_format)
        self.tools = self._format.schemas()
        self.done = False
        self._has_images = bool(images_in(opening))
        self._lock = asyncio.Lock()
        self._outage: Outage | None = None  # kept here, as agent libraries catch what their tools raise

    async def step(self, reply: str) -> str:
        """Act on a reply as the built-in harness would, and return the observation."""
        return await self._act(self._harness.parse_reply(reply))

    async def call(self, name: str, /, **arguments: Any) -> str:
        """Call one of the environment's tools, and return the observation."""
        # Writing the call and parsing it again checks it as a model's call is checked.
        text = self._format.write(ToolCall(name, arguments))
        parsed = self._format.parse(text)
        if isinstance(parsed, BadCall):
            return await self._act(parsed)
        return await self._act(Action(text, parsed, with_reasoning=text))

    async def _act(self, action: Action | BadCall) -> str:
        # Libraries make all of a reply's calls at once, and one of them may end the episode.
        async with self._lock:
            if self.done:
                return ""
            try:
                step = await step_env(self._env, action)
                observation = self._harness.observation_messages(action, step.observation, step.images)
            except Outage as outage:
                self._outage = outage
                raise
            self._trace.last_observation = observation
            self.done = step.done
            if step.images:
                self._has_images = True
            self._update_last_turn(action, step)
            return "\n".join(message.text for message in observation)

    def _update_last_turn(self, action: Action | BadCall, step: Step) -> None:
        """Add the step's outcome to the last turn, which may have made several calls."""
        turns = self._trace.turns
        if not turns:
            return
        turn = turns[-1]
        if isinstance(action, BadCall):
            turns[-1] = replace(turn, status="malformed", malformation=action.kind)
            return
        shaping: Counter[str] = Counter(turn.shaping)
        shaping.update(step.shaping)
        status = step.status if turn.status == "ok" else turn.status
        weight = turn.weight * turn_weight(step)
        turns[-1] = replace(turn, status=status, shaping=dict(shaping), weight=weight)


@dataclass(frozen=True)
class FunctionHarness(Harness):
    """A harness that leaves the agent loop to `harness.function`, and records its requests as turns."""

    function: HarnessFunction

    async def play(self, env: EpisodeEnv, trace: Trace) -> Ending:
        name = self.function.name
        opening = await env.reset(trace.seed)
        handle = EnvHandle(self, env, opening, trace)
        recorder = RequestRecorder(self._codec, trace)
        result = None
        crash = None
        with self.function.server.client_for(recorder) as client:
            try:
                result = await self.function(client=client, env=handle, task=env.task)
            except Exception as error:
                stack = "".join(traceback.format_exception(error))
                crash = Outage("harness", f"{name} raised {describe_error(error)}", stack)

        if handle._has_images:
            raise InputError(
                "harness.function is given no images. Leave it out for this environment.", "harness"
            )
        if handle._outage:
            raise handle._outage
        # The client raises when a request runs into a limit, but that is an ending, and is scored.
        if not recorder.limit:
            if crash:
                raise crash
            if not trace.turns:
                raise Outage("harness", f"{name} never asked the model; use the client that it is given")

        if isinstance(result, str):
            await handle.step(result)
        elif result is not None:
            trace.score = self._returned_score(result, env)
        return recorder.ending

    @property
    def digest(self) -> str:
        return digest(super().digest, self.function.digest)

    @functools.cached_property
    def _codec(self) -> MessageCodec:
        return MessageCodec(self.token_client)

    def _returned_score(self, result: object, env: EpisodeEnv) -> Score:
        name = self.function.name
        if "env" in self.function.reads:
            raise Outage("harness", f"{name} takes env, whose verifier scores it; return text or None")
        return env.checked_score(result, name)
