"""The host's side of a sandbox: it starts the guest process and sends it commands."""

import contextlib
import functools
import logging
import os
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from sapwood.core.child_process import ChildProcess, NoReply
from sapwood.core.deadlines import deadline_paused
from sapwood.core.env import Step
from sapwood.core.errors import InputError, RunError
from sapwood.sandbox.backends import Backend, SandboxLayout, SandboxSettings, installed_backends, launch
from sapwood.sandbox.steps import INSTALL, steps_to_mend

log = logging.getLogger(__name__)

Limit = Literal["time", "memory", "processes", "output"]

GRACE_SECONDS = 30.0  # for the guest to start, to exit, or to reply once a command's time is up
MAX_COMMAND_BYTES = 60_000  # what a pipe holds, so that writing to a stuck shell cannot block
_BYTES_PER_QUOTE = 4  # that quoting for the shell adds to each single quote
_CANNOT_EXECUTE = 126  # the shell's exit code for that
# Time limits are by the clock, so many programs on few cores would fail for no fault of their own.
_CORES = threading.BoundedSemaphore(2 * (os.cpu_count() or 1))


@dataclass(frozen=True)
class Outcome:
    """The result of a command in a sandbox: its exit code, its output, and any limit that stopped it."""

    exit_code: int | None
    output: str  # standard output and standard error, as they came
    limit: Limit | None = None

    @property
    def ok(self) -> bool:
        """Whether it exited with 0, within all limits."""
        return self.exit_code == 0 and self.limit is None

    def as_step(self, postscript: str = "") -> Step:
        """The step that shows this outcome to the model. A failed command is a tool error."""
        return Step(f"{self}{postscript}", status="ok" if self.ok else "tool_error")

    def __str__(self) -> str:
        note = ""
        if self.limit:
            note = f"[stopped at the limit on {self.limit}]"
        elif self.exit_code:
            note = f"[exit code {self.exit_code}]"
        return "\n".join(filter(None, [self.output.rstrip(), note])) or "[no output]"


class Sandbox:
    """Runs model-written code under limits, with no network and none of the user's files or variables.

    It starts on first use. Whatever the code does is an `Outcome`. A `RunError` means that the sandbox
    itself broke.
    """

    def __init__(
        self, settings: SandboxSettings | None = None, *, _layout: SandboxLayout | None = None
    ) -> None:
        self.settings = settings or SandboxSettings()
        self._layout = _layout or SandboxLayout()
        self._guest: ChildProcess | None = None
        self._cleanup = contextlib.ExitStack()
        self._backend = choose_backend(self.settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def python(self, code: str) -> Outcome:
        """Run a Python program, with the standard library alone."""
        return self.run(["python", "-I", "-S", "-u", "-"], code)

    def run(self, argv: Sequence[str], stdin: str = "", *, seconds: float | None = None) -> Outcome:
        """Run a program. `seconds` takes the place of the settings' time limit."""
        seconds = seconds or self.settings.seconds
        return Outcome(**self._request("run", [list(argv), stdin, seconds], seconds))

    def shell(self, command: str, *, seconds: float | None = None) -> Outcome:
        """Run a command in one bash, which keeps its folder, variables and jobs until an exit or a limit."""
        quoted_bytes = len(command.encode(errors="replace")) + _BYTES_PER_QUOTE * command.count("'")
        if quoted_bytes > MAX_COMMAND_BYTES:
            return Outcome(_CANNOT_EXECUTE, f"A command may have {MAX_COMMAND_BYTES:,} bytes.")
        seconds = seconds or self.settings.seconds
        return Outcome(**self._request("run_in_shell", [command, seconds], seconds))

    def write(self, files: Mapping[str, bytes]) -> None:
        """Write files, by their paths from the sandbox's home folder."""
        # The messages are JSON, which has no bytes.
        in_hex = {name: data.hex() for name, data in files.items()}
        failure = self._request("write", [in_hex], self.settings.seconds)
        if failure:
            raise RunError(f"Could not write in the sandbox: {failure['output']}", "state")

    def end_jobs(self) -> None:
        """End every process in it, the shell too, and keep its files."""
        self._request("end_jobs", [], self.settings.seconds)

    def close(self) -> None:
        """End every process in it, and delete its files."""
        self._guest = None
        self._cleanup.close()

    def _request(self, method: str, arguments: list[Any], seconds: float) -> dict[str, Any]:
        """Call a method of the guest, which enforces the limit of `seconds` itself."""
        with deadline_paused(), _CORES:
            guest = self._guest or _start_guest(self._backend, self.settings, self._layout, self._cleanup)
            self._guest = guest
            guest.send([method, arguments])
            return _receive(guest, seconds + GRACE_SECONDS)


def _start_guest(
    backend: Backend, settings: SandboxSettings, layout: SandboxLayout, cleanup: contextlib.ExitStack
) -> ChildProcess:
    folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="sapwood-", ignore_cleanup_errors=True))
    command = launch(backend, settings, layout, folder)
    # The guest exits at the end of its input, and the kernel then ends the rest of its namespace.
    guest = ChildProcess(command.argv, env=command.environment, cwd=folder, exit_seconds=GRACE_SECONDS)
    cleanup.callback(guest.close)
    greeting = _receive(guest, GRACE_SECONDS)
    if not greeting["isolated"] and backend != "unisolated":
        raise RunError("The sandbox has no process namespace of its own", "state")
    return guest


def _receive(guest: ChildProcess, seconds: float) -> dict[str, Any]:
    try:
        return guest.receive(seconds)
    except NoReply as error:
        cause = error.last_error_line or "it gave no reason"
        raise RunError(f"The sandbox stopped: {cause}", "state") from None


@functools.cache
def choose_backend(settings: SandboxSettings) -> Backend:
    """The first backend in which a guest starts. A sandbox that cannot should say so before a model loads."""
    backends = installed_backends(settings)
    failures = []
    for backend in backends:
        try:
            with contextlib.ExitStack() as cleanup:
                _start_guest(backend, settings, SandboxLayout(), cleanup)
        except (RunError, OSError) as error:
            cause = str(error).rstrip(".")
            failures.append(f"{backend} does not start. {cause}. {steps_to_mend(backend, settings, cause)}")
            continue
        if failures:
            _warn_once(f"The sandbox uses {backend}, as {failures[0]}")
        return backend

    if settings.backend in backends or "bubblewrap" in backends:
        raise InputError("\n".join(failures), "state")
    needed = "a sandbox" if settings.backend == "auto" else settings.backend
    lack = "none works" if failures else "none is installed"
    raise InputError("\n".join([f"Model-written code needs {needed}, and {lack}. {INSTALL}", *failures]))


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
