"""What every command shares: where its output goes, and its exit code."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import typer

from sapwood.cli.progress import Progress
from sapwood.core.errors import InputError, SapwoodError
from sapwood.core.redaction import redact_values
from sapwood.core.termination import Terminated, stopping_on_sigterm
from sapwood.core.text import printable


@dataclass(frozen=True)
class Outcome:
    data: Any  # for --json
    show: Callable[[], None]  # for a person
    code: int = 0


def run(work: Callable[[Progress], Outcome], as_json: bool, if_interrupted: str = "") -> None:
    try:
        with (
            stopping_on_sigterm(),
            _stdout_to_stderr() if as_json else contextlib.nullcontext(),
            Progress() as progress,
        ):
            outcome = work(progress)
    except SapwoodError as error:
        outcome = _failed(str(error), 2 if isinstance(error, InputError) else 1, part=error.part)
    except Terminated:
        outcome = _failed(f"Stopped by SIGTERM. {if_interrupted}".strip(), 143)
    except KeyboardInterrupt:
        outcome = _failed(f"Interrupted. {if_interrupted}".strip(), 130)
    if as_json:
        print(json.dumps(redact_values(outcome.data)))
    else:
        outcome.show()
    raise typer.Exit(outcome.code)


def _failed(message: str, code: int, **details: str) -> Outcome:
    print(printable(message), file=sys.stderr)
    return Outcome({"error": message, **details}, lambda: None, code)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Also at the level of file descriptors: an environment may print, or start programs that do."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
