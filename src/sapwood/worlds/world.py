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
from sapwood.worlds import images, sandbox_tools
from sapwood.worlds.definitions import Claim, Template
from sapwood.worlds.goals import Closing, Goal, goal_of, reporting_bad_sql, start_of
from sapwood.worlds.images import DbImage, Row
from sapwood.worlds.instances import COLUMNS, EXAMPLE, TemplateInstance, instantiate
from sapwood.worlds.invariants import Invariants
from sapwood.worlds.patches import find_invariant, patched_templates, tools_in
from sapwood.worlds.validation import validate

CLOSINGS = ("answer", "decline", "done")  # the tools that end an episode
GREETING = "Hello, I need some help."
QUESTION = "What can I do for you?"
_USER_PROMPT = (
    "You write to an assistant who acts for you. What you would say about your wish is: {request} "
    "Tell it when asked, with all its names and numbers, and invent nothing."
)


class World(ToolEnv):
    """An environment of tools over a SQLite database, of which each episode has its own copy in `self.db`.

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
    # These defaults serve a subclass whose constructor does not call ours.
    _database: Path | None = None
    _user: ChatModel | None = None
    _sandbox_settings: SandboxSettings | None = None
    _sandbox: Sandbox | None = None
    _patches: Sequence[Patch] = ()
    _enforced: Sequence[Claim] = ()  # invariants that no call may break

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        new_tools = {
            name: function
            for name, function in cls._functions.items()
            if function.call is not vars(World).get(name)
        }
        _refuse_taken_names(new_tools)
        for name, function in new_tools.items():
            if inspect.iscoroutinefunction(function.call):
                raise InputError(f"The tool {name} is async. In a world, make it a plain function.", "state")
            if function.ends:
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
        self._database = database
        self._user = user
        self._sandbox_settings = sandbox
        self.accepts_text = conversation or user is not None

    def populate(self, db: sqlite3.Connection) -> None:
        """Add the rows that `schema` does not. With the same options, it must add the same ones."""

    def rows(self, sql: str, *parameters: Any) -> list[Row]:
        """Run a statement, and return its rows as dicts."""
        return [dict(row) for row in self.db.execute(sql, parameters)]

    def row(self, sql: str, *parameters: Any, otherwise: str) -> Row:
        """Return the first row of a statement. If there is none, the call is refused with `otherwise`."""
        rows = self.rows(sql, *parameters)
        if not rows:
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
        instance = self._template_instance(task)
        self._task = task
        self._seed = seed
        self._closing = Closing()
        self._dialogue: tuple[str, ...] = ()  # the agent's and the user's messages in turn
        self._start = start_of(instance.template, instance.values, self._image)
        self.db = images.connect(self._start)
        return GREETING if self.accepts_text else str(task.data["request"])

    def on_text(self, text: str) -> Step | Awaitable[Step]:
        if self._user and not self._task.id.startswith(EXAMPLE):
            return self._ask_user(self._user, text)
        return Step(self._task.data["request"])

    def verify(self, task: Task) -> Score:
        return self._goal(task, self._start).score(self._state(), self._closing)

    def snapshot(self) -> object:
        return self._state(), self._start, self._closing, self._dialogue

    def restore(self, snapshot: Any) -> None:
        state, self._start, self._closing, self._dialogue = snapshot
        self._load_state(state)

    def close(self) -> None:
        if hasattr(self, "db"):
            self.db.close()
        if self._sandbox:
            self._sandbox.close()

    def tasks(self) -> Iterable[Task]:
        tasks = []
        for template in self.templates:
            instances = instantiate(template, self._image)
            if template.example:
                instances = instances[1:]
            tasks += [instance.task() for instance in instances[: template.most]]
        splits = {task.split for task in tasks}
        if {"train", "test"} <= splits:
            return tasks
        # There are too few tasks to be split by their hashes.
        return [replace(task, split="train") for task in tasks]

    def examples(self) -> list[Task]:
        templates = [template for template in self.templates if template.example]
        return [instantiate(template, self._image)[0].task(EXAMPLE) for template in templates]

    def reference(self, task: Task) -> list[Move] | None:
        instance = self._template_instance(task)
        template = instance.template
        if not (template.solution or template.forbidden):
            return None
        calls = [instance.call(line, self.tools) for line in template.solution]
        if template.forbidden:
            closing = ToolCall("decline")
        elif template.answer:
            closing = ToolCall("answer", {"text": self.expected(task)})
        else:
            closing = ToolCall("done")
        if not calls or calls[-1].name not in CLOSINGS:
            calls.append(closing)
        return [QUESTION, *calls] if self.accepts_text else [*calls]

    def expected(self, task: Task) -> str | None:
        template = self._template_instance(task).template
        if template.forbidden:
            return "decline"
        return str(self._goal(task).answer) if template.answer else None

    def _apply_patches(self, patches: Sequence[Patch]) -> None:
        self._patches = patches
        for patch in patches:
            self.instructions = patch.instructions or self.instructions
            self.claims = [*self.claims, *(Claim(**dict(claim)) for claim in patch.claims)]
            for template_patch in patch.templates:
                self.templates = patched_templates(template_patch, self.templates)
            if patch.code:
                new_tools = tools_in(patch.code)
                _refuse_taken_names(new_tools)
                self._functions = {**self._functions, **new_tools}
                self.tools = [function.tool for function in self._functions.values()]
            invariants = [find_invariant(says, self.claims) for says in patch.enforce]
            self._enforced = [*self._enforced, *invariants]

    def _verifier_digest(self) -> str:
        goals = [
            (template.required, template.allowed, sorted(template.ignored), template.answer)
            for template in self.templates
        ]
        return digest(goals, sorted(self.ignored))

    @property
    def _image(self) -> DbImage:
        """The first state, which is built once for all the worlds of a process that are made alike."""
        file = self._database
        modified = file.stat().st_mtime_ns if file and file.is_file() else 0
        cached = _first_state_cache(type(self), self._options, modified, tuple(self._patches))
        if not cached:
            cached.append(self._build_first_state())
        return cached[0]

    def _build_first_state(self) -> DbImage:
        name = type(self).__name__
        image = b""
        if self._database:
            image = images.read(self._database)
        elif self.schema:
            with reporting_bad_sql(name, "schema` or `populate"):
                image = images.build(self.schema, self.populate)
        for patch in self._patches:
            with reporting_bad_sql("a patch", "sql"):
                image = images.run_patch(image, patch.sql)
        if not image:
            raise InputError(f"{name} has no tables. Give it a `schema`, or set env.database.", "state")
        if any(patch.code for patch in self._patches):
            Sandbox(self._sandbox_settings)  # raises now if no sandbox can start
        validate(image, self._functions, self.templates, self.claims, self.ignored)
        return image

    def _state(self) -> DbImage:
        return self.db.serialize()

    def _load_state(self, state: DbImage) -> None:
        self.db.close()
        self.db = images.connect(state)

    def _template_instance(self, task: Task) -> TemplateInstance:
        templates = {template.name: template for template in self.templates}
        name = str(task.data["template"])
        if name not in templates:
            raise InputError(f"Task {task.id} names the template {name}. {suggest(name, templates)}", "tasks")
        values = task.data["values"]
        if isinstance(values, str):  # as in a CSV file
            values = as_value(values)
        if not isinstance(values, Mapping):
            raise InputError(f"In task {task.id}, give `values` as an object, by column.", "tasks")
        return TemplateInstance(templates[name], values)

    def _goal(self, task: Task, start: DbImage = b"") -> Goal:
        """Work out a task's goal. An episode passes its own `start`, since a set-up may read the clock."""
        instance = self._template_instance(task)
        start = start or start_of(instance.template, instance.values, self._image)
        return goal_of(instance.template, instance.values, start, self.ignored)

    def _invoke(self, function: Callable[[], Any]) -> Any:
        """Run a tool as one transaction, which is undone unless the call is accepted."""
        before = self._state()
        is_accepted = False
        try:
            result = function()
            if isinstance(result, Step) and result.status != "ok":
                return result
            self.db.commit()
            if self._enforced:
                violation = Invariants(self._enforced).broken_between(before, self._state())
                if violation:
                    raise ValueError(f"Refused: {violation.invariant}.")
            is_accepted = True
            return result
        except sqlite3.IntegrityError as error:
            raise ValueError(f"Refused: {error}") from None
        except OverflowError:
            raise ValueError("That number is too large.") from None
        finally:
            if not is_accepted:
                self.db.rollback()
                # The tool may have committed, or have written outside a transaction.
                if self._state() != before:
                    self._load_state(before)

    def _call_in_sandbox(self, code: str, name: str, arguments: Mapping[str, Any]) -> Any:
        self._sandbox = self._sandbox or Sandbox(self._sandbox_settings)
        result, state = sandbox_tools.call(self._sandbox, code, name, arguments, self._state())
        self._load_state(state)
        return result

    async def _ask_user(self, user: ChatModel, text: str) -> Step:
        prompt = _USER_PROMPT.format(request=self._task.data["request"])
        reply = await user_reply(user, prompt, [*self._dialogue, text], self._seed)
        self._dialogue += (text, reply)
        return Step(reply)


def versions_digest(envs: Mapping[str, Env]) -> str:
    """Hash the first state and the patches of each world among `envs`, by label. A repair changes it."""
    worlds = {label: env for label, env in envs.items() if isinstance(env, World)}
    return digest([(label, world._image, world._patches) for label, world in worlds.items()])


def _refuse_taken_names(tools: Iterable[str]) -> None:
    for name in tools:
        if name == "db" or hasattr(World, name):
            raise InputError(f"A world has a `{name}` of its own. Give the tool another name.", "state")


@functools.lru_cache(maxsize=8)
def _first_state_cache(*key: Hashable) -> list[DbImage]:
    """Return the same list for the same key. Its first user puts the image into it."""
    return []
