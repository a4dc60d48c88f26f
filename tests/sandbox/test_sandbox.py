"""Each misbehaving program stops by itself in the end, and the test asserts that a limit came first."""

import json
import socket
import subprocess
import sys
import time
import uuid

import psutil
import pytest

from sapwood import InputError, ToolCall
from sapwood.sandbox import Sandbox, SandboxSettings, backends
from tests.support.chat import play_moves

LOOP = "import time\nend = time.time() + 30\nwhile time.time() < end: pass\nprint('finished')"
HOG = "held = [b'x' * 10_000_000 for _ in range(200)]\nprint('finished')"
SHARED_HOG = "import mmap\nheld = mmap.mmap(-1, 2 * 10**9)\n" + HOG.replace(
    "held = [b'x' * 10_000_000", "[held.write(b'x' * 10_000_000)"
)
FLOOD = """
import os, time
for _ in range(200):
    if not os.fork():
        os.setsid()
        time.sleep(30)
        os._exit(0)
print('finished')
"""
CHATTER = "for _ in range(100_000): print('x' * 999)\nprint('finished')"
FILLER = "for n in range(100): open(f'f{n}', 'wb').write(b'x' * 1_000_000)\nprint('finished')"


@pytest.fixture
def processes_in_sandboxes():
    """Ours are descendants of this process for as long as their namespace lives. Lean's outlive a test."""
    earlier = set(psutil.Process().children(recursive=True))
    return lambda: [
        child for child in set(psutil.Process().children(recursive=True)) - earlier if "-I" in child.cmdline()
    ]


@pytest.mark.parametrize(
    ("code", "limit"),
    [
        (LOOP, "time"),
        (HOG, "memory"),
        (SHARED_HOG, "memory"),
        (FLOOD, "processes"),
        (CHATTER, "output"),
        (FILLER, "No space left"),
    ],
    ids=["loop", "hog", "shared hog", "flood", "chatter", "filler"],
)
def test_a_limit_stops_it_and_the_sandbox_goes_on(code, limit, processes_in_sandboxes):
    with Sandbox(SandboxSettings(seconds=2, memory_mb=200, disk_mb=8)) as box:
        outcome = box.python(code)
        assert not outcome.ok and "finished" not in outcome.output
        assert outcome.limit == limit or (limit == "No space left" and limit in outcome.output)
        assert len(outcome.output) <= 1 << 20
        assert box.python("print(1 + 1)").output == "2\n"
        inside = processes_in_sandboxes()
    assert inside and psutil.wait_procs(inside, timeout=2)[1] == []


def test_a_limit_is_a_failed_step_of_a_scored_episode(processes_in_sandboxes):
    moves = [ToolCall("python", {"code": code}) for code in (LOOP, HOG, FLOOD, CHATTER, "print(6)")]
    played = play_moves(
        "math",
        moves,
        env__python=True,
        env__sandbox={"seconds": 2, "memory_mb": 200},
        rollout__call_timeout=1.5,
    )
    assert [exchange.status for exchange in played.exchanges] == ["tool_error"] * 4 + ["ok"]
    assert played.score.success == 0 and processes_in_sandboxes() == []


def test_it_sees_no_file_and_no_variable_of_ours(tmp_path, monkeypatch):
    secret = tmp_path / "secret.txt"
    secret.write_text("hidden words")
    monkeypatch.setenv("SAPWOOD_TEST_SECRET", "hidden words")
    with Sandbox() as box:
        for path in (secret, __file__):
            assert "FileNotFoundError" in box.python(f"print(open({str(path)!r}).read())").output
        assert "hidden words" not in box.shell("env; cat /proc/*/environ").output
        assert not box.shell("touch /usr/made-in-a-test").ok
        assert box.shell("id -u").output != "0\n"


@pytest.mark.parametrize("backend", ["bubblewrap", "unisolated"])
def test_a_toolchains_programs_come_first(backend, tmp_path):
    for folder in ("bin", "lib"):
        (tmp_path / folder).mkdir()
    (tmp_path / "lib" / "words").write_text("ours\n")
    (tmp_path / "settings").write_text("hidden words")
    (tmp_path / "bin" / "date").write_text('#!/bin/sh\ncat "$(dirname "$0")/../lib/words"')
    for name in ("bin/date", "lib"):
        (tmp_path / name).chmod(0o777)
    with Sandbox(SandboxSettings(backend=backend), _layout=backends.SandboxLayout(tmp_path)) as box:
        assert box.shell("date").output == "ours\n"
        if backend == "bubblewrap":
            assert box.shell("ls /toolchain").output == "bin\nlib\n"
            assert "Read-only" in box.shell("touch /toolchain/lib/new").output


def test_one_command_may_have_a_time_limit_of_its_own():
    with Sandbox(SandboxSettings(seconds=0.05)) as box:
        assert box.run(["sleep", "0.2"], seconds=20).ok and box.shell("sleep 0.2", seconds=20).ok
        assert box.shell("sleep 20").limit == "time"


def test_it_cannot_reach_our_own_loopback_server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket\nsocket.create_connection({server.getsockname()}, 2)"
        with Sandbox() as box:
            assert "ConnectionRefusedError" in box.python(code).output
        with Sandbox(SandboxSettings(backend="unisolated")) as box:
            assert box.python(code).ok


def test_the_shell_keeps_its_state_and_recovers_from_an_exit_and_a_limit():
    with Sandbox(SandboxSettings(seconds=1)) as box:
        box.shell("mkdir sub && cd sub && X=7 && echo kept > file")
        assert box.shell("echo $X; basename $PWD; cat").output == "7\nsub\n"
        assert box.shell("echo 'unclosed").exit_code == 2
        assert box.shell("exit 3").exit_code == 3
        assert box.shell("sleep 30").limit == "time"
        assert box.shell("cat sub/file").output == "kept\n"
    with Sandbox() as other:
        assert other.shell("ls").output == ""


def test_a_killed_owner_leaves_no_process():
    mark = uuid.uuid4().hex
    code = f"from sapwood.sandbox import Sandbox\nSandbox().shell('setsid bash -c \"sleep 30; : {mark}\"')"
    with subprocess.Popen([sys.executable, "-"], stdin=subprocess.PIPE, text=True) as owner:
        owner.stdin.write(code)
        owner.stdin.close()
        deadline = time.monotonic() + 20
        while not any(mark in str(child.info["cmdline"]) for child in psutil.process_iter(["cmdline"])):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        family = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    alive = psutil.wait_procs(family, timeout=3)[1]
    assert family and [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []


def test_without_a_sandbox_it_refuses_and_says_how_to_install_one(monkeypatch):
    monkeypatch.setattr(backends.shutil, "which", lambda _: None)
    with pytest.raises(InputError, match=r"apt install bubblewrap.*backend=unisolated"):
        Sandbox(SandboxSettings(seconds=1.25))


@pytest.mark.parametrize("engine", ["docker", "podman"])
def test_a_container_is_asked_for_every_limit_and_no_mount(engine):
    argv = backends.launch(engine, SandboxSettings(), backends.SandboxLayout(), "").argv
    options = {part.partition("=")[0] for part in argv[: argv.index("--")]}
    assert options >= {"--read-only", "--pids-limit", "--memory", "--tmpfs", "--user", "--cap-drop", "--rm"}
    assert "--network=none" in argv and not options & {"-v", "--volume", "--mount", "--privileged"}


@pytest.fixture
def podman(tmp_path, monkeypatch):
    """A stand-in that isolates nothing, and builds the environment as Podman does: proxies, then --env."""
    program = tmp_path / "podman"
    program.write_text(
        f"""#!{sys.executable}
import os, sys
variables = {{name: value for name, value in os.environ.items() if name.lower().endswith("_proxy")}}
variables |= {{"FROM_IMAGE": "kept"}}
variables |= dict(part[6:].split("=", 1) for part in sys.argv if part.startswith("--env="))
guest = sys.argv[sys.argv.index("--") + 2 :]
os.execve(sys.executable, [sys.executable, *guest], variables)
"""
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")


def variables_in(backend, folder):
    command = backends.launch(backend, SandboxSettings(), backends.SandboxLayout(), str(folder))
    show = ["run", [["python", "-c", "import json, os; print(json.dumps(dict(os.environ)))"], "", 20]]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command.argv, env=command.environment, cwd=folder, **pipes) as guest:
        print(json.dumps(show), file=guest.stdin, flush=True)
        guest.stdout.readline()
        return json.loads(json.loads(guest.stdout.readline())["output"])


@pytest.mark.parametrize(
    "backend", [pytest.param("bubblewrap", marks=pytest.mark.program("bwrap")), "podman", "unisolated"]
)
def test_code_gets_one_thread_and_no_proxy(backend, podman, tmp_path, monkeypatch):
    for name in ("HTTPS_PROXY", "http_proxy", "Socks_Proxy"):
        monkeypatch.setenv(name, "http://me:hunter2@127.0.0.1:1")
    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    variables = variables_in(backend, tmp_path)
    assert [variables[f"{name}_NUM_THREADS"] for name in ("OMP", "OPENBLAS", "MKL")] == ["1"] * 3
    assert not [name for name in variables if "proxy" in name.lower()]
    assert backend != "podman" or variables["FROM_IMAGE"] == "kept"
