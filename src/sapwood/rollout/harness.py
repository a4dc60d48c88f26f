"""What stands between model and environment: the prompt, the tool format and the limits."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sapwood.chat.calls import BadCall, as_reply
from sapwood.chat.reasoning import without_reasoning
from sapwood.core.digest import digest
from sapwood.core.env import Action, Step
from sapwood.core.episode import Ending, Turn
from sapwood.core.message import Message
from sapwood.core.task import Task
from sapwood.envs.layers.advice import with_note
from sapwood.envs.live import Outage, Playable
from sapwood.envs.scripted import Exchange, Playthrough
from sapwood.recipes.settings import HarnessSettings
from sapwood.rollout.imagination import Simulator
from sapwood.rollout.local_voice import LocalVoice
from sapwood.rollout.notes import recalled
from sapwood.rollout.prompt import Prompt
from sapwood.rollout.rehearsal import RESULT_TOKENS, TEMPERATURE, rehearsed
from sapwood.rollout.voice import Conversation, Fork, Trace, Voice

_DEFINE_SNAPSHOTS = "to fork this environment, define snapshot() and restore()"


@dataclass(frozen=True)
class Harness:
    settings: HarnessSettings
    prompt: Prompt
    voice: Voice

    async def play(self, env: Playable, trace: Trace) -> Ending:
        conversation, calls = self.voice.begin(), self.prompt.calls
        opening = await env.reset(seed := trace.fork.env_seed if trace.fork else trace.seed)
        if self.settings.rehearsals:
            opening = with_note(opening, await self._rehearse(env.task, opening, seed))
        trace.unseen = self.first_messages(opening)
        if trace.fork:
            await self._catch_up(trace.fork, env, conversation, trace)
        while len(trace.turns) < self.settings.max_turns:
            if trace.snapshots is not None:
                trace.snapshots[len(trace.turns)] = _own_copy(await env.call("snapshot"))
            moves = await env.allowed_actions() if self.settings.allowed_actions else ()
            turn = await conversation.reply(trace, [as_reply(move, calls) for move in moves])
            if turn is None:
                return "context_limit"
            trace.turns.append(turn)
            trace.unseen = ()

            step, answer = await self.carry_out(action := self._read(turn, conversation.opening), env)
            if isinstance(action, BadCall):
                trace.turns[-1] = replace(turn, status="malformed", malformation=action.kind)
            else:
                trace.turns[-1] = replace(turn, status=step.status, shaping=step.shaping)
            if turn.finish_reason == "length" and (step.done or isinstance(action, BadCall)):
                return "context_limit" if conversation.out_of_room else "token_cap"
            trace.unseen = answer
            if step.done:
                return "done"
            most = self.settings.max_bad_actions
            if sum(turn.is_bad for turn in trace.turns[-most:]) == most:
                return "bad_actions"
        return "turn_cap"

    @property
    def digest(self) -> str:
        shown = [(message.speaker, message.text) for message in self.first_messages(())]
        return digest(self.settings.model_dump(), self.voice.source, shown, self.prompt.schemas)

    def first_messages(self, opening: Sequence[Message]) -> tuple[Message, ...]:
        """The instructions, the worked examples, and the episode's own opening with the notes that fit it."""
        opening = with_note(opening, recalled(self.settings.notes, opening, self.settings.notes_shown))
        system = self.prompt.system_text(opening)
        return (*[Message.of("system", system)] * bool(system), *self._examples, *_spoken(opening))

    def tell(self, exchange: Exchange) -> list[Message]:
        """The move, and then its results."""
        results = self._as_messages(exchange.results, called=not isinstance(exchange.move, str))
        return [Message.of("assistant", as_reply(exchange.move, self.prompt.calls)), *results]

    def demonstration(self, played: Playthrough) -> tuple[Turn, ...]:
        """Its turns, as if the model had played them."""
        first, rest = self.first_messages(played.opening), played.retold(self.tell)
        taught = {at for at, message in enumerate(rest, len(first)) if message.speaker == "assistant"}
        return self.local_voice.dictate([*first, *rest], taught)

    def action_of(self, reply: str, opening: str = "", ids: tuple[int, ...] = ()) -> Action | BadCall:
        text = without_reasoning(reply, opening)
        parsed = self.prompt.calls.parse(text) if self.prompt.calls else ()
        if isinstance(parsed, BadCall):
            return parsed
        return Action(text, parsed, token_ids=ids, with_reasoning=reply)

    @property
    def local_voice(self) -> LocalVoice:
        assert isinstance(self.voice, LocalVoice), "only a local model is trained"
        return self.voice

    @functools.cached_property
    def _examples(self) -> list[Message]:
        return [message for played in self.prompt.examples for message in played.as_example(self.tell)]

    async def _rehearse(self, task: Task, opening: Sequence[Message], seed: int) -> str:
        """All that the simulator knows of the environment is the worked examples."""
        freely = replace(
            self, settings=self.settings.model_copy(update={"rehearsals": 0, "allowed_actions": False})
        )
        simulator = Simulator(
            self.voice, self.prompt.env.tools, self.prompt.examples, RESULT_TOKENS, TEMPERATURE
        )
        return await rehearsed(freely.play, simulator, task, opening, seed, self.settings.rehearsals)

    async def _catch_up(self, fork: Fork, env: Playable, conversation: Conversation, trace: Trace) -> None:
        """The tokens come back as they were, so the sampler finds them in its cache."""
        irreversible = {tool.name for tool in self.prompt.env.tools if tool.irreversible}
        for at, turn in enumerate(fork.turns[: fork.branch.turn + 1]):
            if fork.snapshot is None and trace.unseen != turn.observation:
                raise Outage("state", f"a replay saw something else at turn {at + 1}; {_DEFINE_SNAPSHOTS}")
            if at == fork.branch.turn:
                break
            conversation.recall(turn)
            trace.turns.append(turn)
            if fork.snapshot is None:
                action = self._read(turn, conversation.opening)
                if isinstance(action, Action) and irreversible & {call.name for call in action.calls}:
                    raise Outage("state", f"an irreversible tool cannot be replayed; {_DEFINE_SNAPSHOTS}")
                _, trace.unseen = await self.carry_out(action, env)
        if fork.snapshot is not None:
            await env.call("restore", _own_copy(fork.snapshot))
            trace.unseen = fork.turns[fork.branch.turn].observation

    async def carry_out(self, action: Action | BadCall, env: Playable) -> tuple[Step, tuple[Message, ...]]:
        if isinstance(action, BadCall):
            step, called = Step((env.refuse(action),)), action.kind != "no_call"
        else:
            step, called = await env.step(action), bool(action.calls)
        return step, self._as_messages(step.observation, called=called)

    def _as_messages(self, results: Sequence[str], *, called: bool) -> tuple[Message, ...]:
        texts = [self.voice.shorten(text, self.settings.max_observation_tokens) for text in results]
        if called and self.prompt.schemas:
            return tuple(Message.of("tool", text) for text in texts)
        return (Message.of("user", "\n".join(texts)),)  # some templates insist that speakers alternate

    def _read(self, turn: Turn, opening: str) -> Action | BadCall:
        env, calls = self.prompt.env, self.prompt.calls
        if turn.finish_reason == "length" and (calls or not env.accepts_cut_replies):
            return BadCall("cut", "")
        return self.action_of(turn.reply, opening, turn.reply_ids)


def _own_copy(snapshot: object) -> object:
    """Forks play at the same time, and must share no state, whatever the environment hands out or keeps."""
    try:
        return copy.deepcopy(snapshot)
    except Exception as error:
        raise Outage("state", f"a snapshot cannot be copied ({error}); make it of plain values") from None


def _spoken(opening: Sequence[Message]) -> list[Message]:
    return [message for message in opening if message.speaker != "system"]
