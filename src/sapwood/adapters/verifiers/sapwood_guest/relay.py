"""One episode: the package runs its own loop, and the model that it calls is at the far end of a socket."""

import asyncio
import contextlib
import json

from .wire import Ask, Fault, Json, Loaded, Reply, Verdict, decoded, described, encoded


class Relay:
    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        tools: list[Json],
        reads_reasoning: bool,
    ) -> None:
        self._reader, self._writer = reader, writer
        self._tools, self._reads_reasoning = tools, reads_reasoning
        self._replies = asyncio.Queue[object]()
        self._earlier: list[Json] = []
        self._is_stopped = False
        self._fault: Fault | None = None

    async def play(self, env: Loaded, task: int) -> None:
        """Until there is a verdict, or Sapwood hangs up."""
        playing = asyncio.create_task(self._tell_outcome(env, task))
        try:
            while line := await self._reader.readline():
                self._replies.put_nowait(decoded(line))
        finally:
            self._replies.put_nowait(None)
            playing.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await playing

    async def _tell_outcome(self, env: Loaded, task: int) -> None:
        outcome: Verdict | Fault
        try:
            outcome = await env.play(task, self._model)
        except Exception as error:
            outcome = Fault(described(error))
        self._writer.write(encoded(self._fault or outcome))

    async def _model(self, messages: list[Json], tools: list[Json]) -> Json | None:
        self._fault = self._fault or (None if self._is_stopped else self._misfit(messages, tools))
        if self._is_stopped or self._fault:
            return None
        self._writer.write(encoded(Ask(messages[len(self._earlier) + bool(self._earlier) :])))
        self._earlier = messages
        if not isinstance(reply := await self._replies.get(), Reply):
            self._is_stopped = True
            return None
        if not reply.calls:
            text = reply.with_reasoning if self._reads_reasoning else ""
            return {"role": "assistant", "content": text or reply.text}
        calls = [
            {
                "id": f"call_{len(messages)}_{number}",
                "type": "function",
                "function": {"name": call["name"], "arguments": json.dumps(call["arguments"])},
            }
            for number, call in enumerate(reply.calls)
        ]
        return {"role": "assistant", "content": "", "tool_calls": calls}

    def _misfit(self, messages: list[Json], tools: list[Json]) -> Fault | None:
        """Sapwood's harness keeps the conversation and the tools, so it would show the model other ones."""
        if tools != self._tools:
            return Fault("its tools differ from those that its first task began with, which is not supported")
        kept, reply = messages[: len(self._earlier)], messages[len(self._earlier) :][:1]
        if self._earlier and _said([*kept, *reply])[:-1] != _said(self._earlier):
            return Fault("it rewrites the conversation, or begins a second one, which is not supported")
        return None


def _said(messages: list[Json]) -> list[tuple[str, object]]:
    """Without the model's own words, which the package may tidy."""
    return [(one["role"], one["role"] != "assistant" and one.get("content")) for one in messages]
