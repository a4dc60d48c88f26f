"""An inference server that this run has started, and that does not outlive it."""

import contextlib
import http.client
import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from sapwood.chat.endpoint import MAX_QUOTED
from sapwood.core.addresses import LOOPBACK
from sapwood.core.errors import InputError
from sapwood.core.redaction import redact_error
from sapwood.model.servers import guard

START_SECONDS = 1800  # a large model's kernels take minutes to compile
_POLL_SECONDS = 0.2
_ERROR = re.compile(r"\b\w*(?:Error|Exception|error): .*")


class ServerProcess:
    def __init__(
        self, name: str, command: Sequence[str], environment: Mapping[str, str], folder: Path, log: Path
    ) -> None:
        """`folder` has its weights, and is removed with it."""
        self._name = name
        self._log = log
        log.touch(mode=0o600)
        with log.open("wb") as output:
            self._guard = subprocess.Popen(
                [sys.executable, "-I", guard.__file__, folder, *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | dict(environment),
                start_new_session=True,  # Ctrl-C does not reach it, so the current step can finish
            )
        self._running_from = 0  # in the log

    def wait_until_up(self, port: int) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not _is_healthy(port):
            if cause := self.why_stopped(_POLL_SECONDS):
                raise InputError(f"{cause} sampler.flags passes it more flags.", "model")
            if time.monotonic() > deadline:
                raise InputError(f"{self._name} is not up after {START_SECONDS} s. See {self._log}.", "model")
        self._running_from = self._log.stat().st_size

    def why_stopped(self, wait_seconds: float) -> str | None:
        """Return None if it still runs after so long."""
        try:
            self._guard.wait(wait_seconds)
        except subprocess.TimeoutExpired:
            return None
        lines = self._log.read_bytes()[self._running_from :].decode(errors="replace").splitlines()
        # Its first error is the cause. The later ones are those of processes that waited for the first.
        errors = [match[0] for line in lines if "WARNING" not in line and (match := _ERROR.search(line))]
        cause = redact_error((errors or lines[-1:] or ["It was killed"])[0])[:MAX_QUOTED].rstrip(".")
        return f"{self._name} has stopped: {cause}. Its log is {self._log}."

    def close(self) -> None:
        """End it. Its log stays only if it had stopped by itself."""
        was_running = self._guard.poll() is None
        self._guard.communicate(b"\n")  # closing is not enough, as a forked process may hold the pipe too
        if was_running and self._running_from:
            self._log.unlink(missing_ok=True)


def _is_healthy(port: int) -> bool:
    try:
        with contextlib.closing(http.client.HTTPConnection(LOOPBACK, port, timeout=5)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == http.client.OK
    except (OSError, http.client.HTTPException):
        return False
