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
from sapwood.harness.conversation import SamplingContext

ENVIRONMENT_ROLE = "environment"
SIMULATOR_INSTRUCTIONS = "You are the environment. Reply with the result of each action."


@dataclass(frozen=True)
class Simulator:
    """The model that plays an environment, and all that it knows of it.

    That model is `frozen_model` if there is one. Otherwise it is `client`, whose turns can be trained.
    """

    client: ModelClient
    tools: Sequence[Tool]
    examples: Sequence[ScriptedEpisode]  # real calls with their results
    max_tokens: int
    temperature: float
    frozen_model: ChatModel | None = None

    def as_line(self, move: Move) -> str:
        return as_reply(move, LineFormat(self.tools))

    def first_messages(self) -> list[Message]:
        """The instructions and the examples, in which the user acts and the assistant gives the results."""
        usages = [f"{usage(tool)}." for tool in self.tools]
        messages = [Message.of("system", " ".join([SIMULATOR_INSTRUCTIONS, *usages]))]
        for example in self.examples:
            answered = example.exchanges[:-1] if example.done else example.exchanges
            for index, exchange in enumerate(answered):
                opening = example.opening if index == 0 else ()
                messages.append(_action_message(self.as_line(exchange.move), opening))
                messages.append(Message.of("assistant", "\n".join(exchange.results)))
        return messages

    def ends_episode(self, call: ToolCall) -> bool:
        """Whether the examples use the call's tool, and only ever to end an episode."""
        was_final = []
        for example in self.examples:
            for exchange in example.exchanges:
                if isinstance(exchange.move, ToolCall) and exchange.move.name == call.name:
                    was_final.append(example.done and exchange is example.exchanges[-1])
        return bool(was_final) and all(was_final)


@dataclass
class SimulatedEnv:
    """One episode's environment, whose results a simulator makes up.

    Its score is no verifier's: it says only whether the moves of `checklist` were made, in order.
    """

    simulator: Simulator
    task: Task
    opening: Sequence[Message]
    checklist: Sequence[Move] = ()
    actions: list[Action] = field(default_factory=list)
    results: list[str] = field(default_factory=list)  # an action that ended the episode has none
    _checked_off: int = 0

    @property
    def turns(self) -> list[Turn]:
        """The simulator's own turns."""
        return [replace(turn, role=ENVIRONMENT_ROLE) for turn in self._context.turns]

    async def reset(self, seed: int) -> tuple[Message, ...]:
        simulator = self.simulator
        self.seed = seed
        self._messages = simulator.first_messages()
        self._messages_sent = 0
        self._context = SamplingContext(derive_seed(seed, ENVIRONMENT_ROLE), simulator.temperature)
        self._conversation = simulator.client.with_token_cap(simulator.max_tokens).new_conversation()
        return tuple(self.opening)

    async def step(self, action: Action) -> Step:
        lines = [self.simulator.as_line(move) for move in action.calls or [action.text]]
        for line in lines:
            self._check_off(line)
        opening = () if self.actions else self.opening  # the simulator reads it with the first action
        self.actions.append(action)
        is_complete = bool(self.checklist) and self._checked_off == len(self.checklist)
        if is_complete or any(map(self.simulator.ends_episode, action.calls)):
            return Step(("",), done=True)
        results = []
        for line in lines:
            results.append(await self._simulate(_action_message(line, opening)))
            opening = ()
        self.results.append("\n".join(results))
        return Step(results, done=not all(results))

    async def verify(self) -> Score:
        numbers = range(1, len(self.checklist) + 1)
        checks = {f"move {number}": number <= self._checked_off for number in numbers}
        return Score(float(all(checks.values())), assertions=checks)

    async def finish(self) -> Score:
        return await self.verify()

    def refuse(self, call: BadCall) -> str:
        return call.observation

    async def allowed_actions(self) -> Sequence[Move]:
        raise Outage("harness", "an imagined environment lists no actions")

    def checked_score(self, result: Any, source: str) -> Score:
        raise Outage("harness", f"{source} scores itself, and so plays no imagined environment")

    async def call(self, method: str, *arguments: Any) -> Any:
        return None

    def _check_off(self, line: str) -> None:
        if self._checked_off < len(self.checklist):
            expected = self.simulator.as_line(self.checklist[self._checked_off])
            if _normalised(line) == _normalised(expected):
                self._checked_off += 1

    async def _simulate(self, action: Message) -> str:
        """The result that the simulator gives for an action. It is empty if its context is full."""
        self._messages.append(action)
        if self.simulator.frozen_model:
            text = await self._ask_frozen_model(self.simulator.frozen_model)
        else:
            text = await self._ask_policy()
        self._messages.append(Message.of("assistant", text))
        self._messages_sent = len(self._messages)
        return text.strip()

    async def _ask_frozen_model(self, model: ChatModel) -> str:
        seed = derive_seed(self._context.seed, len(self._messages))
        try:
            return await model.reply(
                self._messages, self.simulator.max_tokens, self._context.temperature, seed
            )
        except RunError as error:
            raise Outage("model", str(error)) from None

    async def _ask_policy(self) -> str:
        turn = await self._conversation.reply(self._messages[self._messages_sent :], self._context)
        if turn is None:
            return ""
        self._context.turns.append(turn)
        return without_reasoning(turn.reply, self._conversation.prefill)


def _action_message(line: str, opening: Sequence[Message]) -> Message:
    texts = [message.text for message in opening if message.speaker != "system"]
    return Message.of("user", "\n".join([*texts, line]))


def _normalised(line: str) -> str:
    return line.strip(" .\n").casefold()
