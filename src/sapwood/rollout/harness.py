"""What stands between model and environment: the prompt, the tool format and the limits."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sapwood.chat.calls import BadCall, CallFormat
from sapwood.chat.reasoning import FORCED_CLOSE, is_thinking, without_reasoning
from sapwood.chat.template import ChatTemplate
from sapwood.chat.transcript import Transcript
from sapwood.core.digest import derive_seed
from sapwood.core.env import Action, Step
from sapwood.core.episode import Ending, Turn
from sapwood.core.message import Message
from sapwood.core.sampling import Request, Sample, Sampler
from sapwood.envs.live import LiveEnv
from sapwood.recipes.settings import HarnessSettings


@dataclass
class Trace:
    """An episode in the making. The harness fills it in, so it outlives a failure."""

    seed: int
    temperature: float
    turns: list[Turn] = field(default_factory=list)
    unseen: tuple[Message, ...] = ()  # the observation that no turn has answered yet


@dataclass(frozen=True)
class Harness:
    settings: HarnessSettings
    template: ChatTemplate
    calls: CallFormat | None  # None if the environment takes plain text
    preamble: tuple[Message, ...]  # instructions and worked examples
    context_limit: int
    accepts_cut_replies: bool = False

    async def play(self, env: LiveEnv, sampler: Sampler, trace: Trace) -> Ending:
        transcript = Transcript(self.template, self.settings.earlier_reasoning)
        trace.unseen = (*self.preamble, Message.of("user", await env.reset(trace.seed)))
        bad_streak = 0
        while len(trace.turns) < self.settings.max_turns:
            kept = transcript.observe(trace.unseen)
            room = self.context_limit - len(transcript.ids)
            if room <= 0:
                return "context_limit"
            cap = min(room, self.settings.max_turn_tokens)
            turn = await self._take_turn(transcript, kept, cap, sampler, trace)
            trace.turns.append(turn)
            trace.unseen = ()

            cut = turn.finish_reason == "length"
            action = self._read(turn.reply, cut=cut)
            if isinstance(action, BadCall):
                step = Step((action.observation,))
                trace.turns[-1] = replace(turn, status="malformed", malformation=action.kind)
            else:
                step = await env.step(action)
                trace.turns[-1] = replace(turn, status=step.status, shaping=step.shaping)
            if cut and (step.done or isinstance(action, BadCall)):
                return "token_cap" if cap == self.settings.max_turn_tokens else "context_limit"
            trace.unseen = self.as_messages(step.observation)
            if step.done:
                return "done"
            bad_streak = bad_streak + 1 if trace.turns[-1].status in ("malformed", "invalid") else 0
            if bad_streak == self.settings.max_bad_actions:
                return "bad_actions"
        return "turn_cap"

    def as_messages(self, results: Sequence[str]) -> tuple[Message, ...]:
        texts = [self.template.shorten(text, self.settings.max_observation_tokens) for text in results]
        if self.calls and self.calls.results_speaker == "tool":
            return tuple(Message.of("tool", text) for text in texts)
        return (Message.of("user", "\n".join(texts)),)  # some templates insist that speakers alternate

    def _read(self, reply: str, *, cut: bool) -> Action | BadCall:
        if cut and (self.calls or not self.accepts_cut_replies):
            return BadCall("cut", "")
        text = without_reasoning(reply)
        calls = self.calls.parse(text) if self.calls else ()
        return calls if isinstance(calls, BadCall) else Action(text, calls)

    async def _take_turn(
        self, transcript: Transcript, kept: int, cap: int, sampler: Sampler, trace: Trace
    ) -> Turn:
        """Sample at most `cap` tokens, closing the reasoning for the model if it outruns its budget."""
        context = transcript.ids
        ids: list[int] = []
        logprobs: list[float | None] = []

        async def extend(max_tokens: int) -> Sample:
            seed = derive_seed(trace.seed, len(trace.turns), len(ids))
            request = Request((*context, *ids), max_tokens, self.template.stop_ids, trace.temperature, seed)
            sample = await sampler.sample(request)
            ids.extend(sample.ids)
            logprobs.extend(sample.logprobs)
            return sample

        sample = await extend(min(cap, self.settings.thinking_budget or cap))
        if sample.finish_reason == "length" and len(ids) < cap:
            closing = self.template.encode(FORCED_CLOSE)
            if is_thinking(transcript.opening + self.template.decode(ids)) and len(ids) + len(closing) < cap:
                ids.extend(closing)
                logprobs.extend([None] * len(closing))
            sample = await extend(cap - len(ids))
        return Turn(
            observation=trace.unseen,
            kept=kept,
            added_ids=context[kept:],
            reply_ids=tuple(ids),
            sampler_logprobs=tuple(logprobs),
            reply=transcript.reply(ids, stopped=sample.finish_reason == "stop"),
            finish_reason=sample.finish_reason,
            policy_version=sample.policy_version,
        )
