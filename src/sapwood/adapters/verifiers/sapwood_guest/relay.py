"""One episode: the package runs its own loop, and the model that it calls is at the far end of a socket."""

import asyncio
import contextlib
import json

from .wire import (
    AssistantReply,
    AssistantRequest,
    EnvFailure,
    EpisodeScore,
    GuestEnv,
    Json,
    decode,
    describe_error,
    encode,
)


class EpisodeRelay:
    """Passes the environment's calls of the model to Sapwood, and Sapwood's replies back."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        tools: list[Json],
        reads_reasoning: bool,
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._tools = tools
        self._reads_reasoning = reads_reasoning
        self._replies = asyncio.Queue[object]()
        self._earlier: list[Json] = []  # the conversation of the last request
        self._is_stopped = False
        self._failure: EnvFailure | None = None

    async def play(self, env: GuestEnv, task: int) -> None:
        """Play one episode, and pass replies on until Sapwood hangs up."""
        playing = asyncio.create_task(self._play_and_report(env, task))
        try:
            while line := await self._reader.readline():
                self._replies.put_nowait(decode(line))
        finally:
            self._replies.put_nowait(None)  # wakes a call of the model that still waits for its reply
            playing.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await playing

    async def _play_and_report(self, env: GuestEnv, task: int) -> None:
        outcome: EpisodeScore | EnvFailure
        try:
            outcome = await env.play(task, self._model)
        except Exception as error:
            outcome = EnvFailure(describe_error(error))
        # After a failure of ours the package scores a stopped episode, and that score must not count.
        self._writer.write(encode(self._failure or outcome))

    async def _model(self, messages: list[Json], tools: list[Json]) -> Json | None:
        if self._is_stopped or self._failure:
            return None
        self._failure = self._find_unsupported(messages, tools)
        if self._failure:
            return None
        # Sapwood already has the earlier messages, and the model's reply to them.
        known = len(self._earlier) + 1 if self._earlier else 0
        self._writer.write(encode(AssistantRequest(messages[known:])))
        self._earlier = messages
        reply = await self._replies.get()
        if not isinstance(reply, AssistantReply):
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

    def _find_unsupported(self, messages: list[Json], tools: list[Json]) -> EnvFailure | None:
        """Refuse changed tools or history. Sapwood's harness keeps both, and would show the model others."""
        if tools != self._tools:
            return EnvFailure(
                "its tools differ from those that its first task began with, which is not supported"
            )
        up_to_last_reply = messages[: len(self._earlier) + 1]
        if self._earlier and _comparable(up_to_last_reply[:-1]) != _comparable(self._earlier):
            return EnvFailure("it rewrites the conversation, or begins a second one, which is not supported")
        return None


def _comparable(messages: list[Json]) -> list[tuple[str, object]]:
    """Return each role and content, without the model's own words, which the package may tidy."""
    return [
        (message["role"], None if message["role"] == "assistant" else message.get("content"))
        for message in messages
    ]
