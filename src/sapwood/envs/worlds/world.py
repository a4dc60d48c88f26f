"""The environment that a world's author derives from."""

import functools
import inspect
import sqlite3
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from sapwood.chat.models import ChatModel
from sapwood.core.env import Move, Step, ToolCall
from sapwood.core.episode import Score
from sapwood.core.errors import InputError, suggest
from sapwood.core.task import Task
from sapwood.envs.simulated_user import user_reply
from sapwood.envs.tools import ToolEnv, tool
from sapwood.envs.worlds import images
from sapwood.envs.worlds.definitions import Claim, Template
from sapwood.envs.worlds.filling import COLUMNS, EXAMPLE, Filling, fillings
from sapwood.envs.worlds.goals import Closing, Goal, goal_of, sql_of, start_of
from sapwood.envs.worlds.images import Image, Row
from sapwood.envs.worlds.validation import validate

CLOSINGS = ("answer", "decline", "done")
GREETING, QUESTION = "Hello, I need some help.", "What can I do for you?"
_ROLE = (
    "You write to an assistant who acts for you. What you would say about your wish is: {request} "
    "Tell it when asked, with all its names and numbers, and invent nothing."
)


class World(ToolEnv):
    """Tools over a SQLite database, of which each episode has its own copy in `self.db`.

    A call is one transaction. It is refused, and changes nothing, if it raises `ValueError` or breaks a
    constraint. With `conversation`, the agent has to ask for the request; `user` is a model to tell it.
    """

    schema: ClassVar[str] = ""  # an SQL script, which may also insert rows
    templates: ClassVar[Sequence[Template]] = ()
    claims: ClassVar[Sequence[Claim]] = ()
    ignored: ClassVar[Collection[str]] = ()  # each `table` or `table.column` whose changes never count
    columns = COLUMNS
    db: sqlite3.Connection
    _database: Path | None = None  # for a subclass whose constructor does not call ours
    _user: ChatModel | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if waiting := [name for name, one in cls._functions.items() if inspect.iscoroutinefunction(one.call)]:
            raise InputError(
                f"The tool {waiting[0]} is async. In a world, make it a plain function.", "state"
            )

    def __init__(
        self, database: Path | None = None, conversation: bool = False, user: ChatModel | None = None
    ) -> None:
        self._database, self._user = database, user
        self.accepts_text = conversation or user is not None

    @staticmethod
    def populate(db: sqlite3.Connection) -> None:
        """Add the rows that `schema` does not. It must add the same ones every time."""

    def rows(self, sql: str, *parameters: Any) -> list[Row]:
        """Run a statement, and give its rows as dicts."""
        return self.db.execute(sql, parameters).fetchall()

    def row(self, sql: str, *parameters: Any, otherwise: str) -> Row:
        """The first row of a statement. If there is none, the call is refused with `otherwise`."""
        if not (rows := self.rows(sql, *parameters)):
            raise ValueError(otherwise)
        return rows[0]

    @tool(ends=True)
    def answer(self, text: str) -> None:
        """End with the answer to the question."""
        self._closing = Closing(answer=text)

    @tool(ends=True)
    def done(self) -> None:
        """End, with the request carried out."""

    @tool(ends=True)
    def decline(self) -> None:
        """End, as the rules forbid the request."""
        self._closing = Closing(declined=True)

    def reset(self, task: Task, seed: int) -> str:
        filling = self._filling(task)
        self._task, self._seed, self._closing = task, seed, Closing()
        self._said: tuple[str, ...] = ()  # by the agent and the user in turn
        self.db = images.connect(start_of(filling.template, filling.values, self._image))
        return GREETING if self.accepts_text else str(task.data["request"])

    def on_text(self, text: str) -> Step | Awaitable[Step]:
        if self._user and not self._task.id.startswith(EXAMPLE):
            return self._ask(self._user, text)
        return Step(self._task.data["request"])

    def verify(self, task: Task) -> Score:
        return self._goal(task).score(self._state(), self._closing)

    def snapshot(self) -> object:
        return self._state(), self._closing, self._said

    def restore(self, snapshot: Any) -> None:
        state, self._closing, self._said = snapshot
        self._enter(state)

    def close(self) -> None:
        if hasattr(self, "db"):
            self.db.close()

    def tasks(self) -> Iterator[Task]:
        for template in self.templates:
            yield from (
                one.task() for one in fillings(template, self._image)[template.example :][: template.most]
            )

    def examples(self) -> list[Task]:
        return [fillings(one, self._image)[0].task(EXAMPLE) for one in self.templates if one.example]

    def reference(self, task: Task) -> list[Move] | None:
        filling = self._filling(task)
        if not (filling.template.solution or filling.template.forbidden):
            return None
        calls = [filling.call(line, self.tools) for line in filling.template.solution]
        if filling.template.forbidden:
            closing = ToolCall("decline")
        else:
            closing = (
                ToolCall("answer", {"text": self.expected(task)})
                if filling.template.answer
                else ToolCall("done")
            )
        is_closed = bool(calls) and calls[-1].name in CLOSINGS
        return [*[QUESTION] * self.accepts_text, *calls, *[closing] * (not is_closed)]

    def expected(self, task: Task) -> str | None:
        template = self._filling(task).template
        if template.forbidden:
            return "decline"
        return str(self._goal(task).answer) if template.answer else None

    @property
    def _image(self) -> Image:
        file = self._database
        return _first_state(type(self), file, file.stat().st_mtime_ns if file and file.is_file() else 0)

    def _state(self) -> Image:
        return self.db.serialize()

    def _enter(self, state: Image) -> None:
        self.db.close()
        self.db = images.connect(state)

    def _filling(self, task: Task) -> Filling:
        named, name = {template.name: template for template in self.templates}, str(task.data["template"])
        if name not in named:
            raise InputError(f"Task {task.id} names the template {name}. {suggest(name, named)}", "tasks")
        if not isinstance(task.data["values"], Mapping):
            raise InputError(f"In task {task.id}, give `values` as an object, by column.", "tasks")
        return Filling(named[name], task.data["values"])

    def _goal(self, task: Task) -> Goal:
        filling = self._filling(task)
        return goal_of(filling.template, filling.values, self._image, self.ignored)

    def _invoke(self, function: Callable[[], Any]) -> Any:
        try:
            with self.db:
                if isinstance(result := function(), Step) and result.status != "ok":
                    self.db.rollback()
                return result
        except sqlite3.IntegrityError as error:
            raise ValueError(f"Refused: {error}") from None
        except OverflowError:
            raise ValueError("That number is too large.") from None

    async def _ask(self, user: ChatModel, text: str) -> Step:
        role = _ROLE.format(request=self._task.data["request"])
        reply = await user_reply(user, role, [*self._said, text], self._seed)
        self._said += (text, reply)
        return Step(reply)


@functools.lru_cache(maxsize=8)
def _first_state(kind: type[World], database: Path | None, modified: int) -> Image:
    if database:
        image = images.read(database)
    elif not kind.schema:
        raise InputError(f"{kind.__name__} has no tables. Give it a `schema`, or set env.database.", "state")
    else:
        with sql_of(kind.__name__, "schema` or `populate"):
            image = images.built(kind.schema, kind.populate)
    validate(image, kind.tools, kind.templates, kind.claims, kind.ignored)
    return image
