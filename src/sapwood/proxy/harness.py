"""A harness in which a user's function does the playing."""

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
from sapwood.harness.attempt import carry_out, weight_of
from sapwood.harness.harness import Harness
from sapwood.harness.trace import Trace
from sapwood.proxy.codec import Interpreter
from sapwood.proxy.function import HarnessFunction
from sapwood.proxy.recorder import Dialogue


class EnvHandle:
    """One episode's environment, as `harness.function` sees it. It has been reset."""

    def __init__(self, harness: Harness, env: EpisodeEnv, opening: Sequence[Message], trace: Trace) -> None:
        self._harness, self._env, self._trace = harness, env, trace
        self._format = HermesFormat(harness.prompt.tools)
        self.messages = openai_messages(harness.first_messages(opening), harness.prompt.call_format)
        self.tools = self._format.schemas()
        self.done = False
        self._has_images = bool(images_in(opening))
        self._one_at_a_time = asyncio.Lock()
        self._outage: Outage | None = None  # kept, as agent libraries catch what their tools raise

    async def step(self, reply: str) -> str:
        """Act on a reply as the built-in harness would, and return what the environment says."""
        return await self._act(self._harness.parse_reply(reply))

    async def call(self, name: str, /, **arguments: Any) -> str:
        """Call one of its tools."""
        parsed = self._format.parse(text := self._format.write(ToolCall(name, arguments)))
        return await self._act(
            parsed if isinstance(parsed, BadCall) else Action(text, parsed, with_reasoning=text)
        )

    async def _act(self, action: Action | BadCall) -> str:
        async with self._one_at_a_time:  # libraries make a reply's calls at once, and one may end the episode
            if self.done:
                return ""
            try:
                step = await carry_out(action, self._env)
                self._trace.last_observation = self._harness.observation_messages(
                    action, step.observation, step.images
                )
            except Outage as outage:
                self._outage = outage
                raise
            self.done = step.done
            self._has_images |= bool(step.images)
            self._mark_last_turn(action, step)
            return "\n".join(message.text for message in self._trace.last_observation)

    def _mark_last_turn(self, action: Action | BadCall, step: Step) -> None:
        if not (turns := self._trace.turns):
            return
        if isinstance(action, BadCall):
            turns[-1] = replace(turns[-1], status="malformed", malformation=action.kind)
            return
        shaping: Counter[str] = Counter(turns[-1].shaping)
        shaping.update(step.shaping)
        status = step.status if turns[-1].status == "ok" else turns[-1].status
        weight = turns[-1].weight * weight_of(step)
        turns[-1] = replace(turns[-1], status=status, shaping=dict(shaping), weight=weight)


@dataclass(frozen=True)
class FunctionHarness(Harness):
    function: HarnessFunction

    async def play(self, env: EpisodeEnv, trace: Trace) -> Ending:
        handle = EnvHandle(self, env, await env.reset(trace.seed), trace)
        dialogue = Dialogue(self._interpreter, trace)
        result = None
        fault = None
        with self.function.switchboard.connected(dialogue) as client:
            try:
                result = await self.function(client=client, env=handle, task=env.task)
            except Exception as error:
                summary = f"{self.function.name} raised {describe_error(error)}"
                fault = Outage("harness", summary, "".join(traceback.format_exception(error)))
        if handle._has_images:
            raise InputError(
                "harness.function is given no images. Leave it out for this environment.", "harness"
            )
        # To run into a limit is an ending, and is scored.
        if outage := handle._outage or (None if dialogue.limit else fault):
            raise outage
        if not (trace.turns or dialogue.limit):
            raise Outage(
                "harness", f"{self.function.name} never asked the model; use the client that it is given"
            )
        if isinstance(result, str):
            await handle.step(result)
        elif result is not None:
            trace.score = self._own_score(result, env)
        return dialogue.ending

    @property
    def digest(self) -> str:
        return digest(super().digest, self.function.digest)

    @functools.cached_property
    def _interpreter(self) -> Interpreter:
        return Interpreter(self.token_client)

    def _own_score(self, result: object, env: EpisodeEnv) -> Score:
        if "env" in self.function.reads:
            raise Outage(
                "harness", f"{self.function.name} takes env, whose verifier scores it; return text or None"
            )
        return env.checked_score(result, self.function.name)
