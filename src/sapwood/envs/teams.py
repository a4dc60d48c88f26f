"""Several agents in one episode. docs/teams.md is the guide."""

import copy
import inspect
import re
from abc import abstractmethod
from collections.abc import Awaitable, Generator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from sapwood.core.env import Action, Env, Step
from sapwood.core.episode import AGENT, player_name
from sapwood.core.errors import InputError, suggest
from sapwood.core.task import Task
from sapwood.envs.tools import ToolEnv

_ROLE_NAME = re.compile(r"[a-z0-9_-]{1,40}")  # it may go into the name of a file


@dataclass(frozen=True)
class Role:
    """A kind of agent in a team. `tools` names the `@tool` methods that it may call."""

    instructions: str = ""
    tools: Sequence[str] = ()
    frozen: bool = False  # unless the recipe says otherwise


@dataclass(frozen=True)
class Ask:
    """A message to one player, which no other sees. Each `seat` of a role has a history of its own."""

    role: str
    text: str
    _: KW_ONLY
    options: Sequence[str] = ()  # if there are any, the script gets one of them
    seat: int = 0

    @property
    def player(self) -> str:
        return player_name(self.role, self.seat)


@dataclass(frozen=True)
class TeamRound:
    """The asks of one `yield` that still have no reply."""

    number: int
    asks: tuple[Ask, ...]


Script = Generator[Ask | Sequence[Ask], Any, None]


class Team(ToolEnv):
    """An environment of several agents. Define `roles`, `play` and `verify`.

    To fixed replies, such as those of `reference`, it looks like one agent that takes every turn in order.
    """

    roles: Mapping[str, Role] = {}
    accepts_cut_replies = True  # a message that is cut short is still a message
    acting: Ask  # for a tool to know who calls it

    @abstractmethod
    def play(self, task: Task, seed: int) -> Script:
        """Yield an `Ask` to get its reply as an `Action`, or a list of them for players who act at once."""

    def shape(self, name: str, reward: float) -> None:
        """Add shaping for the whole team, for the replies that have just come."""
        self.__shaping[name] = self.__shaping.get(name, 0.0) + reward

    @property
    def unanswered(self) -> tuple[Ask, ...]:
        """In `verify`: the asks that got no usable reply, if a limit ended the episode before its script."""
        return tuple(ask for ask in self.__asks if ask.player not in self.__replies)

    # The rest is not public.

    def reset(self, task: Task, seed: int) -> str:
        # The names are mangled, so that they cannot clash with those of a user's subclass.
        self.__script = self.play(task, seed)
        self.__round_number = 0
        self.__shaping: dict[str, float] = {}
        self.__resume(None)
        if not self.unanswered:
            raise ValueError("play asked nobody; yield an Ask")
        return self.unanswered[0].text

    def present_round(self) -> TeamRound:
        return TeamRound(self.__round_number, self.unanswered)

    def allowed_actions(self) -> Sequence[str] | None:
        return list(self.unanswered[0].options) or None

    def step(self, action: Action) -> Step | Awaitable[Step]:
        # A fixed reply names no player, and answers the first open ask.
        ask = next(ask for ask in self.unanswered if action.role in (ask.player, AGENT))
        self.acting = ask
        if action.calls:
            step = super().step(action)
            if isinstance(step, Step):
                return self.__after_tools(ask, action, step)
            return self.__after_async_tools(ask, action, step)
        if not ask.options:
            return self.__record_reply(ask, action, Step())
        option = _matching_option(action.text, ask.options)
        if option is None:
            return Step(f"Reply with one of: {', '.join(ask.options)}", status="invalid")
        return self.__record_reply(ask, replace(action, text=option), Step())

    def as_role(self, name: str) -> Env:
        """A copy with only this role's instructions and tools, from which a harness builds its prompt."""
        role = self.roles[name]
        view = copy.copy(self)
        functions = [self._functions[tool] for tool in role.tools]
        view.instructions = "\n\n".join(filter(None, [self.instructions, role.instructions]))
        view.tools = [function.tool for function in functions]
        view.accepts_text = not any(function.ends for function in functions)
        return view

    def __after_tools(self, ask: Ask, action: Action, step: Step) -> Step:
        # In a team, a tool that `ends` ends only the player's turn.
        return self.__record_reply(ask, action, step) if step.done else self.__with_shaping(step)

    async def __after_async_tools(self, ask: Ask, action: Action, step: Awaitable[Step]) -> Step:
        return self.__after_tools(ask, action, await step)

    def __record_reply(self, ask: Ask, reply: Action, step: Step) -> Step:
        self.__replies[ask.player] = reply
        if not self.unanswered:
            replies = [self.__replies[answered.player] for answered in self.__asks]
            self.__resume(replies if self.__yielded_list else replies[0])
        return self.__with_shaping(replace(step, done=not self.unanswered))

    def __with_shaping(self, step: Step) -> Step:
        for name, reward in step.shaping.items():
            self.shape(name, reward)
        step = replace(step, shaping=self.__shaping)
        self.__shaping = {}
        return step

    def __resume(self, replies: Action | list[Action] | None) -> None:
        """Run the script up to its next asks. At its end there are none."""
        try:
            yielded = self.__script.send(replies)
            while not yielded and isinstance(yielded, Sequence):  # an empty list is answered at once
                yielded = self.__script.send([])
        except StopIteration:
            yielded = ()
        self.__yielded_list = not isinstance(yielded, Ask)
        self.__round_number += 1
        self.__asks = _checked_asks(yielded, self.roles)
        self.__replies: dict[str, Action] = {}


def check_team(team: Team, name: str) -> None:
    """Raise `InputError` if the team's script or one of its roles cannot be played."""
    if not inspect.isgeneratorfunction(team.play):
        raise InputError(f"{name}.play must be a plain generator. Write `def`, and yield an Ask.", "state")
    if not (isinstance(team.roles, Mapping) and team.roles):
        raise InputError(f'{name} has no roles. Give it some, as in roles = {{"solver": Role()}}.', "state")
    tools = [tool.name for tool in team.tools]
    for label, role in team.roles.items():
        problem = _role_problem(label, role, tools)
        if problem:
            raise InputError(f"The role {label!r:.60} of {name} {problem}", "state")


def _role_problem(label: str, role: Role, tools: Sequence[str]) -> str | None:
    if label == AGENT or not _ROLE_NAME.fullmatch(str(label)):
        return f"cannot have that name. Use up to 40 of a-z, 0-9, _ and -, and not {AGENT}."
    if not isinstance(role, Role) or isinstance(role.tools, str):
        return 'must be a sapwood.Role, such as Role("Look it up.", tools=["search"]).'
    for tool in role.tools:
        if tool not in tools:
            fix = suggest(str(tool), tools) if tools else "Define it as a @tool method."
            return f"names {tool}, which is no tool. {fix}"
    return None


def append_ask(results: Sequence[str], ask: str) -> tuple[str, ...]:
    """A player gets the results of its last move together with its next ask."""
    last = "\n".join(filter(None, [*results[-1:], ask]))
    return (*results[:-1], last)


def _checked_asks(yielded: Any, roles: Mapping[str, Role]) -> tuple[Ask, ...]:
    asks = tuple(yielded) if isinstance(yielded, list | tuple) else (yielded,)
    for ask in asks:
        if not (isinstance(ask, Ask) and isinstance(ask.text, str) and isinstance(ask.seat, int)):
            raise ValueError(f"play yielded {ask!r:.80}; yield Ask(role, text), or a list of them")
        if ask.role not in roles:
            raise ValueError(
                f"play asked {ask.role!r:.60}, which is no role. {suggest(str(ask.role), roles)}"
            )
        if not (isinstance(ask.options, list | tuple) and all(isinstance(text, str) for text in ask.options)):
            raise ValueError(f"an Ask has the options {ask.options!r:.80}; give a list of texts")
    if len({ask.player for ask in asks}) < len(asks):
        raise ValueError("play asked one player twice at once; give each Ask of a role its own seat")
    return tuple(replace(ask, options=tuple(ask.options)) for ask in asks)


def _matching_option(reply: str, options: Sequence[str]) -> str | None:
    """The option that a reply gives, exactly or else but for case, brackets and quotes."""
    if reply in options:
        return reply
    for option in options:
        if _plain(option) == _plain(reply):
            return option
    return None


def _plain(text: str) -> str:
    return text.strip().strip("[]'\".").casefold()
