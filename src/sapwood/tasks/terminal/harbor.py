"""Reading a task folder of Harbor's, if the sandbox can stand in for its container."""

import base64
import posixpath
import re
import shlex
import stat
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, PositiveFloat, ValidationError

from sapwood.envs.files.rows import bad_file, read_text
from sapwood.envs.files.workspaces import read_files
from sapwood.sandbox.host import MAX_COMMAND_BYTES
from sapwood.tasks.terminal.dockerfile import (
    Build,
    NeedsDocker,
    read_dockerfile,
    require_plain_image,
    require_self_contained,
)

CONFIG = "task.toml"
# Comment lines at the top that mark a benchmark for filters of training data. They are no part of the task.
_CANARY = re.compile(r"\A(\s*(<!--|#).*canary.*\n)+", re.I)


class _Phase(BaseModel):
    """The keys that several tables of task.toml have."""

    env: dict[str, str] = {}
    user: str | int | None = None


class _Environment(_Phase):
    docker_image: str | None = None
    workdir: str | None = None
    build_timeout_sec: PositiveFloat = 600.0
    os: str = "linux"
    gpus: int | None = None
    tpu: object = None
    mcp_servers: object = None
    healthcheck: object = None


class _Verifier(_Phase):
    timeout_sec: PositiveFloat = 600.0
    environment_mode: str | None = None
    environment: _Environment | None = None
    collect: object = None


class _Config(BaseModel):
    """The keys of task.toml that bear on a run."""

    environment: _Environment = _Environment()
    verifier: _Verifier = _Verifier()
    agent: _Phase = _Phase()
    solution: _Phase = _Phase()
    steps: object = None


@dataclass(frozen=True)
class BuildStage:
    """Files, and the script that puts them in place."""

    files: dict[str, str]  # in hexadecimal
    executable: list[str]
    build: Build
    seconds: float


@dataclass(frozen=True)
class HarborTask:
    """How to prepare the sandbox for the agent, and then for the tests. It is part of a task's data."""

    start: BuildStage
    tests: BuildStage


@dataclass(frozen=True)
class HarborFolder:
    """All that a task's folder holds."""

    instruction: str
    solution: str | None  # as one command
    task: HarborTask


def read_harbor(folder: Path, max_bytes: int) -> HarborFolder:
    """Read a task's folder, or raise `NeedsDocker`."""
    config = _config(folder / CONFIG)
    if config.steps:
        raise NeedsDocker("has several steps")
    start = _start_build(folder / "environment", config.environment)
    for name in ("instruction.md", "tests/test.sh"):
        if not (folder / name).is_file():
            raise bad_file(folder, f"this Harbor task has no {name}. Add it, or remove the task.")
    require_self_contained(read_text(folder / "tests" / "test.sh"), "tests/test.sh")
    if config.agent.user is not None or config.verifier.user is not None:
        raise NeedsDocker("names a user to run as")
    tests = _tests_build(folder / "tests", config.verifier, start)
    task = HarborTask(
        start=_stage(folder / "environment", start, config.environment.build_timeout_sec, max_bytes),
        tests=_stage(folder / "tests", tests, config.verifier.timeout_sec, max_bytes),
    )
    instruction = _CANARY.sub("", read_text(folder / "instruction.md")).strip()
    return HarborFolder(instruction, _solution(folder / "solution", config.solution, max_bytes), task)


def _config(path: Path) -> _Config:
    try:
        return _Config.model_validate(tomllib.loads(read_text(path)))
    except tomllib.TOMLDecodeError as error:
        raise bad_file(path, f"it is not TOML ({error}). Fix it.") from None
    except ValidationError as error:
        problem = error.errors()[0]
        raise bad_file(path, f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}. Fix it.") from None


def _start_build(context: Path, settings: _Environment) -> Build:
    _require_one_plain_container(context, settings)
    dockerfile = context / "Dockerfile"
    build = read_dockerfile(dockerfile) if dockerfile.is_file() else Build()
    build.enter(settings.workdir or build.workdir)
    if context.is_dir() and not dockerfile.is_file():  # Harbor uploads it whole
        build.copy(context, [context], ".")
    for assignment in _assignments(settings.env):
        build.export(assignment)
    return build


def _tests_build(context: Path, settings: _Verifier, start: Build) -> Build:
    if settings.collect:
        raise NeedsDocker("collects from services")
    is_separate = settings.environment_mode == "separate" or settings.environment is not None
    environment = settings.environment or _Environment()
    if is_separate:
        _require_one_plain_container(context, environment)
    if is_separate and (context / "Dockerfile").is_file():
        build = read_dockerfile(context / "Dockerfile")
    else:
        build = Build(exports=[*start.exports], workdir=start.workdir)
        build.copy(context, [context], "/tests")
    build.enter(environment.workdir or build.workdir)
    for assignment in _assignments(environment.env | settings.env):
        build.export(assignment)
    return build


def _require_one_plain_container(context: Path, settings: _Environment) -> None:
    compose_files = sorted(context.glob("*compose.y*ml"))
    if compose_files:
        raise NeedsDocker(f"has {context.name}/{compose_files[0].name}")
    if settings.os.lower() != "linux":
        raise NeedsDocker(f"runs on {settings.os}")
    for key in ("gpus", "tpu", "mcp_servers", "healthcheck"):
        if getattr(settings, key):
            raise NeedsDocker(f"sets {key} in {CONFIG}")
    if settings.docker_image and not (context / "Dockerfile").is_file():
        require_plain_image(settings.docker_image)


def _assignments(variables: Mapping[str, str]) -> list[str]:
    """Return each variable as NAME=VALUE, quoted for the shell."""
    assignments = []
    for name, value in variables.items():
        # Harbor fills ${NAME} from the user's variables. The sandbox gets none, so only a default will do.
        placeholder = re.fullmatch(r"\$\{(\w+)(?::-(.*))?\}", value)
        if placeholder:
            users_variable, value = placeholder.groups()
            if value is None:
                raise NeedsDocker(f"reads your variable {users_variable}")
        assignments.append(shlex.quote(f"{name}={value}"))
    return assignments


def _stage(context: Path, build: Build, seconds: float, max_bytes: int) -> BuildStage:
    files = read_files(context, max_bytes)
    executable = [name for name in files if (context / name).stat().st_mode & stat.S_IXUSR]
    return BuildStage({name: data.hex() for name, data in files.items()}, executable, build, seconds)


def _solution(folder: Path, settings: _Phase, max_bytes: int) -> str | None:
    """Return one command that writes the solution's files and runs it, so no other episode gets them."""
    if not (folder / "solve.sh").is_file():
        return None
    script = read_text(folder / "solve.sh")
    require_self_contained(script, "solution/solve.sh")
    lines = []
    for name, data in read_files(folder, max_bytes).items():
        if name != "solve.sh":
            parent = shlex.quote(f"/solution/{posixpath.dirname(name)}")
            path = shlex.quote(f"/solution/{name}")
            text = base64.b64encode(data).decode()
            lines.append(f"mkdir -p {parent}; echo {text} | base64 -d > {path}; chmod +x {path}")
    variables = ["env", *_assignments(settings.env)] if settings.env else []
    lines.append(" ".join([*variables, "bash -c", shlex.quote(script), "/solution/solve.sh"]))
    command = "\n".join(lines)
    return command if len(command.encode()) < MAX_COMMAND_BYTES // 2 else None
