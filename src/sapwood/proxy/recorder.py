"""The requests of an agent that keeps its own history, recorded as the turns of one episode."""

import contextvars
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sapwood.chat.calls import as_value
from sapwood.chat.openai_message import ChatMessage, ChatToolCall
from sapwood.chat.reasoning import split_reasoning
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
from sapwood.proxy.grammar.decoding import ConstrainedReply
from sapwood.proxy.replies import ChatReply, ReplySoFar, ReplyStream
from sapwood.proxy.reply_text import first_stop, safe_to_stream, tokens_through
from sapwood.proxy.requests import ApiError, ChatRequest

CHUNK_TOKENS = 8  # sampled at a time, for a reply that streams or that may meet a stop string
MAX_CHARACTERS_PER_TOKEN = 32
_CONTEXT_EXCEEDED = "context_length_exceeded"


@dataclass(frozen=True, eq=False)
class _RecordedHistory:
    """Messages that the agent may go on from, with their exact tokens.

    An agent that rewrites its history, or keeps several, makes a branch of the episode's token tree for each.
    """

    messages: Sequence[Message]
    transcript: Transcript


@dataclass(frozen=True)
class _TokenisedRequest:
    """A request that has been tokenised."""

    request: ChatRequest
    request_format: RequestFormat
    messages: Sequence[Message]
    parent: _RecordedHistory  # the history that shares most messages with it
    transcript: Transcript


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
        prompt = self._admit(request)
        builder = self._new_builder(prompt)
        source = self._within_grammar(prompt, builder)
        decode = prompt.request_format.template.decode
        # With tools, only the whole reply shows which of its text is content.
        streams_content = request.stream and not prompt.request_format.tools
        in_chunks = streams_content or bool(request.stop)
        self._in_flight += 1
        try:
            while True:
                reason = await source.sample(min(builder.room, CHUNK_TOKENS) if in_chunks else builder.room)
                text = decode(builder.ids[:-1] if reason == "stop" else builder.ids)
                stop_string = first_stop(text, request.stop)
                if stop_string:
                    # The chunk may have run past the stop string, and the agent never sees those tokens.
                    builder.truncate(tokens_through(builder.ids, decode, stop_string))
                    break
                if reason == "stop" or builder.room == 0:
                    break
                if streams_content:
                    yield _reply_so_far(prompt, text)
        finally:
            self._in_flight -= 1
            self.idle_since = time.monotonic()
        yield self._episode_context.run(self._record, prompt, builder, reason, stop_string)

    def count_tokens(self, request: ChatRequest) -> int:
        """How many tokens the request's prompt has."""
        return len(self._tokenise(request).transcript.ids)

    def _admit(self, request: ChatRequest) -> _TokenisedRequest:
        """Check the request against the episode's limits, and tokenise it."""
        settings = self._client.settings
        # Requests in flight count too, or an agent that sends many at once could pass the limit.
        if len(self.trace.turns) + self._in_flight >= settings.max_turns:
            self.limit = "turn_cap"
            problem = f"The episode has had its {settings.max_turns} turns (harness.max_turns)."
            raise ApiError(400, "turn_limit", problem)
        try:
            prompt = self._tokenise(request)
            if len(prompt.transcript.ids) >= self._client.context_limit:
                raise self._context_exceeded()
        except ApiError as error:
            if error.code == _CONTEXT_EXCEEDED:
                self.limit = "context_limit"
            raise
        self.limit = None
        return prompt

    def _tokenise(self, request: ChatRequest) -> _TokenisedRequest:
        # To tokenise a huge request would take seconds, in which no other request is served.
        characters = sum(
            len(message.content) + len(message.reasoning_content) for message in request.messages
        )
        if characters > self._client.context_limit * MAX_CHARACTERS_PER_TOKEN:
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
        return _TokenisedRequest(request, request_format, messages, parent, transcript)

    def _new_builder(self, prompt: _TokenisedRequest) -> ReplyBuilder:
        request = prompt.request
        room = self._client.context_limit - len(prompt.transcript.ids)
        requested_tokens = request.max_completion_tokens or request.max_tokens or room
        max_tokens = min(room, self._client.settings.max_turn_tokens, requested_tokens)
        # Each request has a seed of its own, or those that are sent together would draw alike.
        seed = derive_seed(self.trace.seed, next(self._request_numbers))
        context = SamplingContext(
            seed, self.trace.temperature, group_id=self.trace.group_id, conversation=str(self.trace.seed)
        )
        template = prompt.request_format.template
        return ReplyBuilder(template, self._client.sampler, prompt.transcript, context, max_tokens)

    def _within_grammar(
        self, prompt: _TokenisedRequest, builder: ReplyBuilder
    ) -> ReplyBuilder | ConstrainedReply:
        """The builder, held to a grammar if the request asks for a call or for JSON."""
        request = prompt.request
        if not request.must_call and request.reply_schema is None:
            return builder
        compiler = self._codec.grammars
        grammar = compiler.grammar_of(request, prompt.request_format.call_format)
        return ConstrainedReply(compiler, grammar, builder, prompt.transcript.prefill)

    def _record(
        self, prompt: _TokenisedRequest, builder: ReplyBuilder, reason: FinishReason, stop_string: str | None
    ) -> ChatReply:
        """Add the finished reply to the trace."""
        transcript = prompt.transcript
        prefill = transcript.prefill
        text = transcript.reply(builder.ids, stopped=reason == "stop" and not stop_string)
        if stop_string:
            text, _, _ = text.partition(stop_string)
            reason = "stop"
        reasoning, answer = split_reasoning(text, prefill)
        parsed = prompt.request_format.parse_reply(answer) if reason == "stop" else ParsedReply(answer)
        # In Llama's format, JSON that fits the request's schema looks like a call without a name.
        if parsed.bad_call and prompt.request.reply_schema is not None and as_value(answer) is not answer:
            parsed = ParsedReply(answer)

        # The agent will send this reply back as data, and it must then become the very text that was sampled.
        tool_calls = tuple(ChatToolCall(function=call) for call in parsed.calls)
        as_sent_back = ChatMessage(role="assistant", content=parsed.content, tool_calls=tool_calls)
        key = prefix_digests([*prompt.request.messages, as_sent_back])[-1]
        self._sampled_texts[key] = text

        known_messages = shared_length(prompt.parent.messages, prompt.messages)
        kept = shared_length(self._last_ids, builder.prompt_ids)
        turn = builder.finish(prompt.messages[known_messages:], kept, text, reason)
        if parsed.bad_call:
            turn = replace(turn, status="malformed", malformation=parsed.bad_call.kind)
        self.trace.turns.append(turn)
        self._last_ids = transcript.ids

        # A history that the request extends is contained in the new one.
        if known_messages == len(prompt.parent.messages) and prompt.parent in self._histories:
            self._histories.remove(prompt.parent)
        self._histories.append(
            _RecordedHistory([*prompt.messages, Message.of("assistant", text)], transcript)
        )
        template = prompt.request_format.template
        close_tag = template.conventions.reasoning.close_tag
        return ChatReply(
            content=parsed.content,
            reasoning=reasoning,
            calls=parsed.calls,
            finish_reason=reason,
            stop_string=stop_string,
            reasoning_tokens=tokens_through(builder.ids, template.decode, close_tag) if reasoning else 0,
            prompt_tokens=len(builder.prompt_ids),
            completion_tokens=len(builder.ids),
        )

    def _context_exceeded(self) -> ApiError:
        problem = f"The messages fill the maximum context length of {self._client.context_limit} tokens."
        return ApiError(400, _CONTEXT_EXCEEDED, problem, "messages")


def _reply_so_far(prompt: _TokenisedRequest, text: str) -> ReplySoFar:
    template = prompt.request_format.template
    reasoning, content = split_reasoning(text.removeprefix(template.reply_prefix), prompt.transcript.prefill)
    content = safe_to_stream(content, prompt.request.stop, template.conventions.reasoning.open_tag)
    return ReplySoFar(content, reasoning, len(prompt.transcript.ids))
