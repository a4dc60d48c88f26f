"""The process that holds an environment of `verifiers`, for all the episodes of a run.

That package pins versions which clash with other extras, and it takes over signals. So it has a process,
and if you like a Python, of its own.
"""

import json
import os
import secrets
import threading
import weakref
from pathlib import Path
from typing import Any

from sapwood.adapters.verifiers.sapwood_guest.wire import GuestReady, GuestRequest, decode, encode
from sapwood.core.child_process import ChildProcess, Codec, NoReply
from sapwood.core.deadlines import deadline_paused
from sapwood.core.errors import InputError

LOADING_SECONDS = 1800.0  # it may download a data set
# Our folder goes last on the path, so that its env.py and process.py hide no module of the user's.
_LAUNCH = "import runpy, sys; sys.path.append(sys.argv.pop()); runpy.run_module('sapwood_guest')"
_running: weakref.WeakValueDictionary[str, "GuestProcess"] = weakref.WeakValueDictionary()
_starting = threading.Lock()


class GuestProcess:
    """A process that has loaded one environment. It ends when nothing refers to it, or when we exit."""

    def __init__(self, python: str, request: GuestRequest) -> None:
        self.secret = request.secret
        # Its tool servers start in other folders, and must find a module that lies in this one.
        path = os.pathsep.join(filter(None, [str(Path.cwd()), os.environ.get("PYTHONPATH")]))
        command = [python, "-c", _LAUNCH, str(Path(__file__).parent)]
        try:
            self._child = ChildProcess(command, Codec(encode, decode), env=os.environ | {"PYTHONPATH": path})
        except OSError as error:
            raise InputError(f"env.python: cannot run {python}: {error.strerror}.", "state") from None
        # The garbage collector may run this on any thread, so it must not wait for the exit.
        self._detach = weakref.finalize(self, self._child.detach)
        self.loaded = self._load(request)
        self.task_indexes = {as_key(data): index for index, data in enumerate(self.loaded.tasks)}
        prompts = {as_key(data.get("prompt")) for data in self.loaded.tasks}
        self.prompts_differ = 2 * len(prompts) > len(self.task_indexes)

    @property
    def is_alive(self) -> bool:
        return self._child.is_alive

    def cause_of_exit(self) -> str:
        return _cause(self._child.last_error_line())

    def _load(self, request: GuestRequest) -> GuestReady:
        self._child.send(request)
        try:
            reply = self._child.receive(LOADING_SECONDS)
        except NoReply as error:
            if error.timed_out:
                raise InputError(f"{request.id} took over {LOADING_SECONDS:g} s to load.", "state") from None
            cause = _cause(error.last_error_line)
        else:
            if isinstance(reply, GuestReady):
                return reply
            cause = " ".join(reply.cause.split())
        self._detach()
        raise InputError(f"Cannot use {request.id}: {cause.rstrip('.'):.600}.", "state")


def guest_for(python: str, name: str, config: dict[str, Any], size: int | None) -> GuestProcess:
    """Return the process that all episodes with these options share. One that died is started again."""
    key = as_key([python, name, config, size, str(Path.cwd())])
    with deadline_paused(), _starting:
        guest = _running.get(key)
        if guest is None or not guest.is_alive:
            guest = GuestProcess(python, GuestRequest(name, config, size, secrets.token_hex(16)))
            _running[key] = guest
        return guest


def as_key(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=str)


def _cause(last_error_line: str) -> str:
    return f"{last_error_line:.300}" or "it exited with no error message"
