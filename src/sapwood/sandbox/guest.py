"""The first process of a sandbox. It runs commands for the host, and watches their limits.

It is sent as text to whatever Python the sandbox has, so it uses the standard library alone. As process 1
it ignores signals from inside, and its exit ends every other process.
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
KILOBYTE = 1 << 10
MEGABYTE = 1 << 20
CHUNK_BYTES = 1 << 16
STATUS_BYTES = 64
PR_SET_DUMPABLE = 4
CLONE_NEWNS = 0x20000
MS_NOSUID = 2
MS_NODEV = 4
CAPABILITY_VERSION = 0x20080522
HOST_INPUT = 0  # the file descriptor on which the host's requests come
CANNOT_EXECUTE = 126  # the shell's exit code for that


class Guest:
    """The host calls `run`, `run_in_shell`, `write` and `end_jobs` by name."""

    def __init__(self, limits: dict[str, Any]) -> None:
        self.limits = limits
        self.isolated = os.getpid() == 1
        self.home = Path.cwd()
        self.groups: set[int] = set()  # the process group of each command that was started
        self.shell: subprocess.Popen[bytes] | None = None
        self.status_pipe = (-1, -1)  # on which the shell reports each command's exit code

    def run(self, argv: list[str], stdin: str, seconds: float) -> dict[str, Any]:
        # From a file, as writing to a pipe would block on a program that does not read.
        with tempfile.TemporaryFile() as input_file:
            input_file.write(stdin.encode(errors="replace"))
            input_file.seek(0)
            process = self.start(argv, input_file)
        result = self.watch(process, seconds, None)
        self.send_signal(signal.SIGKILL, [process.pid])
        self.reap(process)
        return result

    def run_in_shell(self, command: str, seconds: float) -> dict[str, Any]:
        if self.shell is not None and self.shell.poll() is not None:
            self.reap(self.shell)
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
        self.send_signal(signal.SIGKILL)
        if self.shell is not None:
            self.shell.wait()
        return {}

    def start(self, argv: list[str], stdin: Any, *inherited_fds: int) -> "subprocess.Popen[bytes]":
        if argv[:1] == ["python"]:
            argv = [sys.executable, *argv[1:]]
        process = subprocess.Popen(
            argv,
            bufsize=0,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=inherited_fds,
            start_new_session=True,
            preexec_fn=self.set_backstops,
        )
        self.groups.add(process.pid)
        return process

    def reap(self, process: "subprocess.Popen[bytes]") -> None:
        self.groups.discard(process.pid)
        with process:  # leaving it closes the pipes, and waits for the exit
            pass

    def set_backstops(self) -> None:
        """Set the kernel's limits. They hold between two calls of `exceeded_limit`, which names ours."""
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
        """Collect a command's output until it ends or passes a limit. A shell reports the end on `status`."""
        assert process.stdout
        pipe = process.stdout.fileno()
        sources = [HOST_INPUT, pipe] if status is None else [HOST_INPUT, pipe, status]
        max_output = self.limits["output_kb"] * KILOBYTE
        output = bytearray()
        exit_code = None
        limit = None
        started = time.monotonic()
        last_checked = started
        while limit is None:
            # Once the command has ended, only what is already in the pipe is read.
            ready, _, _ = select.select(sources, [], [], POLL_SECONDS if exit_code is None else 0)
            if HOST_INPUT in ready:  # the host sends nothing during a command, so it has gone
                sys.exit()
            chunk = os.read(pipe, CHUNK_BYTES) if pipe in ready else b""
            if chunk:
                output += chunk
            elif exit_code is not None:
                limit = self.exceeded_limit()
                break
            elif status is not None and status in ready:
                reported = os.read(status, STATUS_BYTES).strip()
                exit_code = int(reported) if reported.isdigit() else 1
            else:
                # A closed pipe is always ready, so `select` has not waited.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    exit_code = process.wait(POLL_SECONDS if pipe in ready else 0)
            now = time.monotonic()
            if len(output) > max_output:
                limit = "output"
            elif now > started + seconds:
                limit = "time"
            elif now > last_checked + POLL_SECONDS:
                limit = self.exceeded_limit()
                last_checked = now
        if limit:
            self.send_signal(signal.SIGKILL)
            process.wait()
        text = output[:max_output].decode(errors="replace")
        return {"exit_code": exit_code, "output": text, "limit": limit}

    def exceeded_limit(self) -> str | None:
        """The limit on processes or on memory, if all of the sandbox's processes together are over it."""
        if not self.isolated:
            return None
        kilobytes = list(self.resident_kilobytes())
        if len(kilobytes) > self.limits["processes"]:
            return "processes"
        if sum(kilobytes) * KILOBYTE > self.limits["memory_mb"] * MEGABYTE:
            return "memory"
        return None

    def resident_kilobytes(self) -> Iterator[int]:
        """The memory of each process. On the way it reaps the orphans, which fall to process 1."""
        for entry in Path("/proc").iterdir():
            if not entry.name.isdigit() or entry.name == "1":
                continue
            pid = int(entry.name)
            with contextlib.suppress(OSError):
                if pid not in self.groups:
                    with contextlib.suppress(ChildProcessError):
                        os.waitpid(pid, os.WNOHANG)
                status = (entry / "status").read_bytes()
                yield sum(map(int, re.findall(rb"^Rss(?:Anon|Shmem):\s*(\d+)", status, re.M)))

    def send_signal(self, number: int, groups: list[int] | None = None) -> None:
        """Signal these process groups, or by default everything in the sandbox."""
        everyone = [1] if self.isolated else self.groups  # -1 means all processes but the sender
        for group in groups or everyone:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(-group, number)


def call_libc(function: str, *arguments: Any) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(f"{function}: {os.strerror(ctypes.get_errno())}")


def mount_with_size(folders: list[str], megabytes: int) -> None:
    """Do what an old bubblewrap cannot: cover each folder with an empty one that has a size."""
    home = Path.cwd()
    call_libc("unshare", CLONE_NEWNS)  # bubblewrap's own mounts may belong to an outer user namespace
    flags = ctypes.c_ulong(MS_NOSUID | MS_NODEV)
    options = f"mode=1777,size={megabytes}m".encode()
    for folder in folders:
        Path(folder).mkdir(parents=True, exist_ok=True)  # it may lie in one that was just covered
        call_libc("mount", b"tmpfs", os.fsencode(folder), b"tmpfs", flags, options)
    os.chdir(home)


def drop_capabilities() -> None:
    """Empty this process's sets. Bubblewrap has seen to it that no program can gain any."""
    header = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0)
    call_libc("capset", header, (ctypes.c_uint32 * 6)())


def main(limits: dict[str, Any]) -> None:
    unsized_folders = limits.get("unsized_folders")
    if unsized_folders:
        mount_with_size(unsized_folders, limits["disk_mb"])
    user = limits["user"]
    if user:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    if unsized_folders:
        drop_capabilities()
    if sys.platform == "linux":  # so that no command can read our memory or write to our pipes
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):  # a container engine adds these, and there is no network
            del os.environ[name]
    # Process 1 gets only the signals that it has a handler for, and Python installs one for this.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    guest = Guest(limits)
    print(json.dumps({"isolated": guest.isolated}), flush=True)
    try:
        for line in sys.stdin:
            method, arguments = json.loads(line)
            guest.send_signal(signal.SIGCONT)
            try:
                result = getattr(guest, method)(*arguments)
            except OSError as error:  # earlier commands used up the disk or the processes
                result = {"exit_code": CANNOT_EXECUTE, "output": str(error), "limit": None}
            guest.send_signal(signal.SIGSTOP)  # nothing runs unwatched
            print(json.dumps(result), flush=True)
    finally:
        guest.send_signal(signal.SIGKILL)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
