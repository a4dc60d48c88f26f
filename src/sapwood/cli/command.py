"""What every command shares: where its output goes, and its exit code."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import typer

from sapwood.cli.progress import ProgressDisplay
from sapwood.core.errors import InputError, SapwoodError
from sapwood.core.redaction import redact_values
from sapwood.core.termination import Terminated, stopping_on_sigterm
from sapwood.core.text import printable

# Exit codes. Those for signals are the shell's: 128 plus the signal's number.
FOUND_A_PROBLEM = 1
BAD_INPUT = 2
INTERRUPTED = 130
TERMINATED = 143


@dataclass(frozen=True)
class CommandResult:
    """A command's result, as data and as text, with its exit code."""

    data: Any  # for --json
    show: Callable[[], None]  # for a person
    code: int = 0


def exit_code(*, ok: bool) -> int:
    return 0 if ok else FOUND_A_PROBLEM


def run_command(
    work: Callable[[ProgressDisplay], CommandResult], as_json: bool, if_interrupted: str = ""
) -> None:
    """Do a command's work, print its result or its error, and exit."""
    # With --json, standard output has the one object and nothing else.
    redirection = _stdout_to_stderr() if as_json else contextlib.nullcontext()
    try:
        with stopping_on_sigterm(), redirection, ProgressDisplay() as progress:
            result = work(progress)
    except SapwoodError as error:
        code = BAD_INPUT if isinstance(error, InputError) else FOUND_A_PROBLEM
        result = _report_error(str(error), code, part=error.part)
    except Terminated:
        result = _report_error(f"Stopped by SIGTERM. {if_interrupted}".strip(), TERMINATED)
    except KeyboardInterrupt:
        result = _report_error(f"Interrupted. {if_interrupted}".strip(), INTERRUPTED)
    if as_json:
        print(json.dumps(redact_values(result.data)))
    else:
        result.show()
    raise typer.Exit(result.code)


def _report_error(message: str, code: int, **details: str) -> CommandResult:
    print(printable(message), file=sys.stderr)
    return CommandResult({"error": message, **details}, lambda: None, code)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Redirect the file descriptor too, as an environment may start programs that print."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
