"""The first process of a sandbox. It runs commands for the host, and watches their limits.

It is sent as text to whatever Python the sandbox has, so it uses the standard library alone. As process 1
it is deaf to signals from inside, and its exit ends every other process.
"""

import contextlib
import ctypes
import json
import os
import re
import resource
import select
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

POLL_SECONDS = 0.02
MEGABYTE = 1 << 20
PR_SET_DUMPABLE = 4


class Guest:
    def __init__(self, limits: dict[str, Any]) -> None:
        self.limits = limits
        self.isolated = os.getpid() == 1
        self.home = Path.cwd()
        self.groups: set[int] = set()
        self.shell: subprocess.Popen[bytes] | None = None
        self.status_pipe = (-1, -1)

    def run(self, argv: list[str], stdin: str, seconds: float) -> dict[str, Any]:
        with tempfile.TemporaryFile() as given:
            given.write(stdin.encode(errors="replace"))
            given.seek(0)
            process = self.start(argv, given)
        result = self.watch(process, seconds, None)
        self.send(signal.SIGKILL, [process.pid])
        self.forget(process)
        return result

    def run_in_shell(self, command: str, seconds: float) -> dict[str, Any]:
        if self.shell is not None and self.shell.poll() is not None:
            self.forget(self.shell)
            for end in self.status_pipe:
                os.close(end)
            self.shell = None
        if self.shell is None:
            self.status_pipe = os.pipe()
            self.shell = self.start(["bash", "--norc"], subprocess.PIPE, self.status_pipe[1])
        assert self.shell.stdin
        quoted = shlex.quote(command.replace("\0", ""))
        with contextlib.suppress(BrokenPipeError):
            line = f"eval {quoted} </dev/null; builtin echo $? >&{self.status_pipe[1]}\n"
            self.shell.stdin.write(line.encode(errors="replace"))
        return self.watch(self.shell, seconds, self.status_pipe[0])

    def write(self, files: dict[str, str]) -> dict[str, Any]:
        for name, text in files.items():
            path = self.home / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(bytes.fromhex(text))
        return {}

    def end_jobs(self) -> dict[str, Any]:
        self.send(signal.SIGKILL)
        if self.shell is not None:
            self.shell.wait()
        return {}

    def start(self, argv: list[str], stdin: Any, *keep: int) -> "subprocess.Popen[bytes]":
        process = subprocess.Popen(
            [sys.executable if part == "python" else part for part in argv[:1]] + argv[1:],
            bufsize=0,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=keep,
            start_new_session=True,
            preexec_fn=self.set_backstops,
        )
        self.groups.add(process.pid)
        return process

    def forget(self, process: "subprocess.Popen[bytes]") -> None:
        self.groups.discard(process.pid)
        with process:
            pass

    def set_backstops(self) -> None:
        """The kernel's limits hold between two looks of `exceeded`, which names the one that was hit."""
        backstops = {
            resource.RLIMIT_DATA: 2 * self.limits["memory_mb"] * MEGABYTE,
            resource.RLIMIT_FSIZE: self.limits["disk_mb"] * MEGABYTE,
            resource.RLIMIT_CORE: 0,
        }
        if self.isolated:  # elsewhere it would count all the user's processes
            backstops[resource.RLIMIT_NPROC] = self.limits["process_backstop"]
        for kind, value in backstops.items():
            with contextlib.suppress(ValueError, OSError):  # a lower one is in force
                resource.setrlimit(kind, (value, value))

    def watch(self, process: "subprocess.Popen[bytes]", seconds: float, status: int | None) -> dict[str, Any]:
        assert process.stdout
        pipe, output = process.stdout.fileno(), bytearray()
        sources = [0, pipe] if status is None else [0, pipe, status]
        room, started = self.limits["output_kb"] * 1024, time.monotonic()
        code, limit, looked = None, None, started
        while limit is None:
            ready = select.select(sources, [], [], POLL_SECONDS if code is None else 0)[0]
            if 0 in ready:  # the host has gone
                sys.exit()
            if pipe in ready and (chunk := os.read(pipe, 1 << 16)):
                output += chunk
            elif code is not None:
                limit = self.exceeded()
                break
            elif status in ready and status is not None:
                said = os.read(status, 64).strip()
                code = int(said) if said.isdigit() else 1
            else:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    code = process.wait(POLL_SECONDS if pipe in ready else 0)
            if len(output) > room:
                limit = "output"
            elif (now := time.monotonic()) > started + seconds:
                limit = "time"
            elif now > looked + POLL_SECONDS:
                limit, looked = self.exceeded(), now
        if limit:
            self.send(signal.SIGKILL)
            process.wait()
        return {"exit_code": code, "output": output[:room].decode(errors="replace"), "limit": limit}

    def exceeded(self) -> str | None:
        if not self.isolated:
            return None
        kilobytes = list(self.resident_kilobytes())
        if len(kilobytes) > self.limits["processes"]:
            return "processes"
        return "memory" if sum(kilobytes) > self.limits["memory_mb"] * 1024 else None

    def resident_kilobytes(self) -> Iterator[int]:
        """Of each process. On the way it buries the orphans, which fall to process 1."""
        for entry in Path("/proc").iterdir():
            if entry.name.isdigit() and entry.name != "1":
                with contextlib.suppress(OSError):
                    if int(entry.name) not in self.groups:
                        with contextlib.suppress(ChildProcessError):
                            os.waitpid(int(entry.name), os.WNOHANG)
                    status = (entry / "status").read_bytes()
                    yield sum(map(int, re.findall(rb"^Rss(?:Anon|Shmem):\s*(\d+)", status, re.M)))

    def send(self, number: int, groups: list[int] | None = None) -> None:
        everyone = [1] if self.isolated else self.groups  # -1 means all processes but the sender
        for group in groups or everyone:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(-group, number)


def main(limits: dict[str, Any]) -> None:
    if user := limits["user"]:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    if sys.platform == "linux":  # so that no command can read our memory or write to our pipes
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):  # a container engine adds these, and there is no network
            del os.environ[name]
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    guest = Guest(limits)
    print(json.dumps({"isolated": guest.isolated}), flush=True)
    try:
        for line in sys.stdin:
            method, arguments = json.loads(line)
            guest.send(signal.SIGCONT)
            try:
                result = getattr(guest, method)(*arguments)
            except OSError as error:  # earlier commands used up the disk or the processes
                result = {"exit_code": 126, "output": str(error), "limit": None}
            guest.send(signal.SIGSTOP)  # nothing runs unwatched
            print(json.dumps(result), flush=True)
    finally:
        guest.send(signal.SIGKILL)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
