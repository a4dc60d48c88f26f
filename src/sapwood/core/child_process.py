"""A child process that exchanges messages with us, one line each, on its standard input and output."""

import contextlib
import json
import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Codec:
    """Turns a message into one line and back. `decode` raises `ValueError` for a line that is no message."""

    encode: Callable[[Any], bytes]
    decode: Callable[[bytes], Any]


# Unlike a pickle, JSON is safe to read from a child that runs model-written code.
JSON_LINES = Codec(encode=lambda message: json.dumps(message).encode() + b"\n", decode=json.loads)


class NoReply(Exception):
    """The child died, ran out of time, or wrote something that is no message. It has been stopped."""

    def __init__(self, last_error_line: str, *, timed_out: bool) -> None:
        super().__init__(last_error_line)
        self.last_error_line = last_error_line
        self.timed_out = timed_out


class ChildProcess:
    """Starts a program, sends it messages, and waits for its replies with a deadline.

    The program should exit at the end of its input, so that it does not outlive us if we are killed.
    When it is stopped, it gets `exit_seconds` to do so.
    """

    def __init__(
        self,
        command: Sequence[str],
        codec: Codec = JSON_LINES,
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        exit_seconds: float = 0.0,
    ) -> None:
        self._codec = codec
        self._exit_seconds = exit_seconds
        # A file, as a pipe that nobody reads would fill up and block the child.
        self._stderr = tempfile.TemporaryFile("a+", encoding="utf-8", errors="replace")  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                command,
                env=env,
                cwd=cwd,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                start_new_session=True,  # Ctrl-C does not reach it, so the current step can finish
            )
        except OSError:
            self._stderr.close()
            raise
        assert self._process.stdin and self._process.stdout
        self._stdin = self._process.stdin
        self._stdout = self._process.stdout

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send(self, message: Any) -> None:
        """Write a message. If the child is gone, the next `receive` says why."""
        line = self._codec.encode(message)
        with contextlib.suppress(OSError, ValueError):  # the pipe is broken, or closed
            self._stdin.write(line)
            self._stdin.flush()

    def receive(self, timeout: float | None) -> Any:
        """Wait for the child's next message, or raise `NoReply`."""
        timed_out = threading.Event()

        def time_out() -> None:
            timed_out.set()
            self.end()

        # A read from a pipe has no time limit on every platform. Ending the child ends the read.
        timer = threading.Timer(timeout, time_out) if timeout is not None else None
        if timer:
            timer.daemon = True
            timer.start()
        try:
            with contextlib.suppress(ValueError):
                message = self._codec.decode(self._stdout.readline())
                if not timed_out.is_set():
                    return message
        except BaseException:
            self.close()  # or the reply would be taken for that to the next message
            raise
        finally:
            if timer:
                timer.cancel()
        self.end()
        no_reply = NoReply(self.last_error_line(), timed_out=timed_out.is_set())
        self.close()
        raise no_reply

    def last_error_line(self) -> str:
        """The last line of its standard error, which usually says why it died. It is empty after `close`."""
        try:
            self._stderr.seek(0)
            return self._stderr.read().strip().rpartition("\n")[2]
        except ValueError:
            return ""

    def end(self) -> None:
        """Close the child's input, and kill it if it has not exited within `exit_seconds`."""
        with contextlib.suppress(OSError):
            self._stdin.close()
        try:
            self._process.wait(self._exit_seconds)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def close(self) -> None:
        """End the child, and release its pipes."""
        self.end()
        self._close_streams()

    def detach(self) -> None:
        """Close the child's input, and let it exit in its own time. This never blocks."""
        self._close_streams()
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting, and starts no more threads
            threading.Thread(target=self._process.wait, daemon=True).start()

    def _close_streams(self) -> None:
        for stream in (self._stdin, self._stdout, self._stderr):
            with contextlib.suppress(OSError):
                stream.close()
