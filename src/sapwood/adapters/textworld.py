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

_parser = threading.RLock()  # TextWorld has one for all its games, and it is not thread-safe
_compilers = threading.BoundedSemaphore(os.cpu_count() or 1)
_IDLE = ("look", "inventory", "examine")


class TextWorld(Env):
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
        self.folder, self.games = tasks, games
        self.shape = {"nb_rooms": rooms, "nb_objects": objects, "quest_length": quest_length}
        self.game: Any = None

    def reset(self, task: Task, seed: int) -> str:
        wanted = self.textworld.EnvInfos(objective=True, admissible_commands=True, won=True)
        path = self._path(task)
        with deadline_paused(), _parser:
            self.game = self.textworld.start(str(path), wanted)
            self.state = self.game.reset()
        room = _tidy(self.state.feedback).partition("-= ")[2]  # without the banner
        return f"{self.state.objective}\n-= {room}"

    def step(self, action: Action) -> Step:
        command = action.text.strip(" .\n").lower()
        # The interpreter has commands of its own, such as `save`, and some of them write files.
        if command not in map(str.lower, self.state.admissible_commands):
            return Step("You cannot do that.", status="invalid")
        with deadline_paused(), _parser:
            self.state, _, done = self.game.step(command)
        return Step(_tidy(self.state.feedback), done=done)

    def verify(self, task: Task) -> float:
        return float(self.state.won)

    def allowed_actions(self) -> list[str]:
        commands = self.state.admissible_commands
        return [command for command in commands if not command.startswith(_IDLE)] or commands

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
        return json.loads(self._path(task).with_suffix(".json").read_bytes())["metadata"].get("walkthrough")

    def _path(self, task: Task) -> Path:
        """A game is compiled when it is first played, which takes seconds, and then kept."""
        if self.folder:
            return self.folder / task.data["file"]
        path = cache_folder("textworld") / f"{'-'.join(map(str, task.data.values()))}.z8"
        if not path.exists():
            with deadline_paused(), filelock.FileLock(path.with_suffix(".lock")), _compilers:
                if not path.exists():
                    self._compile(task, path)
        return path

    def _compile(self, task: Task, path: Path) -> None:
        options = self.textworld.GameOptions()
        options.seeds = task.data["seed"]
        for name in self.shape:
            setattr(options, name, task.data[name])
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            with _parser:
                game = self.textworld.generator.make_game(options)
                source = self.textworld.generator.inform7.generate_inform7_source(game)
                game.save(str(path.with_suffix(".json")))
            self.textworld.generator.inform7.compile_inform7_game(source, str(draft))
            draft.replace(path)


def _tidy(feedback: str) -> str:
    """Without the prompt, the status line and the blank lines."""
    return " ".join(re.sub(r"\n>.*", "", feedback, flags=re.S).split())
