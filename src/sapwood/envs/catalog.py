"""From `[env]` in a recipe to a class, its checked options and its tasks."""

import importlib.util
import inspect
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import GenericAlias
from typing import Any, get_args, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from sapwood.core.digest import digest
from sapwood.core.env import Env
from sapwood.core.errors import InputError, Part, suggest
from sapwood.core.task import Split, Task
from sapwood.envs.directory import Directory
from sapwood.recipes.settings import EnvSettings

BUILTIN: dict[str, type[Env]] = {"directory": Directory}


@dataclass(frozen=True)
class EnvSource:
    """Makes a new environment for each episode."""

    settings: EnvSettings
    kind: type[Env]
    options: Mapping[str, Any]

    def __call__(self) -> Env:
        return self.kind(**self.options)

    def code_digest(self) -> str:
        return digest(Path(inspect.getfile(self.kind)).read_bytes().decode(errors="replace").splitlines())

    def verifier_digest(self) -> str:
        return digest(inspect.getsource(self.kind.verify))


@dataclass(frozen=True)
class TaskSet:
    """An environment's tasks, and an instance to ask about them that never plays an episode."""

    source: EnvSource
    env: Env
    tasks: Sequence[Task]

    def split(self, name: Split) -> list[Task]:
        return [task for task in self.tasks if task.split == name]

    def digest(self) -> str:
        return digest([(task.id, task.split, dict(task.data)) for task in self.tasks])


def find_env(settings: EnvSettings) -> EnvSource:
    kind = BUILTIN.get(settings.name) or _import_class(settings.name)
    if missing := sorted(kind.__abstractmethods__):
        raise InputError(f"{settings.name} lacks {', '.join(missing)}. Define these methods.", "state")
    return EnvSource(settings, kind, _checked_options(kind, settings.options))


def load_tasks(source: EnvSource) -> TaskSet:
    try:
        env = source()
    except Exception as error:
        raise _user_error(f"{source.settings.name} could not be made", error, "state") from error
    try:
        tasks = list(env.tasks())
    except Exception as error:
        raise _user_error(f"{source.settings.name}.tasks() failed", error, "tasks") from error
    _check_tasks(tasks)
    return TaskSet(source, env, tasks)


def _import_class(name: str) -> type[Env]:
    file, colon, class_name = name.rpartition(":")
    if not colon:
        raise InputError(
            f"env.name: there is no environment {name}. {suggest(name, BUILTIN)} "
            "Name your own as file.py:ClassName."
        )
    path = Path(file).resolve()
    if not path.is_file() or path.suffix != ".py":
        raise InputError(f"env.name: {file} is not a Python file. Check the path.")
    module_name = f"sapwood_env_{digest(str(path), path.read_bytes())}"
    if module_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(module_name, path)
        assert spec and spec.loader
        sys.modules[module_name] = importlib.util.module_from_spec(spec)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # so that it can import its neighbours
        try:
            spec.loader.exec_module(sys.modules[module_name])
        except Exception as error:
            del sys.modules[module_name]
            raise _user_error(f"{path} could not be imported", error, "state") from error
    found = {
        key: value
        for key, value in vars(sys.modules[module_name]).items()
        if isinstance(value, type) and issubclass(value, Env) and value is not Env
    }
    if class_name not in found:
        mend = suggest(class_name, found) if found else "Define a subclass of sapwood.Env there."
        raise InputError(f"env.name: {path} has no environment {class_name}. {mend}")
    return found[class_name]


def _checked_options(kind: type[Env], options: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(kind).parameters
    named = {name: p for name, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    try:
        hints = get_type_hints(kind.__init__)
    except NameError:  # annotations that exist only for a type checker
        hints = {}
    checked = {}
    for name, value in options.items():
        if name not in named and not takes_any:
            raise InputError(
                f"Unknown key env.{name}. {suggest(f'env.{name}', (f'env.{n}' for n in ['name', *named]))}"
            )
        # In a tuple, as pydantic takes no config beside a bare dataclass or model.
        hint: Any = GenericAlias(tuple, hints.get(name, Any))
        adapter = TypeAdapter(hint, config=ConfigDict(arbitrary_types_allowed=True))
        try:
            (checked[name],) = adapter.validate_python((value,))
        except ValidationError as error:
            raise InputError(f"env.{name} cannot be {value!r:.80}. {error.errors()[0]['msg']}.") from None
    for name, parameter in named.items():
        if name not in options and parameter.default is parameter.empty:
            raise InputError(f"env.{name} is missing. Add it to the recipe, or pass --set env.{name}=...")
    return checked


def _check_tasks(tasks: Sequence[Task]) -> None:
    ids: set[str] = set()
    first_with_data: dict[str, Task] = {}
    for task in tasks:
        if not (isinstance(task, Task) and isinstance(task.id, str) and isinstance(task.data, Mapping)):
            raise InputError(f"tasks() gave {task!r:.80}. Give sapwood.Task(id: str, data: dict).", "tasks")
        if task.split not in get_args(Split):
            raise InputError(
                f"Task {task.id} has split {task.split}. {suggest(task.split, get_args(Split))}", "tasks"
            )
        if task.id in ids:
            raise InputError(f"Two tasks have the id {task.id}. Give each its own.", "tasks")
        ids.add(task.id)
        twin = first_with_data.setdefault(digest(dict(task.data)), task)
        if twin.split != task.split:
            raise InputError(
                f"Tasks {twin.id} ({twin.split}) and {task.id} ({task.split}) hold the same data. "
                "Keep each task in one split.",
                "tasks",
            )


def _user_error(what: str, error: Exception, part: Part) -> InputError:
    """One line, which ends with where in the user's code the error arose."""
    frame = error.__traceback__
    while frame and frame.tb_next:
        frame = frame.tb_next
    place = ""
    if frame and not isinstance(error, SyntaxError):  # whose message has the place already
        place = f" ({Path(frame.tb_frame.f_code.co_filename).name}, line {frame.tb_lineno})"
    return InputError(f"{what}: {type(error).__name__}: {error}{place}.", part)
