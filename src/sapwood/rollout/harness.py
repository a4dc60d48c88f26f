"""What stands between model and environment: the prompt, the tool format and the limits."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sapwood.chat.calls import BadCall, as_reply
from sapwood.chat.reasoning import without_reasoning
from sapwood.core.digest import digest
from sapwood.core.env import Action, Step
from sapwood.core.episode import Ending, Turn
from sapwood.core.message import Message
from sapwood.envs.live import LiveEnv
from sapwood.envs.scripted import Playthrough
from sapwood.recipes.settings import HarnessSettings
from sapwood.rollout.prompt import Prompt
from sapwood.rollout.voice import Trace, Voice


@dataclass(frozen=True)
class Harness:
    settings: HarnessSettings
    prompt: Prompt
    voice: Voice

    async def play(self, env: LiveEnv, trace: Trace) -> Ending:
        conversation, calls = self.voice.begin(), self.prompt.calls
        trace.unseen = self.first_messages(await env.reset(trace.seed))
        bad_streak = 0
        while len(trace.turns) < self.settings.max_turns:
            moves = await env.allowed_actions() if self.settings.allowed_actions else ()
            turn = await conversation.reply(trace, [as_reply(move, calls) for move in moves])
            if turn is None:
                return "context_limit"
            trace.turns.append(turn)
            trace.unseen = ()

            if isinstance(action := self._read(turn, conversation.opening), BadCall):
                step, called = Step((action.observation,)), action.kind != "no_call"
                trace.turns[-1] = replace(turn, status="malformed", malformation=action.kind)
            else:
                step, called = await env.step(action), bool(action.calls)
                trace.turns[-1] = replace(turn, status=step.status, shaping=step.shaping)
            if turn.finish_reason == "length" and (step.done or isinstance(action, BadCall)):
                return "context_limit" if conversation.out_of_room else "token_cap"
            trace.unseen = self._as_messages(step.observation, called=called)
            if step.done:
                return "done"
            bad_streak = bad_streak + 1 if trace.turns[-1].status in ("malformed", "invalid") else 0
            if bad_streak == self.settings.max_bad_actions:
                return "bad_actions"
        return "turn_cap"

    @property
    def digest(self) -> str:
        shown = [(message.speaker, message.text) for message in self.first_messages(())]
        return digest(self.settings.model_dump(), self.voice.source, shown, self.prompt.schemas)

    def first_messages(self, opening: Sequence[Message]) -> tuple[Message, ...]:
        """The instructions, the worked examples, and the episode's own opening."""
        system = self.prompt.system_text(opening)
        return (*[Message.of("system", system)] * bool(system), *self._examples, *_spoken(opening))

    def retell(self, played: Playthrough) -> list[Message]:
        """What followed its opening, as if this harness had played it."""
        messages: list[Message] = []
        for exchange in played.exchanges:
            messages.append(Message.of("assistant", as_reply(exchange.move, self.prompt.calls)))
            if exchange is not played.exchanges[-1]:
                messages += self._as_messages(exchange.results, called=not isinstance(exchange.move, str))
        return messages

    @functools.cached_property
    def _examples(self) -> list[Message]:
        return [
            m for played in self.prompt.examples for m in (*_spoken(played.opening), *self.retell(played))
        ]

    def _as_messages(self, results: Sequence[str], *, called: bool) -> tuple[Message, ...]:
        texts = [self.voice.shorten(text, self.settings.max_observation_tokens) for text in results]
        if called and self.prompt.schemas:
            return tuple(Message.of("tool", text) for text in texts)
        return (Message.of("user", "\n".join(texts)),)  # some templates insist that speakers alternate

    def _read(self, turn: Turn, opening: str) -> Action | BadCall:
        env, calls = self.prompt.env, self.prompt.calls
        if turn.finish_reason == "length" and (calls or not env.accepts_cut_replies):
            return BadCall("cut", "")
        text = without_reasoning(turn.reply, opening)
        parsed = calls.parse(text) if calls else ()
        if isinstance(parsed, BadCall):
            return parsed
        return Action(text, parsed, token_ids=turn.reply_ids, with_reasoning=turn.reply)


def _spoken(opening: Sequence[Message]) -> list[Message]:
    return [message for message in opening if message.speaker != "system"]
