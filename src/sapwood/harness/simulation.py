"""An environment that a model plays. Calls are still parsed and checked in code before they reach it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sapwood.chat.calls import BadCall, LineFormat, as_reply, usage
from sapwood.chat.models import ChatModel
from sapwood.chat.reasoning import without_reasoning
from sapwood.core.digest import derive_seed
from sapwood.core.env import Action, Move, Step, Tool, ToolCall
from sapwood.core.episode import Score, Turn
from sapwood.core.errors import RunError
from sapwood.core.message import Message
from sapwood.core.task import Task
from sapwood.envs.live import Outage
from sapwood.envs.scripted import ScriptedEpisode
from sapwood.harness.client import ModelClient
from sapwood.harness.trace import Trace

ENVIRONMENT = "environment"  # the role
BRIEF = "You are the environment. Reply with the result of each action."


@dataclass(frozen=True)
class Simulator:
    """`client` speaks for it, unless there is a `frozen` model."""

    client: ModelClient
    tools: Sequence[Tool]
    recorded: Sequence[ScriptedEpisode]  # real calls with their results
    max_tokens: int
    temperature: float
    frozen: ChatModel | None = None

    def line(self, move: Move) -> str:
        return as_reply(move, LineFormat(self.tools))

    def is_final(self, call: ToolCall) -> bool:
        """Whether its tool has only ever been seen to end an episode."""
        uses = [
            played.done and exchange is played.exchanges[-1]
            for played in self.recorded
            for exchange in played.exchanges
            if isinstance(exchange.move, ToolCall) and exchange.move.name == call.name
        ]
        return bool(uses) and all(uses)


@dataclass
class SimulatedEnv:
    """Its score is no verifier's: it says only whether the moves of `checklist` were made, in order."""

    simulator: Simulator
    task: Task
    opening: Sequence[Message]
    checklist: Sequence[Move] = ()
    actions: list[Action] = field(default_factory=list)
    results: list[str] = field(default_factory=list)  # of the actions, but for one that ended it
    _ticked: int = 0

    async def reset(self, seed: int) -> tuple[Message, ...]:
        simulator = self.simulator
        self.seed, self._messages = seed, briefing(simulator.tools, simulator.recorded)
        self._trace = Trace(
            derive_seed(seed, ENVIRONMENT), simulator.temperature, last_observation=tuple(self._messages)
        )
        self._conversation = simulator.client.with_token_cap(simulator.max_tokens).new_conversation()
        return tuple(self.opening)

    async def step(self, action: Action) -> Step:
        lines = [self.simulator.line(move) for move in action.calls or [action.text]]
        for line in lines:
            wanted = self.checklist[self._ticked : self._ticked + 1]
            self._ticked += any(_plain(self.simulator.line(move)) == _plain(line) for move in wanted)
        is_first = not self.actions
        self.actions.append(action)
        if 0 < self._ticked == len(self.checklist) or any(map(self.simulator.is_final, action.calls)):
            return Step(("",), done=True)
        results = [
            await self._answer(asking(line, self.opening if is_first and not at else ()))
            for at, line in enumerate(lines)
        ]
        self.results.append("\n".join(results))
        return Step(results, done=not all(results))

    async def verify(self) -> Score:
        checks = {f"move {at + 1}": at < self._ticked for at in range(len(self.checklist))}
        return Score(float(all(checks.values())), assertions=checks)

    async def finish(self) -> Score:
        return await self.verify()

    @property
    def turns(self) -> list[Turn]:
        """The simulator's own."""
        return [replace(turn, role=ENVIRONMENT) for turn in self._trace.turns]

    async def _answer(self, question: Message) -> str:
        simulator, trace = self.simulator, self._trace
        self._messages.append(question)
        if simulator.frozen:
            seed = derive_seed(trace.seed, len(self._messages))
            try:
                text = await simulator.frozen.reply(
                    self._messages, simulator.max_tokens, trace.temperature, seed
                )
            except RunError as error:
                raise Outage("model", str(error)) from None
        else:
            trace.last_observation += (question,)
            turn = await self._conversation.reply(trace.last_observation, trace)
            trace.turns, trace.last_observation = [*trace.turns, *filter(None, [turn])], ()
            text = without_reasoning(turn.reply, self._conversation.prefill) if turn else ""
        self._messages.append(Message.of("assistant", text))
        return text.strip()

    # The rest of what a harness may ask.

    def refuse(self, call: BadCall) -> str:
        return call.observation

    async def allowed_actions(self) -> Sequence[Move]:
        raise Outage("harness", "an imagined environment lists no actions")

    def checked_score(self, result: Any, source: str) -> Score:
        raise Outage("harness", f"{source} scores itself, and so plays no imagined environment")

    async def call(self, method: str, *arguments: Any) -> Any:
        return None


def briefing(tools: Sequence[Tool], recorded: Sequence[ScriptedEpisode]) -> list[Message]:
    """The recorded episodes, with the speakers swapped."""
    messages = [Message.of("system", " ".join([BRIEF, *(f"{usage(tool)}." for tool in tools)]))]
    for played in recorded:
        for at, exchange in enumerate(played.exchanges[: -1 if played.done else None]):
            messages.append(asking(as_reply(exchange.move, LineFormat(tools)), () if at else played.opening))
            messages.append(Message.of("assistant", "\n".join(exchange.results)))
    return messages


def asking(line: str, opening: Sequence[Message]) -> Message:
    """An episode's first action comes with its opening."""
    return Message.of("user", "\n".join([*(m.text for m in opening if m.speaker != "system"), line]))


def _plain(line: str) -> str:
    return line.strip(" .\n").casefold()
