"""A model that takes and gives token ids, so that every turn can be trained."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from sapwood.chat.reasoning import FORCED_CLOSE, is_thinking
from sapwood.chat.template import ChatTemplate
from sapwood.chat.transcript import Transcript
from sapwood.core.digest import derive_seed
from sapwood.core.episode import Turn
from sapwood.core.message import Message
from sapwood.core.sampling import FinishReason, Request, Sampler
from sapwood.recipes.settings import HarnessSettings
from sapwood.rollout.voice import Trace


@dataclass(frozen=True)
class LocalVoice:
    settings: HarnessSettings
    template: ChatTemplate
    sampler: Sampler
    context_limit: int

    @property
    def source(self) -> str:
        return self.template.source

    def begin(self) -> "_Conversation":
        return _Conversation(self)

    def dictate(self, messages: Sequence[Message], taught: Container[int]) -> tuple[Turn, ...]:
        """Turns in which the model gives the messages at the `taught` places, as far as its context goes.

        Their log-probs are 0: whoever wrote them was sure.
        """
        transcript, turns = Transcript(self.template, self.settings.earlier_reasoning), list[Turn]()
        unseen: list[Message] = []
        for place, message in enumerate(messages):
            if place not in taught:
                unseen.append(message)
                continue
            kept = transcript.observe(unseen)
            closing = FORCED_CLOSE * is_thinking(
                transcript.opening + message.text
            )  # or it would all be thought
            added, ids = transcript.ids[kept:], tuple(self.template.encode_reply(closing + message.text))
            if len(transcript.ids) + len(ids) > self.context_limit:
                break
            reply = transcript.reply(ids, stopped=True)
            turns.append(Turn(tuple(unseen), kept, added, ids, (0.0,) * len(ids), reply, "stop", 0))
            unseen = []
        return tuple(turns)

    def shorten(self, text: str, max_tokens: int) -> str:
        return self.template.shorten(text, max_tokens)


class _Conversation:
    def __init__(self, voice: LocalVoice) -> None:
        self._voice = voice
        self._transcript = Transcript(voice.template, voice.settings.earlier_reasoning)
        self.out_of_room, self.opening = False, ""

    async def reply(self, trace: Trace, allowed: Sequence[str]) -> Turn | None:
        voice, transcript = self._voice, self._transcript
        kept = transcript.observe(trace.unseen)
        if (room := voice.context_limit - len(transcript.ids)) <= 0:
            return None
        self.out_of_room, self.opening = room < voice.settings.max_turn_tokens, transcript.opening
        draft = _Draft(voice, transcript.ids, trace, cap=min(room, voice.settings.max_turn_tokens))
        finish_reason = await (draft.choose(allowed, self.opening) if allowed else draft.write(self.opening))
        return Turn(
            observation=trace.unseen,
            kept=kept,
            added_ids=draft.context[kept:],
            reply_ids=tuple(draft.ids),
            sampler_logprobs=tuple(draft.logprobs),
            reply=transcript.reply(draft.ids, stopped=finish_reason == "stop"),
            finish_reason=finish_reason,
            policy_version=draft.policy_version,
            allowed_ids=tuple(draft.allowed_ids),
        )

    def recall(self, turn: Turn) -> None:
        self._transcript.observe(turn.observation)
        self.opening = self._transcript.opening
        self._transcript.reply(turn.reply_ids, stopped=turn.finish_reason == "stop")


class _Draft:
    """One reply of at most `cap` tokens, some sampled and some inserted."""

    def __init__(self, voice: LocalVoice, context: tuple[int, ...], trace: Trace, cap: int) -> None:
        self._voice, self._trace, self._cap = voice, trace, cap
        self.context = context
        self.ids: list[int] = []
        self.logprobs: list[float | None] = []
        self.allowed_ids: list[tuple[int, ...]] = []
        self.policy_version = trace.turns[-1].policy_version if trace.turns else 0

    async def write(self, opening: str) -> FinishReason:
        """Sample freely, closing the reasoning for the model if it outruns its budget."""
        template, cap = self._voice.template, self._cap
        reason = await self._sample(min(cap, self._voice.settings.thinking_budget or cap))
        if reason == "stop" or len(self.ids) == cap:
            return reason
        closing = template.encode(FORCED_CLOSE)
        if is_thinking(opening + template.decode(self.ids)) and len(self.ids) + len(closing) < cap:
            self._insert(closing)
        return await self._sample(cap - len(self.ids))

    async def choose(self, replies: Sequence[str], opening: str) -> FinishReason:
        """Walk down the replies' trie. Only its forks are drawn, and so only they are trained."""
        paths = [
            self._voice.template.encode_reply(FORCED_CLOSE * is_thinking(opening) + reply)
            for reply in replies
        ]
        while min(map(len, paths)) > (depth := len(self.ids)):
            if depth == self._cap:
                return "length"
            self.allowed_ids.append(fork := tuple(sorted({path[depth] for path in paths})))
            if len(fork) == 1:
                self._insert(fork)
            else:
                await self._sample(1, fork)
            paths = [path for path in paths if path[depth] == self.ids[-1]]
        return "stop"

    def _insert(self, ids: Sequence[int]) -> None:
        self.ids += ids
        self.logprobs += [None] * len(ids)

    async def _sample(self, max_tokens: int, among: tuple[int, ...] | None = None) -> FinishReason:
        trace, stop_ids = self._trace, self._voice.template.stop_ids
        seed = derive_seed(trace.seed, len(trace.turns), len(self.ids))
        sample = await self._voice.sampler.sample(
            Request((*self.context, *self.ids), max_tokens, stop_ids, trace.temperature, seed, among)
        )
        self.ids += sample.ids
        self.logprobs += sample.logprobs
        self.policy_version = sample.policy_version
        return sample.finish_reason
