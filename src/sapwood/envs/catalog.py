"""Finds the environment that a recipe's `[env]` names, and checks its options."""

import inspect
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sapwood.chat.models import ChatModel
from sapwood.config.objects.files import paths_in, shown
from sapwood.config.settings import BLANK_WORLD, EnvSettings
from sapwood.core.digest import digest
from sapwood.core.env import Env
from sapwood.core.errors import InputError, suggest
from sapwood.core.plugins import installed, load_installed
from sapwood.core.task import NamedFile
from sapwood.core.user_code import LIVE_OBJECTS, import_named, named_file, named_parameters, source_digest
from sapwood.envs.options import LoadLocal, checked_options
from sapwood.envs.rewards import Rewards
from sapwood.envs.user_files import files_named_in, user_files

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
    "trl": "sapwood.adapters.trl:TrlTask",
    "verifiers": "sapwood.adapters.verifiers:Verifiers",
}
# It has no tasks until patches give it some, so it is not listed with the others.
_BLANK_WORLD_CLASS = "sapwood.worlds.world:World"


@dataclass(frozen=True)
class EnvSource:
    """An environment's class with its checked options. Calling it makes a new instance."""

    settings: EnvSettings
    kind: type[Env]
    options: Mapping[str, Any]

    def __call__(self) -> Env:
        env = self.kind(**self.options)
        env._apply_patches(self.settings.patches)
        return env

    @property
    def models(self) -> list[ChatModel]:
        """The models among its options, such as a judge or a simulated user."""
        return [value for value in self.options.values() if isinstance(value, ChatModel)]

    @property
    def rewards(self) -> list[Rewards]:
        """The reward functions among its options."""
        return [value for value in self.options.values() if isinstance(value, Rewards)]

    @property
    def is_live(self) -> bool:
        """Whether its class or its reward functions were given as Python objects."""
        specs = [self.settings.name, *self.settings.options.values()]
        return any(isinstance(spec, str) and spec in LIVE_OBJECTS for spec in specs)

    @property
    def file(self) -> Path:
        """The file that defines the class, or for one that was given as an object, the copy of its source."""
        if LIVE_OBJECTS.get(self.settings.name) is self.kind:
            return named_file(self.settings.name)
        return Path(inspect.getfile(self.kind))

    def code_digest(self) -> str:
        return source_digest(self.file)

    def files_digest(self, pattern: str = "*") -> str:
        """A hash of the user's own code, with the modules that it imports and the files that it names."""
        roots = [self.file]
        if not self.is_live:  # or that file has its bases too
            roots += [Path(inspect.getfile(base)) for base in self.kind.__mro__ if issubclass(base, Env)]
        roots += [file for rewards in self.rewards for file in rewards.files]
        roots += files_named_in(self.settings.options)
        return digest(sorted(NamedFile(path).digest for path in user_files(roots) if path.match(pattern)))

    def verifier_digest(self) -> str:
        """A hash of all that turns an episode into a score."""
        parts: list[str | None] = [rewards.digest for rewards in self.rewards]
        if self.rewards:
            parts.append(digest(self.options.get("success"), self.options.get("full_reward")))
        # An instance may be slow to make, so one is made only if it has something to add.
        if self.kind._verifier_digest is not Env._verifier_digest:
            parts.append(self()._verifier_digest())
        # The source of an object may be gone, and its copy stands for it.
        verify = self.code_digest() if paths_in(self.settings.name) else inspect.getsource(self.kind.verify)
        return digest(verify, self.settings.channels, *parts)


def env_names() -> list[str]:
    """The names of the built-in environments and of the installed ones."""
    return list({**BUILTIN, **installed("envs")})


def named_env(name: str) -> Any:
    """Import what `env.name` names, which is a class or reward functions."""
    if name in BUILTIN:
        return pkgutil.resolve_name(BUILTIN[name])
    if name == BLANK_WORLD:
        return pkgutil.resolve_name(_BLANK_WORLD_CLASS)
    if name in installed("envs"):
        return load_installed("envs", name)
    if ":" not in name:
        raise InputError(
            f"env.name: there is no environment {name}. {suggest(name, env_names())} "
            "Name your own as file.py:Name."
        )
    return import_named(name)


def find_env(settings: EnvSettings, load_local: LoadLocal | None = None) -> EnvSource:
    """Import the environment of `settings` and check its options. `load_local` opens a local model."""
    options = settings.options
    env_class = named_env(settings.name)
    if _is_a_reward(env_class):
        env_class = named_env("qa")
        options = options | {"verifier": settings.name}
    elif not issubclass(env_class, Env):
        raise InputError(
            f"env.name: {shown(settings.name)} is not an environment. Derive it from sapwood.Env."
        )
    missing = sorted(env_class.__abstractmethods__)
    if missing:
        raise InputError(f"{shown(settings.name)} lacks {', '.join(missing)}. Define these methods.", "state")
    if settings.patches and env_class._apply_patches is Env._apply_patches:
        raise InputError(f"env.patches change a world, and {settings.name} is none. Leave them out.")
    if settings.tasks and reads_own_tasks(env_class):
        options["tasks"] = settings.tasks
    return EnvSource(settings, env_class, checked_options(env_class, options, load_local))


def reads_own_tasks(env_class: type[Env]) -> bool:
    """Whether the constructor takes `env.tasks`, which is then not read as a task file."""
    return "tasks" in named_parameters(env_class)


def _is_a_reward(imported: Any) -> bool:
    """Anything but a class is taken for a reward function, and so is a class whose instances are called."""
    if not isinstance(imported, type):
        return True
    return not issubclass(imported, Env) and any("__call__" in vars(base) for base in imported.__mro__)
