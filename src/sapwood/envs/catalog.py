"""From `[env]` in a recipe to a class and its checked options."""

import inspect
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sapwood.chat.models import ChatModel
from sapwood.config.settings import BLANK_WORLD, EnvSettings
from sapwood.core.digest import digest
from sapwood.core.env import Env
from sapwood.core.errors import InputError, suggest
from sapwood.core.plugins import installed, load_installed
from sapwood.core.task import NamedFile
from sapwood.core.user_code import import_named, named_parameters, source_digest
from sapwood.envs.options import LoadLocal, checked_options
from sapwood.envs.rewards import Rewards
from sapwood.envs.user_files import files_named_in, user_files
from sapwood.worlds import patching
from sapwood.worlds.world import World

# Imported by name when a recipe asks for one, so that the trainer depends on none of them.
BUILTIN = {
    "babyai": "sapwood.adapters.babyai:BabyAI",
    "bfcl": "sapwood.adapters.bfcl:Bfcl",
    "booking": "sapwood.tasks.booking:Booking",
    "browser": "sapwood.tasks.browser:Browser",
    "code": "sapwood.tasks.code:Code",
    "directory": "sapwood.tasks.directory:Directory",
    "dispatch": "sapwood.tasks.dispatch:Dispatch",
    "errand": "sapwood.tasks.errand:Errand",
    "grounding": "sapwood.tasks.grounding:Grounding",
    "gymnasium": "sapwood.adapters.gymnasium:Gymnasium",
    "kuhn": "sapwood.tasks.kuhn:Kuhn",
    "lean": "sapwood.tasks.lean:Lean",
    "mail": "sapwood.tasks.mail:Mail",
    "math": "sapwood.tasks.math:Math",
    "mcp": "sapwood.adapters.mcp:Mcp",
    "openenv": "sapwood.adapters.openenv:OpenEnv",
    "payments": "sapwood.tasks.payments:Payments",
    "programs": "sapwood.tasks.programs:Programs",
    "qa": "sapwood.envs.qa:QA",
    "reasoning_gym": "sapwood.adapters.reasoning_gym:ReasoningGym",
    "recall": "sapwood.tasks.recall:Recall",
    "replica": "sapwood.tasks.replica:Replication",
    "review": "sapwood.tasks.review:Review",
    "rooms": "sapwood.tasks.rooms:Rooms",
    "search": "sapwood.tasks.search:Search",
    "spy": "sapwood.tasks.spy:Spy",
    "sql": "sapwood.tasks.sql:Sql",
    "support": "sapwood.tasks.support:Support",
    "terminal": "sapwood.tasks.terminal:Terminal",
    "textarena": "sapwood.adapters.textarena:TextArena",
    "textworld": "sapwood.adapters.textworld:TextWorld",
    "verifiers": "sapwood.adapters.verifiers:Verifiers",
}


@dataclass(frozen=True)
class EnvSource:
    """Makes a new environment for each episode."""

    settings: EnvSettings
    kind: type[Env]
    options: Mapping[str, Any]

    def __call__(self) -> Env:
        if isinstance(env := self.kind(**self.options), World):
            patching.apply(self.settings.patches, env)
        return env

    @property
    def models(self) -> list[ChatModel]:
        return [value for value in self.options.values() if isinstance(value, ChatModel)]

    @property
    def rewards(self) -> list[Rewards]:
        return [value for value in self.options.values() if isinstance(value, Rewards)]

    def code_digest(self) -> str:
        return source_digest(inspect.getfile(self.kind))

    def files_digest(self) -> str:
        """Of the user's own code, with the modules that it imports and the files that it names."""
        roots = [Path(inspect.getfile(kind)) for kind in self.kind.__mro__ if issubclass(kind, Env)]
        roots += [file for rewards in self.rewards for file in rewards.files]
        roots += files_named_in(self.settings.options)
        return digest(sorted(NamedFile(path).digest for path in user_files(roots)))

    def verifier_digest(self) -> str:
        theirs = [rewards.digest for rewards in self.rewards]
        if theirs:
            theirs.append(digest(self.options.get("success"), self.options.get("full_reward")))
        if issubclass(self.kind, World) and isinstance(world := self(), World):
            goals = [(t.required, t.allowed, sorted(t.ignored), t.answer) for t in world.templates]
            theirs.append(digest(goals, sorted(world.ignored)))
        return digest(inspect.getsource(self.kind.verify), self.settings.channels, *theirs)


def env_names() -> list[str]:
    return list({**BUILTIN, **installed("envs")})


def named_env(name: str) -> Any:
    """A class, or reward functions."""
    if name in BUILTIN:
        return _builtin(name)
    if name == BLANK_WORLD:
        return World
    if name in installed("envs"):
        return load_installed("envs", name)
    if ":" not in name:
        raise InputError(
            f"env.name: there is no environment {name}. {suggest(name, env_names())} "
            "Name your own as file.py:Name."
        )
    return import_named(name)


def find_env(settings: EnvSettings, load_local: LoadLocal | None = None) -> EnvSource:
    options = settings.options
    kind = named_env(settings.name)
    if _is_a_reward(kind):
        kind, options = _builtin("qa"), options | {"verifier": settings.name}
    elif not issubclass(kind, Env):
        raise InputError(f"env.name: {settings.name} is not an environment. Derive it from sapwood.Env.")
    if missing := sorted(kind.__abstractmethods__):
        raise InputError(f"{settings.name} lacks {', '.join(missing)}. Define these methods.", "state")
    if settings.patches and not issubclass(kind, World):
        raise InputError(f"env.patches change a world, and {settings.name} is none. Leave them out.")
    if settings.tasks and reads_own_tasks(kind):
        options["tasks"] = settings.tasks
    return EnvSource(settings, kind, checked_options(kind, options, load_local))


def _is_a_reward(found: Any) -> bool:
    """Anything but a class is taken for one, and so is a class whose instances are called."""
    if not isinstance(found, type):
        return True
    return not issubclass(found, Env) and any("__call__" in vars(base) for base in found.__mro__)


def reads_own_tasks(kind: type[Env]) -> bool:
    return "tasks" in named_parameters(kind)


def _builtin(name: str) -> type[Env]:
    return pkgutil.resolve_name(BUILTIN[name])
