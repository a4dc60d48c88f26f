"""Reading a task folder of Harbor's, if the sandbox can stand in for its container."""

import base64
import posixpath
import re
import shlex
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
_CANARY = re.compile(r"\A(\s*(<!--|#).*canary.*\n)+", re.I)


class _Phase(BaseModel):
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
class Stage:
    """Files, and the script that puts them in place."""

    files: dict[str, str]  # in hexadecimal
    executable: list[str]
    build: Build
    seconds: float


@dataclass(frozen=True)
class HarborTask:
    start: Stage
    tests: Stage


@dataclass(frozen=True)
class Reading:
    instruction: str
    solution: str | None  # as one command
    task: HarborTask


def read_harbor(folder: Path, max_bytes: int) -> Reading:
    """Raises `NeedsDocker`."""
    config = _config(folder / CONFIG)
    if config.steps:
        raise NeedsDocker("has several steps")
    start = _starting(folder / "environment", config.environment)
    for name in ("instruction.md", "tests/test.sh"):
        if not (folder / name).is_file():
            raise bad_file(folder, f"this Harbor task has no {name}. Add it, or remove the task.")
    require_self_contained(read_text(folder / "tests" / "test.sh"), "tests/test.sh")
    if {config.agent.user, config.verifier.user} != {None}:
        raise NeedsDocker("names a user to run as")
    tests = _testing(folder / "tests", config.verifier, start)
    task = HarborTask(
        _stage(folder / "environment", start, config.environment.build_timeout_sec, max_bytes),
        _stage(folder / "tests", tests, config.verifier.timeout_sec, max_bytes),
    )
    instruction = _CANARY.sub("", read_text(folder / "instruction.md")).strip()
    return Reading(instruction, _solution(folder / "solution", config.solution, max_bytes), task)


def _config(path: Path) -> _Config:
    try:
        return _Config.model_validate(tomllib.loads(read_text(path)))
    except tomllib.TOMLDecodeError as error:
        raise bad_file(path, f"it is not TOML ({error}). Mend it.") from None
    except ValidationError as error:
        problem = error.errors()[0]
        raise bad_file(path, f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}. Mend it.") from None


def _starting(context: Path, settings: _Environment) -> Build:
    _require_one_plain_container(context, settings)
    dockerfile = context / "Dockerfile"
    build = read_dockerfile(dockerfile) if dockerfile.is_file() else Build()
    build.enter(settings.workdir or build.workdir)
    if context.is_dir() and not dockerfile.is_file():  # Harbor uploads it whole
        build.copy(context, [context], ".")
    for request in _assignments(settings.env):
        build.export(request)
    return build


def _testing(context: Path, settings: _Verifier, start: Build) -> Build:
    if settings.collect:
        raise NeedsDocker("collects from services")
    is_separate = settings.environment_mode == "separate" or settings.environment is not None
    own = settings.environment or _Environment()
    if is_separate:
        _require_one_plain_container(context, own)
    if is_separate and (context / "Dockerfile").is_file():
        build = read_dockerfile(context / "Dockerfile")
    else:
        build = Build(exports=[*start.exports], workdir=start.workdir)
        build.copy(context, [context], "/tests")
    build.enter(own.workdir or build.workdir)
    for request in _assignments(own.env | settings.env):
        build.export(request)
    return build


def _require_one_plain_container(context: Path, settings: _Environment) -> None:
    if composed := sorted(context.glob("*compose.y*ml")):
        raise NeedsDocker(f"has {context.name}/{composed[0].name}")
    if settings.os.lower() != "linux":
        raise NeedsDocker(f"runs on {settings.os}")
    for key in ("gpus", "tpu", "mcp_servers", "healthcheck"):
        if getattr(settings, key):
            raise NeedsDocker(f"sets {key} in {CONFIG}")
    if settings.docker_image and not (context / "Dockerfile").is_file():
        require_plain_image(settings.docker_image)


def _assignments(variables: Mapping[str, str]) -> list[str]:
    """Harbor fills `${NAME}` from the user's own variables, and the sandbox gets none of those."""
    assignments = []
    for name, value in variables.items():
        if (template := re.fullmatch(r"\$\{(\w+)(?::-(.*))?\}", value)) and template[2] is None:
            raise NeedsDocker(f"reads your variable {template[1]}")
        assignments.append(shlex.quote(f"{name}={template[2] if template else value}"))
    return assignments


def _stage(context: Path, build: Build, seconds: float, max_bytes: int) -> Stage:
    files = read_files(context, max_bytes)
    executable = [name for name in files if (context / name).stat().st_mode & 0o100]
    return Stage({name: data.hex() for name, data in files.items()}, executable, build, seconds)


def _solution(folder: Path, settings: _Phase, max_bytes: int) -> str | None:
    """The command brings its files along, so that they are in no other episode's sandbox."""
    if not (folder / "solve.sh").is_file():
        return None
    require_self_contained(script := read_text(folder / "solve.sh"), "solution/solve.sh")
    lines = []
    for name, data in read_files(folder, max_bytes).items():
        if name != "solve.sh":
            parent, path = (shlex.quote(f"/solution/{part}") for part in (posixpath.dirname(name), name))
            text = base64.b64encode(data).decode()
            lines.append(f"mkdir -p {parent}; echo {text} | base64 -d > {path}; chmod +x {path}")
    variables = ["env", *_assignments(settings.env)] * bool(settings.env)
    lines.append(" ".join([*variables, "bash -c", shlex.quote(script), "/solution/solve.sh"]))
    return command if len((command := "\n".join(lines)).encode()) < MAX_COMMAND_BYTES // 2 else None
