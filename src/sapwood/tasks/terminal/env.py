"""A shell that lasts for the episode, and assertions on what it leaves behind."""

import logging
import math
import random
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from sapwood.core.env import Step, ToolCall
from sapwood.core.episode import Score
from sapwood.core.errors import InputError
from sapwood.core.task import Column, Task
from sapwood.envs.datasets.splits import generate_tasks
from sapwood.envs.files.rows import read_text
from sapwood.envs.files.workspaces import (
    MANIFEST,
    SHARED,
    LineEdit,
    apply_edits,
    read_files,
    read_manifest,
    shared_files,
)
from sapwood.envs.tools import ToolEnv, tool
from sapwood.sandbox import Sandbox, SandboxSettings
from sapwood.tasks.terminal.container import Container, require_isolation
from sapwood.tasks.terminal.dockerfile import NeedsDocker
from sapwood.tasks.terminal.harbor import CONFIG, HarborTask, read_harbor

log = logging.getLogger(__name__)

WORDS = "apple brick cloud delta eagle flute grape house lemon maple ocean piano river stone tiger".split()
TASKS = 300
MAX_GENERATED_COMMANDS = 4  # without this limit, a lost model would use up hundreds of turns
# Without this, a check in pytest's style would only define its tests, and always hold.
_CALL_TESTS = "\n[f() for name, f in list(globals().items()) if name.startswith('test_') and callable(f)]"
_LAYOUT = (
    "Give each task a folder with instruction.md and checks/NAME.sh, and optionally files/ and solution.sh."
)
_HARBOR_TASKS = TypeAdapter(HarborTask)


class Terminal(ToolEnv):
    """Shell tasks: generated ones, or those of the folder `tasks`, in our layout or in Harbor's."""

    instructions = "Do the task in the shell, then call done."
    columns = (Column("instruction", identifies=True),)

    def __init__(self, tasks: Path | None = None, sandbox: SandboxSettings | None = None) -> None:
        self.folder = tasks
        self.box = Sandbox(sandbox)
        self.container: Container | None = None

    def reset(self, task: Task, seed: int) -> str:
        self.commands_left = task.data.get("commands", math.inf)
        if "harbor" in task.data:
            self.box.close()
            self.container = Container(_HARBOR_TASKS.validate_python(task.data["harbor"]), self.box.settings)
            self.box = self.container.box
            self.container.start()
            return task.data["instruction"]
        if task.data.get("sealed"):
            self.box.close()
            self.box = Sandbox(self.box.settings.model_copy(update={"site_packages": False}))
        edits = [LineEdit(**edit) for edit in task.data.get("edits", ())]
        files = apply_edits(self._shared(task), edits)
        files |= {name: bytes.fromhex(data) for name, data in task.data["files"].items()}
        self.box.write(files)
        scripts = [name for name in files if name.endswith(".sh")]
        if scripts:
            self.box.run(["chmod", "+x", "--", *scripts])
        return task.data["instruction"]

    @tool(multiline=True)
    def bash(self, command: str) -> Step:
        """Run a command. The folder and variables last between commands."""
        if self.container:
            command = self.container.in_workdir(command)
        outcome = self.box.shell(command)
        self.commands_left -= 1
        step = outcome.as_step(" [the shell was restarted]" if outcome.limit else "")
        return replace(step, done=not self.commands_left)

    @tool(ends=True)
    def done(self) -> None:
        """Say that the task is finished."""

    def verify(self, task: Task) -> Score:
        """Run the checks. They enter the sandbox only now, each in a new process apart from the shell."""
        if self.container:
            return self.container.verify()
        if task.data.get("sealed"):  # or a job could read a check while it starts
            self.box.end_jobs()
        passed = {name: self._passes(name, script) for name, script in task.data["checks"].items()}
        return Score(float(all(passed.values())), assertions=passed)

    def close(self) -> None:
        self.box.close()

    def tasks(self) -> Iterator[Task]:
        if self.folder is None:
            return generate_tasks(_draw, TASKS)
        if not self.folder.is_dir():
            raise InputError(f"env.tasks: {self.folder} is not a folder. {_LAYOUT}", "tasks")
        is_single_task = any((self.folder / name).exists() for name in ("instruction.md", CONFIG))
        paths = [self.folder] if is_single_task else sorted(self.folder.iterdir())
        return self._runnable([path for path in paths if path.is_dir() and not _is_hidden(path)])

    def examples(self) -> list[Task]:
        pairs = [("cat", "dog"), ("red", "blue"), ("sun", "moon"), ("tea", "milk")]
        return [Task("example", _file_tasks(*pair)[kind]) for kind, pair in enumerate(pairs)]

    def reference(self, task: Task) -> list[ToolCall] | None:
        solution = task.data["solution"]
        return [ToolCall("bash", {"command": solution}), ToolCall("done")] if solution else None

    @property
    def _max_bytes(self) -> int:
        return self.box.settings.disk_mb << 20

    def _passes(self, name: str, script: str) -> bool:
        if name.endswith(".py"):
            return self.box.python(script + _CALL_TESTS).ok
        return self.box.run(["bash", "-ec", script]).ok

    def _runnable(self, folders: list[Path]) -> Iterator[Task]:
        """Yield the tasks that the sandbox can run, and report the others."""
        left_out = []
        for folder in folders:
            try:
                yield self._load_harbor(folder) if (folder / CONFIG).is_file() else self._load(folder)
            except NeedsDocker as reason:
                left_out.append(f"\n  {folder.name} {reason}")
        summary = f"{len(left_out)} of {len(folders)} tasks need Docker, or more that the sandbox lacks"
        if left_out and len(left_out) == len(folders):
            raise InputError(f"{summary}. Run them with Harbor itself:{''.join(left_out)}", "tasks")
        if left_out:
            log.warning("%s, and are left out:%s", summary, "".join(left_out))

    def _load_harbor(self, folder: Path) -> Task:
        require_isolation(self.box.settings)
        harbor = read_harbor(folder, self._max_bytes)
        data = {"instruction": harbor.instruction, "solution": harbor.solution, "harbor": asdict(harbor.task)}
        return Task(folder.name, data)

    def _load(self, folder: Path) -> Task:
        data = _read(folder, self._max_bytes)
        if not (folder / MANIFEST).is_file():
            return Task(folder.name, data)
        manifest = read_manifest(folder / MANIFEST)
        data |= {
            "shared": manifest.shared,
            "edits": [*map(asdict, manifest.edits)],
            "sealed": manifest.sealed,
        }
        task = Task(folder.name, data, manifest.split)
        self._shared(task)  # raises now if the shared files are wrong
        return task

    def _shared(self, task: Task) -> Mapping[str, bytes]:
        """Return the files that the task shares with the others in its parent folder."""
        expected_digest = task.data.get("shared")
        if not (self.folder and expected_digest):
            return {}
        is_single_task = (self.folder / "instruction.md").exists()
        parent = self.folder.resolve().parent if is_single_task else self.folder
        return shared_files(parent / SHARED, expected_digest, self._max_bytes)


def _is_hidden(path: Path) -> bool:
    return path.name.startswith((".", "__"))


def _read(folder: Path, max_bytes: int) -> dict[str, Any]:
    checks = [path for path in sorted((folder / "checks").glob("*")) if not _is_hidden(path)]
    for path in checks:
        if path.suffix not in (".sh", ".py"):
            raise InputError(f"{path} would never be run. Name each check NAME.sh or NAME.py.", "tasks")
    if not checks or not (folder / "instruction.md").is_file():
        raise InputError(f"{folder} is not a whole task. {_LAYOUT}", "tasks")
    solution = read_text(folder / "solution.sh") if (folder / "solution.sh").is_file() else None
    return {
        "instruction": read_text(folder / "instruction.md").strip(),
        "files": {name: data.hex() for name, data in read_files(folder / "files", max_bytes).items()},
        "solution": solution and f"bash -c {shlex.quote(solution)}",
        "checks": {path.name: read_text(path) for path in checks},
    }


def _task(instruction: str, files: dict[str, str], solution: str, **checks: str) -> dict[str, Any]:
    encoded = {name: text.encode().hex() for name, text in files.items()}
    return {
        "instruction": instruction,
        "files": encoded,
        "solution": solution,
        "checks": checks,
        "commands": MAX_GENERATED_COMMANDS,
    }


def _draw(rng: random.Random) -> dict[str, Any]:
    return rng.choice(_file_tasks(*rng.sample(WORDS, 2)))


def _file_tasks(old: str, new: str) -> list[dict[str, Any]]:
    """Return one task of each kind, about files that are named after two words."""
    source = f"{old}.txt"
    target = f"{new}.txt"
    files = {source: f"{old}\n"}
    holds = f"grep -qx {old} "
    return [
        _task(
            f"Copy {source} to {target}.",
            files,
            f"cp {source} {target}",
            copied=holds + target,
            kept=holds + source,
        ),
        _task(
            f"Rename {source} to {target}.",
            files,
            f"mv {source} {target}",
            made=holds + target,
            gone=f"test ! -e {source}",
        ),
        _task(f"Write the word {old} into {target}.", {}, f"echo {old} > {target}", written=holds + target),
        _task(
            f"Make a folder {new}, and move {source} into it.",
            files,
            f"mkdir {new} && mv {source} {new}",
            folder=f"test -d {new}",
            moved=f"{holds}{new}/{source}",
            gone=f"test ! -e {source}",
        ),
    ]
