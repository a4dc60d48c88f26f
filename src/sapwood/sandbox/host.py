"""A sandbox, as the environment that owns it sees it."""

import contextlib
import functools
import json
import os
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from sapwood.core.deadlines import deadline_paused
from sapwood.core.env import Step
from sapwood.core.errors import InputError, RunError
from sapwood.sandbox.backends import SandboxLayout, SandboxSettings, choose_backend, launch

Limit = Literal["time", "memory", "processes", "output"]

GRACE_SECONDS = 30.0
MAX_COMMAND_BYTES = 60_000  # what a pipe holds, so that writing to a stuck shell cannot block
# Time limits are by the clock, so a crowd of programs on few cores would fail for no fault of their own.
_CORES = threading.BoundedSemaphore(2 * (os.cpu_count() or 1))


@dataclass(frozen=True)
class Outcome:
    exit_code: int | None
    output: str  # standard output and standard error, as they came
    limit: Limit | None = None  # the one that stopped it

    @property
    def ok(self) -> bool:
        return self.exit_code == 0 and self.limit is None

    def as_step(self, postscript: str = "") -> Step:
        return Step(f"{self}{postscript}", status="ok" if self.ok else "tool_error")

    def __str__(self) -> str:
        if self.limit:
            note = f"[stopped at the limit on {self.limit}]"
        else:
            note = f"[exit code {self.exit_code}]" if self.exit_code else ""
        return "\n".join(filter(None, [self.output.rstrip(), note])) or "[no output]"


class Sandbox:
    """No network, none of the user's files or variables, and limits. It starts on first use.

    Whatever the code does is an `Outcome`. A `RunError` means that the sandbox itself broke.
    """

    def __init__(
        self, settings: SandboxSettings | None = None, *, _layout: SandboxLayout | None = None
    ) -> None:
        self.settings = settings or SandboxSettings()
        self._layout = _layout or SandboxLayout()
        self._guest: subprocess.Popen[str] | None = None
        self._held = contextlib.ExitStack()
        _try_once(self.settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def python(self, code: str) -> Outcome:
        return self.run(["python", "-I", "-S", "-u", "-"], code)

    def run(self, argv: Sequence[str], stdin: str = "", *, seconds: float | None = None) -> Outcome:
        seconds = seconds or self.settings.seconds
        return Outcome(**self._ask("run", list(argv), stdin, seconds, patience=seconds))

    def shell(self, command: str, *, seconds: float | None = None) -> Outcome:
        """In one bash, which keeps its folder, variables and jobs until it exits or a limit is hit."""
        if len(command.encode(errors="replace")) + 4 * command.count("'") > MAX_COMMAND_BYTES:
            return Outcome(126, f"A command may have {MAX_COMMAND_BYTES:,} bytes.")
        seconds = seconds or self.settings.seconds
        return Outcome(**self._ask("run_in_shell", command, seconds, patience=seconds))

    def write(self, files: Mapping[str, bytes]) -> None:
        if failure := self._ask("write", {name: data.hex() for name, data in files.items()}):
            raise RunError(f"Could not write in the sandbox: {failure['output']}", "state")

    def end_jobs(self) -> None:
        """End every process in it, the shell too, and keep its files."""
        self._ask("end_jobs")

    def close(self) -> None:
        """End every process in it, and forget its files."""
        self._guest = None
        self._held.close()

    def _ask(self, method: str, *arguments: Any, patience: float = 0.0) -> dict[str, Any]:
        with deadline_paused(), _CORES:
            guest = self._guest = self._guest or _start(self.settings, self._layout, self._held)
            assert guest.stdin
            with contextlib.suppress(OSError, ValueError):  # `_answer` reports it
                print(json.dumps([method, arguments]), file=guest.stdin, flush=True)
            return _answer(guest, (patience or self.settings.seconds) + GRACE_SECONDS)


def _start(
    settings: SandboxSettings, layout: SandboxLayout, held: contextlib.ExitStack
) -> "subprocess.Popen[str]":
    folder = held.enter_context(tempfile.TemporaryDirectory(prefix="sapwood-", ignore_cleanup_errors=True))
    command = launch(settings, layout, folder)
    guest = subprocess.Popen(
        command.argv,
        env=command.environment,
        cwd=folder,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    )
    held.callback(_stop, guest)
    if not _answer(guest, GRACE_SECONDS)["isolated"] and settings.backend != "unisolated":
        raise RunError("The sandbox has no process namespace of its own", "state")
    return guest


def _answer(guest: "subprocess.Popen[str]", seconds: float) -> dict[str, Any]:
    assert guest.stdout and guest.stderr
    watchdog = threading.Timer(seconds, _stop, [guest])
    watchdog.daemon = True
    watchdog.start()
    try:
        return json.loads(guest.stdout.readline())
    except ValueError:
        cause = "" if guest.stderr.closed else guest.stderr.read().strip().rpartition("\n")[2]
        raise RunError(f"The sandbox stopped: {cause or 'it gave no reason'}", "state") from None
    finally:
        watchdog.cancel()


def _stop(guest: "subprocess.Popen[str]") -> None:
    """The guest exits at the end of its input, and the kernel then ends the rest."""
    assert guest.stdin and guest.stdout and guest.stderr
    with contextlib.suppress(OSError):
        guest.stdin.close()
    try:
        guest.wait(GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        guest.kill()
    else:
        guest.stdout.close()
        guest.stderr.close()


@functools.cache
def _try_once(settings: SandboxSettings) -> None:
    """A sandbox that cannot start should say so before a model loads."""
    backend = choose_backend(settings)
    try:
        with contextlib.ExitStack() as held:
            _start(settings, SandboxLayout(), held)
    except (RunError, OSError) as error:
        mend = {
            "bubblewrap": "It needs bubblewrap 0.7 or newer, and the right to make user namespaces; "
            "or set env.sandbox.backend=docker.",
            "unisolated": "It needs Linux or macOS.",
        }.get(backend, f"Start {backend}, and run `{backend} pull {settings.image}`.")
        raise InputError(f"{str(error).rstrip('.')}. {mend}", "state") from None
