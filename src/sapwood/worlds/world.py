"""The environment that a world's author derives from."""

import functools
import inspect
import sqlite3
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from sapwood.chat.calls import as_value
from sapwood.chat.models import ChatModel
from sapwood.config.patches import Patch
from sapwood.core.digest import digest
from sapwood.core.env import Env, Move, Step, ToolCall
from sapwood.core.episode import Score
from sapwood.core.errors import InputError, suggest
from sapwood.core.task import Task
from sapwood.envs.simulated_user import user_reply
from sapwood.envs.tools import ToolEnv, tool
from sapwood.sandbox import Sandbox, SandboxSettings
from sapwood.worlds import images, patching, sandbox_tools
from sapwood.worlds.definitions import Claim, Template
from sapwood.worlds.goals import Closing, Goal, goal_of, sql_of, start_of
from sapwood.worlds.images import DbImage, Row
from sapwood.worlds.instances import COLUMNS, EXAMPLE, TemplateInstance, instantiate
from sapwood.worlds.invariants import Invariants
from sapwood.worlds.validation import validate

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

    schema: str = ""  # an SQL script, which may also insert rows
    templates: Sequence[Template] = ()
    claims: Sequence[Claim] = ()
    ignored: Collection[str] = ()  # each `table` or `table.column` whose changes never count
    columns = COLUMNS
    db: sqlite3.Connection
    _options: str
    _database: Path | None = None  # for a subclass whose constructor does not call ours
    _user: ChatModel | None = None
    _sandbox_settings: SandboxSettings | None = None
    _sandbox: Sandbox | None = None
    _patches: Sequence[Patch] = ()
    _enforced: Sequence[Claim] = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        own = {name: one for name, one in cls._functions.items() if one.call is not vars(World).get(name)}
        refuse_taken_names(own)
        for name, one in own.items():
            if inspect.iscoroutinefunction(one.call):
                raise InputError(f"The tool {name} is async. In a world, make it a plain function.", "state")
            if one.ends:
                raise InputError(
                    f"Only {', '.join(CLOSINGS)} end a world's episode. Take `ends` off {name}.", "state"
                )

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        world = super().__new__(cls)
        world._options = repr((arguments, options))  # worlds that are made alike share their first state
        return world

    def __init__(
        self,
        database: Path | None = None,
        conversation: bool = False,
        user: ChatModel | None = None,
        sandbox: SandboxSettings | None = None,
    ) -> None:
        self._database, self._user, self._sandbox_settings = database, user, sandbox
        self.accepts_text = conversation or user is not None

    def populate(self, db: sqlite3.Connection) -> None:
        """Add the rows that `schema` does not. With the same options, it must add the same ones."""

    def rows(self, sql: str, *parameters: Any) -> list[Row]:
        """Run a statement, and give its rows as dicts."""
        return [dict(row) for row in self.db.execute(sql, parameters)]

    def row(self, sql: str, *parameters: Any, otherwise: str) -> Row:
        """The first row of a statement. If there is none, the call is refused with `otherwise`."""
        if not (rows := self.rows(sql, *parameters)):
            raise ValueError(otherwise)
        return rows[0]

    @tool(ends=True)
    def answer(self, text: str) -> None:
        """End with the answer to the question: only the name or number."""
        self._closing = Closing(answer=text)

    @tool(ends=True)
    def done(self) -> None:
        """End, with the request carried out."""

    @tool(ends=True)
    def decline(self) -> None:
        """End, as the rules forbid the request."""
        self._closing = Closing(declined=True)

    def reset(self, task: Task, seed: int) -> str:
        filling = self._template_instance(task)
        self._task, self._seed, self._closing = task, seed, Closing()
        self._said: tuple[str, ...] = ()  # by the agent and the user in turn
        self._start = start_of(filling.template, filling.values, self._image)
        self.db = images.connect(self._start)
        return GREETING if self.accepts_text else str(task.data["request"])

    def on_text(self, text: str) -> Step | Awaitable[Step]:
        if self._user and not self._task.id.startswith(EXAMPLE):
            return self._ask(self._user, text)
        return Step(self._task.data["request"])

    def verify(self, task: Task) -> Score:
        return self._goal(task, self._start).score(self._state(), self._closing)

    def snapshot(self) -> object:
        return self._state(), self._start, self._closing, self._said

    def restore(self, snapshot: Any) -> None:
        state, self._start, self._closing, self._said = snapshot
        self._enter(state)

    def close(self) -> None:
        if hasattr(self, "db"):
            self.db.close()
        if self._sandbox:
            self._sandbox.close()

    def _apply_patches(self, patches: Sequence[Patch]) -> None:
        self._patches = patches
        for patch in patches:
            self.instructions = patch.instructions or self.instructions
            self.claims = [*self.claims, *(Claim(**dict(claim)) for claim in patch.claims)]
            for changes in patch.templates:
                self.templates = patching.patched_templates(changes, self.templates)
            if patch.code:
                new_tools = patching.tools_in(patch.code)
                refuse_taken_names(new_tools)
                self._functions = {**self._functions, **new_tools}
                self.tools = [function.tool for function in self._functions.values()]
            invariants = [patching.find_invariant(says, self.claims) for says in patch.enforce]
            self._enforced = [*self._enforced, *invariants]

    def _verifier_digest(self) -> str:
        goals = [
            (template.required, template.allowed, sorted(template.ignored), template.answer)
            for template in self.templates
        ]
        return digest(goals, sorted(self.ignored))

    def tasks(self) -> Iterable[Task]:
        rows = [instantiate(one, self._image)[one.example :][: one.most] for one in self.templates]
        tasks = [filling.task() for own in rows for filling in own]
        if {"train", "test"} <= {task.split for task in tasks}:
            return tasks
        return [replace(task, split="train") for task in tasks]  # too few to be split by chance

    def examples(self) -> list[Task]:
        return [instantiate(one, self._image)[0].task(EXAMPLE) for one in self.templates if one.example]

    def reference(self, task: Task) -> list[Move] | None:
        filling = self._template_instance(task)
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
        template = self._template_instance(task).template
        if template.forbidden:
            return "decline"
        return str(self._goal(task).answer) if template.answer else None

    @property
    def _image(self) -> DbImage:
        file = self._database
        modified = file.stat().st_mtime_ns if file and file.is_file() else 0
        if not (kept := _place_for(type(self), self._options, modified, tuple(self._patches))):
            kept.append(self._first_state())
        return kept[0]

    def _first_state(self) -> DbImage:
        name, image = type(self).__name__, b""
        if self._database:
            image = images.read(self._database)
        elif self.schema:
            with sql_of(name, "schema` or `populate"):
                image = images.built(self.schema, self.populate)
        for patch in self._patches:
            with sql_of("a patch", "sql"):
                image = images.patched(image, patch.sql)
        if not image:
            raise InputError(f"{name} has no tables. Give it a `schema`, or set env.database.", "state")
        if any(patch.code for patch in self._patches):
            Sandbox(self._sandbox_settings)  # which says so if it cannot start
        validate(image, self._functions, self.templates, self.claims, self.ignored)
        return image

    def _state(self) -> DbImage:
        return self.db.serialize()

    def _enter(self, state: DbImage) -> None:
        self.db.close()
        self.db = images.connect(state)

    def _template_instance(self, task: Task) -> TemplateInstance:
        named, name = {template.name: template for template in self.templates}, str(task.data["template"])
        if name not in named:
            raise InputError(f"Task {task.id} names the template {name}. {suggest(name, named)}", "tasks")
        if isinstance(values := task.data["values"], str):  # as in a CSV file
            values = as_value(values)
        if not isinstance(values, Mapping):
            raise InputError(f"In task {task.id}, give `values` as an object, by column.", "tasks")
        return TemplateInstance(named[name], values)

    def _goal(self, task: Task, start: DbImage = b"") -> Goal:
        """An episode has its own `start`, as a set-up may read the clock."""
        template, values = (filling := self._template_instance(task)).template, filling.values
        return goal_of(template, values, start or start_of(template, values, self._image), self.ignored)

    def _invoke(self, function: Callable[[], Any]) -> Any:
        before, is_accepted = self._state(), False
        try:
            if isinstance(result := function(), Step) and result.status != "ok":
                return result
            self.db.commit()
            if self._enforced and (
                broken := Invariants(self._enforced).broken_between(before, self._state())
            ):
                raise ValueError(f"Refused: {broken.invariant}.")
            is_accepted = True
            return result
        except sqlite3.IntegrityError as error:
            raise ValueError(f"Refused: {error}") from None
        except OverflowError:
            raise ValueError("That number is too large.") from None
        finally:
            if not is_accepted:
                self.db.rollback()
                if self._state() != before:  # it has committed, or has written outside a transaction
                    self._enter(before)

    def _in_the_sandbox(self, code: str, name: str, arguments: Mapping[str, Any]) -> Any:
        self._sandbox = self._sandbox or Sandbox(self._sandbox_settings)
        result, state = sandbox_tools.call(self._sandbox, code, name, arguments, self._state())
        self._enter(state)
        return result

    async def _ask(self, user: ChatModel, text: str) -> Step:
        role = _ROLE.format(request=self._task.data["request"])
        reply = await user_reply(user, role, [*self._said, text], self._seed)
        self._said += (text, reply)
        return Step(reply)


def versions_digest(envs: Mapping[str, Env]) -> str:
    """Hash the first state and the patches of each world among `envs`, by label. A repair changes it."""
    worlds = {label: env for label, env in envs.items() if isinstance(env, World)}
    return digest([(label, world._image, world._patches) for label, world in worlds.items()])


def refuse_taken_names(tools: Iterable[str]) -> None:
    if taken := [name for name in tools if name == "db" or hasattr(World, name)]:
        raise InputError(f"A world has a `{taken[0]}` of its own. Give the tool another name.", "state")


@functools.lru_cache(maxsize=8)
def _place_for(*_: Hashable) -> list[DbImage]:
    return []
