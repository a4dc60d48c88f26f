"""The requests of an agent that keeps its own history, recorded as the turns of one episode."""

import contextvars
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from sapwood.chat.openai_message import ChatMessage, ChatToolCall
from sapwood.chat.reasoning import CLOSE, OPEN, is_thinking
from sapwood.chat.transcript import Transcript
from sapwood.core.digest import derive_seed
from sapwood.core.episode import Ending
from sapwood.core.errors import InputError
from sapwood.core.message import Message
from sapwood.core.sampling import FinishReason
from sapwood.core.tree import shared_length
from sapwood.harness.conversation import SamplingContext
from sapwood.harness.reply_builder import ReplyBuilder
from sapwood.harness.trace import Trace
from sapwood.proxy.codec import MessageCodec, ParsedReply, RequestFormat, prefix_digests
from sapwood.proxy.requests import ApiError, ChatRequest
from sapwood.proxy.responses import ChatReply, ReplyStream

CHUNK_TOKENS = 8  # sampled at a time, for a reply that streams or that may meet a stop string
MAX_CHARACTERS_PER_TOKEN = 32


@dataclass(frozen=True, eq=False)
class _RecordedHistory:
    """Messages that the agent may go on from, with their exact tokens.

    An agent that rewrites its history, or keeps several, makes a branch of the episode's token tree for each.
    """

    messages: Sequence[Message]
    transcript: Transcript


@dataclass(frozen=True)
class _PendingReply:
    """A request that has been tokenised, and whose reply is being sampled."""

    request: ChatRequest
    request_format: RequestFormat
    messages: Sequence[Message]
    parent: _RecordedHistory  # the history that shares most messages with it
    transcript: Transcript
    builder: ReplyBuilder


class RequestRecorder:
    """Answers the chat requests of one episode, and adds each reply to its `trace` as a turn."""

    def __init__(self, codec: MessageCodec, trace: Trace) -> None:
        self.trace = trace
        self.idle_since = time.monotonic()
        self.limit: Ending | None = None  # the limit for which the last request was refused
        self._codec = codec
        self._client = codec.client
        self._histories: list[_RecordedHistory] = []
        self._last_ids: Sequence[int] = ()
        self._sampled_texts: dict[str, str] = {}
        self._request_numbers = itertools.count()
        self._in_flight = 0
        # A request is answered in one of the server's tasks, and its usage must count for this episode.
        self._episode_context = contextvars.copy_context()

    @property
    def ending(self) -> Ending:
        """Why the episode ended, if it ends now."""
        if self.limit:
            return self.limit
        turns = self.trace.turns
        return "token_cap" if turns and turns[-1].finish_reason == "length" else "done"

    async def answer(self, request: ChatRequest) -> ReplyStream:
        """Sample a reply. It is recorded only once it is whole, so one that is abandoned is not trained."""
        pending = self._prepare(request)
        builder = pending.builder
        decode = pending.request_format.template.decode
        # With tools, only the whole reply shows which of its text is content.
        streams_content = request.stream and not pending.request_format.tools
        in_chunks = streams_content or bool(request.stop)
        self._in_flight += 1
        try:
            while True:
                reason = await builder.sample(min(builder.room, CHUNK_TOKENS) if in_chunks else builder.room)
                text = decode(builder.ids[:-1] if reason == "stop" else builder.ids)
                stop_at = _find_stop(text, request.stop)
                if stop_at is not None:
                    # The chunk may have run past the stop string, and the agent never sees those tokens.
                    builder.truncate(_tokens_through_stop(builder.ids, decode, request.stop))
                    break
                if reason == "stop" or builder.room == 0:
                    break
                if streams_content:
                    _, content = _split_reasoning(text, pending.transcript.prefill)
                    yield _safe_to_stream(content, request.stop)
        finally:
            self._in_flight -= 1
            self.idle_since = time.monotonic()
        yield self._episode_context.run(self._record, pending, reason, stop_at)

    def _prepare(self, request: ChatRequest) -> _PendingReply:
        """Check the request against the episode's limits, and tokenise it."""
        settings = self._client.settings
        context_limit = self._client.context_limit
        # Requests in flight count too, or an agent that sends many at once could pass the limit.
        if len(self.trace.turns) + self._in_flight >= settings.max_turns:
            self.limit = "turn_cap"
            problem = f"The episode has had its {settings.max_turns} turns (harness.max_turns)."
            raise ApiError(400, "turn_limit", problem)
        # To tokenise a huge request would take seconds, in which no other request is served.
        characters = sum(len(message.content) for message in request.messages)
        if characters > context_limit * MAX_CHARACTERS_PER_TOKEN:
            raise self._context_exceeded()

        try:
            request_format = self._codec.format_of(request)
            template = request_format.template
            messages = request_format.to_messages(request, self._sampled_texts)
            # Going on from the nearest history keeps its sampled tokens, which encoding anew might not give.
            candidates = [_RecordedHistory((), Transcript(template)), *self._histories]
            parent = max(candidates, key=lambda history: shared_length(history.messages, messages))
            transcript = parent.transcript.branch(template)
            transcript.observe(messages)
        except InputError as error:
            raise ApiError(400, "invalid_value", str(error), "messages") from None
        room = context_limit - len(transcript.ids)
        if room <= 0:
            raise self._context_exceeded()
        self.limit = None

        requested_tokens = request.max_completion_tokens or request.max_tokens or room
        max_tokens = min(room, settings.max_turn_tokens, requested_tokens)
        # Each request has a seed of its own, or those that are sent together would draw alike.
        seed = derive_seed(self.trace.seed, next(self._request_numbers))
        context = SamplingContext(
            seed, self.trace.temperature, group_id=self.trace.group_id, conversation=str(self.trace.seed)
        )
        builder = ReplyBuilder(template, self._client.sampler, transcript, context, max_tokens)
        return _PendingReply(request, request_format, messages, parent, transcript, builder)

    def _record(self, pending: _PendingReply, reason: FinishReason, stop_at: int | None) -> ChatReply:
        """Add the finished reply to the trace. `stop_at` is where a stop string begins in its text."""
        builder = pending.builder
        transcript = pending.transcript
        prefill = transcript.prefill
        text = transcript.reply(builder.ids, stopped=reason == "stop" and stop_at is None)
        if stop_at is not None:
            text = text[:stop_at]
            reason = "stop"
        reasoning, answer = _split_reasoning(text, prefill)
        parsed = pending.request_format.parse_reply(answer) if reason == "stop" else ParsedReply(answer)

        # The agent will send this reply back as data, and it must then become the very text that was sampled.
        tool_calls = tuple(ChatToolCall(function=call) for call in parsed.calls)
        as_sent_back = ChatMessage(role="assistant", content=parsed.content, tool_calls=tool_calls)
        key = prefix_digests([*pending.request.messages, as_sent_back])[-1]
        self._sampled_texts[key] = text

        known_messages = shared_length(pending.parent.messages, pending.messages)
        kept = shared_length(self._last_ids, builder.prompt_ids)
        turn = builder.finish(pending.messages[known_messages:], kept, text, reason)
        if parsed.bad_call:
            turn = replace(turn, status="malformed", malformation=parsed.bad_call.kind)
        self.trace.turns.append(turn)
        self._last_ids = transcript.ids

        # A history that the request extends is contained in the new one.
        if known_messages == len(pending.parent.messages) and pending.parent in self._histories:
            self._histories.remove(pending.parent)
        self._histories.append(
            _RecordedHistory([*pending.messages, Message.of("assistant", text)], transcript)
        )
        return ChatReply(
            content=parsed.content,
            reasoning=reasoning,
            calls=parsed.calls,
            finish_reason=reason,
            prompt_tokens=len(builder.prompt_ids),
            completion_tokens=len(builder.ids),
        )

    def _context_exceeded(self) -> ApiError:
        self.limit = "context_limit"
        problem = f"The messages fill the maximum context length of {self._client.context_limit} tokens."
        return ApiError(400, "context_length_exceeded", problem, "messages")


def _split_reasoning(text: str, prefill: str) -> tuple[str, str]:
    """A reply's reasoning and its answer. Only its beginning decides, so a stream never takes text back."""
    if not (is_thinking(prefill) or text.lstrip().startswith(OPEN)):
        return "", text
    reasoning, _, answer = text.partition(CLOSE)
    return reasoning.replace(OPEN, "", 1).strip(), answer.lstrip("\n")


def _find_stop(text: str, stops: Sequence[str]) -> int | None:
    """Where the stop string begins that was completed first, if the text has one."""
    spans = []
    for stop in stops:
        start = text.find(stop)
        if start >= 0:
            spans.append((start + len(stop), start))
    if not spans:
        return None
    _, start = min(spans)
    return start


def _tokens_through_stop(
    ids: Sequence[int], decode: Callable[[Sequence[int]], str], stops: Sequence[str]
) -> int:
    """How many of the tokens it takes to complete a stop string."""
    for count in range(1, len(ids)):
        if _find_stop(decode(ids[:count]), stops) is not None:
            return count
    return len(ids)


def _safe_to_stream(text: str, stops: Sequence[str]) -> str:
    """The text without an end that may yet turn out to be half of a character, a stop string or a tag."""
    if OPEN.startswith(text.lstrip()):
        return ""
    text = text.rstrip("\ufffd")
    held_back = 0
    for stop in stops:
        for size in range(1, min(len(stop), len(text) + 1)):
            if text.endswith(stop[:size]):
                held_back = max(held_back, size)
    return text[: len(text) - held_back]
