"""Text adventures from the `textworld` package: generated ones, or a folder of compiled games."""

import json
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
from pydantic import PositiveInt

from sapwood.core.cache import cache_folder
from sapwood.core.deadlines import deadline_paused
from sapwood.core.env import Action, Env, Step
from sapwood.core.errors import InputError
from sapwood.core.extras import optional
from sapwood.core.task import Task
from sapwood.envs.datasets.splits import generate_tasks

_parser_lock = threading.RLock()  # TextWorld has one parser for all its games, and it is not thread-safe
_compile_slots = threading.BoundedSemaphore(os.cpu_count() or 1)
_IDLE_COMMANDS = ("look", "inventory", "examine")


class TextWorld(Env):
    """A text adventure, which accepts only the commands that the game lists as admissible."""

    instructions = "Play the text adventure. Reply with one command."

    def __init__(
        self,
        tasks: Path | None = None,
        rooms: PositiveInt = 2,
        objects: PositiveInt = 6,
        quest_length: PositiveInt = 2,
        games: PositiveInt = 200,
    ) -> None:
        self.textworld = optional("textworld", "textworld")
        self.folder = tasks
        self.games = games
        self.shape = {"nb_rooms": rooms, "nb_objects": objects, "quest_length": quest_length}
        self.game: Any = None

    def reset(self, task: Task, seed: int) -> str:
        infos = self.textworld.EnvInfos(objective=True, admissible_commands=True, won=True)
        path = self._path(task)
        with deadline_paused(), _parser_lock:
            self.game = self.textworld.start(str(path), infos)
            self.state = self.game.reset()
        room = _tidy(self.state.feedback).partition("-= ")[2]  # without the banner
        return f"{self.state.objective}\n-= {room}"

    def step(self, action: Action) -> Step:
        command = action.text.strip(" .\n").lower()
        # The interpreter has commands of its own, such as `save`, and some of them write files.
        if command not in map(str.lower, self.state.admissible_commands):
            return Step("You cannot do that.", status="invalid")
        with deadline_paused(), _parser_lock:
            self.state, _, done = self.game.step(command)
        return Step(_tidy(self.state.feedback), done=done)

    def verify(self, task: Task) -> float:
        return float(self.state.won)

    def allowed_actions(self) -> list[str]:
        commands = self.state.admissible_commands
        return [command for command in commands if not command.startswith(_IDLE_COMMANDS)] or commands

    def close(self) -> None:
        if self.game:
            self.game.close()

    def tasks(self) -> Iterator[Task]:
        if self.folder is None:
            return generate_tasks(lambda rng: {"seed": rng.randrange(1 << 30), **self.shape}, self.games)
        paths = sorted(self.folder.glob("*.z8"))
        if not paths or not all(path.with_suffix(".json").exists() for path in paths):
            raise InputError(
                f"env.tasks: {self.folder} needs games as tw-make writes them, .z8 with .json.", "tasks"
            )
        return (Task(path.stem, {"file": path.name}) for path in paths)

    def reference(self, task: Task) -> list[str] | None:
        description = json.loads(self._path(task).with_suffix(".json").read_bytes())
        return description["metadata"].get("walkthrough")

    def _path(self, task: Task) -> Path:
        """Return the game's file. A generated one is compiled at its first use, which takes seconds."""
        if self.folder:
            return self.folder / task.data["file"]
        name = "-".join(map(str, task.data.values()))
        path = cache_folder("textworld") / f"{name}.z8"
        if not path.exists():
            with deadline_paused(), filelock.FileLock(path.with_suffix(".lock")), _compile_slots:
                if not path.exists():  # another episode may have compiled it meanwhile
                    self._compile(task, path)
        return path

    def _compile(self, task: Task, path: Path) -> None:
        options = self.textworld.GameOptions()
        options.seeds = task.data["seed"]
        for name in self.shape:
            setattr(options, name, task.data[name])
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            with _parser_lock:
                game = self.textworld.generator.make_game(options)
                source = self.textworld.generator.inform7.generate_inform7_source(game)
                game.save(str(path.with_suffix(".json")))
            self.textworld.generator.inform7.compile_inform7_game(source, str(draft))
            draft.replace(path)  # last, since other episodes take the file as the sign that it is whole


def _tidy(feedback: str) -> str:
    """Remove the prompt, the status line and the blank lines."""
    return " ".join(re.sub(r"\n>.*", "", feedback, flags=re.S).split())
