"""The requests of an agent that keeps its own history, recorded as the turns of one episode."""

import itertools
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, replace

from sapwood.chat.reasoning import CLOSE, OPEN, is_thinking
from sapwood.chat.transcript import Transcript
from sapwood.core.digest import derive_seed
from sapwood.core.episode import Ending, Turn
from sapwood.core.errors import InputError
from sapwood.core.message import Message
from sapwood.core.sampling import FinishReason
from sapwood.core.tree import shared_length
from sapwood.harness.draft import Draft
from sapwood.harness.trace import Trace
from sapwood.proxy.codec import Idiom, Interpreter, gists
from sapwood.proxy.requests import ApiError, Call, ChatRequest, Said
from sapwood.proxy.responses import Reply

CHUNK_TOKENS = 8  # between two looks at a reply that streams, or that may meet a stop string
MOST_CHARACTERS_PER_TOKEN = 32


@dataclass(frozen=True, eq=False)
class _Thread:
    """A history that the agent may go on from. One that it rewrites, or keeps beside another, is a branch."""

    messages: Sequence[Message]
    transcript: Transcript


@dataclass(frozen=True)
class _Question:
    history: Sequence[Said]
    idiom: Idiom
    messages: Sequence[Message]
    parent: _Thread
    transcript: Transcript
    draft: Draft


class Dialogue:
    def __init__(self, interpreter: Interpreter, trace: Trace) -> None:
        self.trace, self._interpreter, self._client = trace, interpreter, interpreter.client
        self._threads: list[_Thread] = []
        self._last_ids: tuple[int, ...] = ()
        self._verbatim: dict[str, str] = {}
        self._requests = itertools.count()
        self.answering, self.idle_since = 0, time.monotonic()
        self.limit: Ending | None = None  # for which its last request was refused

    @property
    def ending(self) -> Ending:
        is_cut = any(turn.finish_reason == "length" for turn in self.trace.turns[-1:])
        return self.limit or ("token_cap" if is_cut else "done")

    async def answer(self, request: ChatRequest) -> AsyncGenerator[str | Reply, None]:
        """If it streams, the content so far, again and again. Then the reply, which is only now recorded."""
        question = self._pose(request)
        draft, decode = question.draft, question.idiom.template.decode
        in_chunks = request.stop or (request.stream and not question.idiom.tools)
        self.answering += 1
        try:
            while True:
                room = draft.cap - len(draft.ids)
                reason = await draft.sample(min(room, CHUNK_TOKENS) if in_chunks else room)
                text = decode(draft.ids[:-1] if reason == "stop" else draft.ids)
                if (end := _stop_in(text, request.stop)) is not None:
                    lengths = range(1, len(draft.ids) + 1)
                    draft.cut(
                        next(n for n in lengths if _stop_in(decode(draft.ids[:n]), request.stop) is not None)
                    )
                if end is not None or reason == "stop" or len(draft.ids) == draft.cap:
                    break
                if request.stream and not question.idiom.tools:
                    yield _settled(_split(text, question.transcript.opening)[1], request.stop)
        finally:
            self.answering, self.idle_since = self.answering - 1, time.monotonic()
        yield self._record(question, reason, end)

    def _pose(self, request: ChatRequest) -> _Question:
        settings, limit = self._client.settings, self._client.context_limit
        if len(self.trace.turns) + self.answering >= settings.max_turns:
            self.limit = "turn_cap"
            raise ApiError(
                400, "turn_limit", f"The episode has had its {settings.max_turns} turns (harness.max_turns)."
            )
        if sum(len(said.content) for said in request.messages) > limit * MOST_CHARACTERS_PER_TOKEN:
            raise self._too_long()  # without seconds of encoding, in which no other request is served
        try:
            idiom = self._interpreter.idiom(request)
            messages, fresh = idiom.messages(request, self._verbatim), _Thread((), Transcript(idiom.template))
            parent = max([fresh, *self._threads], key=lambda thread: shared_length(thread.messages, messages))
            (transcript := parent.transcript.branch(idiom.template)).observe(messages)
        except InputError as error:
            raise ApiError(400, "invalid_value", str(error), "messages") from None
        if (room := limit - len(transcript.ids)) <= 0:
            raise self._too_long()
        self.limit = None
        cap = min(room, settings.max_turn_tokens, request.max_completion_tokens or request.max_tokens or room)
        # Requests that are sent together must not draw alike.
        trace = replace(self.trace, seed=derive_seed(self.trace.seed, next(self._requests)), turns=[])
        draft = Draft(idiom.template, self._client.sampler, transcript, trace, cap)
        return _Question(request.messages, idiom, messages, parent, transcript, draft)

    def _record(self, question: _Question, reason: FinishReason, end: int | None) -> Reply:
        """`end` is where a stop string began, if the reply met one."""
        draft, transcript, opening = question.draft, question.transcript, question.transcript.opening
        written = transcript.reply(draft.ids, stopped=reason == "stop" and end is None)
        text, reason = written[:end], reason if end is None else "stop"
        reasoning, answer = _split(text, opening)
        content, calls, bad = question.idiom.read(answer) if reason == "stop" else (answer, (), None)
        given = Said(
            role="assistant", content=content, tool_calls=tuple(Call(function=call) for call in calls)
        )
        self._verbatim[[*gists([*question.history, given])][-1]] = text

        known = shared_length(question.parent.messages, question.messages)
        turn: Turn = draft.as_turn(
            tuple(question.messages[known:]), shared_length(self._last_ids, draft.context), text, reason
        )
        self.trace.turns.append(replace(turn, status="malformed", malformation=bad.kind) if bad else turn)
        self._last_ids = transcript.ids
        if known == len(question.parent.messages) and question.parent in self._threads:
            self._threads.remove(question.parent)
        self._threads.append(_Thread([*question.messages, Message.of("assistant", text)], transcript))
        return Reply(content, reasoning, calls, reason, len(draft.context), len(draft.ids))

    def _too_long(self) -> ApiError:
        self.limit = "context_limit"
        message = f"The messages fill the maximum context length of {self._client.context_limit} tokens."
        return ApiError(400, "context_length_exceeded", message, "messages")


def _split(text: str, opening: str) -> tuple[str, str]:
    """Reasoning and answer. Only how a reply begins decides, so that a stream never has to take text back."""
    if not (is_thinking(opening) or text.lstrip().startswith(OPEN)):
        return "", text
    reasoning, _, answer = text.partition(CLOSE)
    return reasoning.replace(OPEN, "", 1).strip(), answer.lstrip("\n")


def _stop_in(text: str, stops: Sequence[str]) -> int | None:
    """Where the first to be completed begins."""
    found = [(at + len(stop), at) for stop in stops if (at := text.find(stop)) >= 0]
    return min(found)[1] if found else None


def _settled(text: str, stops: Sequence[str]) -> str:
    """Without an end that may yet turn out to be half a character, a stop string or a tag."""
    text = "" if OPEN.startswith(text.lstrip()) else text.rstrip("\ufffd")
    begun = (n for mark in stops for n in range(1, min(len(mark), len(text) + 1)) if text.endswith(mark[:n]))
    return text[: len(text) - max(begun, default=0)]
