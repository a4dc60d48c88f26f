"""The process that holds an environment of `verifiers`, for all the episodes of a run.

That package pins versions which clash with other extras, and it takes over signals. So it has a process,
and if you like a Python, of its own.
"""

import contextlib
import json
import os
import secrets
import subprocess
import tempfile
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

from sapwood.adapters.verifiers.sapwood_guest.wire import Job, Ready, decoded, encoded
from sapwood.core.deadlines import deadline_paused
from sapwood.core.errors import InputError

LOADING_SECONDS = 1800.0  # it may download a data set
_LAUNCH = "import runpy, sys; sys.path.append(sys.argv.pop()); runpy.run_module('sapwood_guest')"
_running: weakref.WeakValueDictionary[str, "Guest"] = weakref.WeakValueDictionary()
_starting = threading.Lock()


class Guest:
    """It ends when nothing refers to it any more, or when we do."""

    def __init__(self, python: str, job: Job) -> None:
        self.secret = job.secret
        self._said = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        # Its tool servers start in other folders, and must find a module that lies in this one.
        path = os.pathsep.join(filter(None, [str(Path.cwd()), os.environ.get("PYTHONPATH")]))
        try:
            self._process = subprocess.Popen(
                [python, "-c", _LAUNCH, str(Path(__file__).parent)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._said,
                env=os.environ | {"PYTHONPATH": path},
                start_new_session=True,  # Ctrl-C lets the present step finish
            )
        except OSError as error:
            self._said.close()
            raise InputError(f"env.python: cannot run {python}: {error.strerror}.", "state") from None
        self._end = weakref.finalize(self, _end, self._process, self._said)
        self.ready = self._load(job)
        self.places = {as_key(data): place for place, data in enumerate(self.ready.tasks)}
        prompts = {as_key(data.get("prompt")) for data in self.ready.tasks}
        self.prompts_differ = 2 * len(prompts) > len(self.places)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def last_words(self) -> str:
        self._said.seek(0)
        return self._said.read().strip().rpartition("\n")[2][:300] or "it ended without a word"

    def _load(self, job: Job) -> Ready:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(encoded(job))
            self._process.stdin.flush()
        with ThreadPoolExecutor(1) as thread:
            try:
                line = thread.submit(self._process.stdout.readline).result(LOADING_SECONDS)
            except BaseException as error:
                self._process.kill()
                if not isinstance(error, TimeoutError):
                    raise
                raise InputError(f"{job.id} took over {LOADING_SECONDS:g} s to load.", "state") from None
        if line and isinstance(answer := decoded(line), Ready):
            return answer
        cause = " ".join(answer.cause.split()) if line else self.last_words()
        self._end()
        raise InputError(f"Cannot use {job.id}: {cause.rstrip('.'):.600}.", "state")


def guest_for(python: str, name: str, config: dict[str, Any], size: int | None) -> Guest:
    """One that died is started again."""
    key = as_key([python, name, config, size, str(Path.cwd())])
    with deadline_paused(), _starting:
        if not ((guest := _running.get(key)) and guest.is_alive):
            guest = _running[key] = Guest(python, Job(name, config, size, secrets.token_hex(16)))
        return guest


def as_key(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=str)


def _end(process: "subprocess.Popen[bytes]", said: IO[str]) -> None:
    """The guest leaves once its input closes. Nothing waits for that, as any thread may come here."""
    for stream in (process.stdin, process.stdout, said):
        with contextlib.suppress(OSError):
            stream and stream.close()
    with contextlib.suppress(RuntimeError):  # we are exiting too
        threading.Thread(target=process.wait, daemon=True).start()
