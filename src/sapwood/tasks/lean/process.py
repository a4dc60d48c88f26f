"""One of our Lean programs, alive in a sandbox of its own. It answers a line of JSON with another."""

import functools
import json
import re
import shutil
import subprocess
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from sapwood.core.errors import InputError, RunError
from sapwood.sandbox import Outcome, Sandbox, SandboxSettings
from sapwood.sandbox.backends import SandboxLayout
from sapwood.sandbox.host import choose_backend

START_SECONDS = 300.0
MAX_IMPORT_LISTS = 3  # each takes up to a gigabyte or so, for as long as Lean lives
_INSTALL = "Install Lean 4 with elan and run `elan default stable`, or: conda install -c conda-forge lean4"
_IMPORT = re.compile(r"^\s*(import .*)", re.M)
# By default each thread has a stack of 1 GB, which the kernel counts against the limit on memory.
_START = "coproc lean --threads=1 --tstack=65536 --run program.lean 2>&1"
_ASK = 'cat request >&"${COPROC[1]}" && head -n 1 <&"${COPROC[0]}"'


class LeanStopped(Exception):
    """The request took Lean over a limit, or crashed it."""


class LeanProcess:
    """A Lean program that answers requests. After it was stopped, the next request starts it anew."""

    def __init__(self, program: str, settings: SandboxSettings) -> None:
        in_image = choose_backend(settings) in ("docker", "podman")
        layout = SandboxLayout(None if in_image else toolchain())  # an image brings its own Lean
        self._box = Sandbox(settings, _layout=layout)
        folder = resources.files(__package__)
        self._source = (folder / "common.lean").read_bytes() + (folder / program).read_bytes()
        self._imported: set[str] = set()  # empty unless it is running

    def ask(self, source: str, **request: object) -> dict[str, Any]:
        """Send a request about the theorem in `source`, and return the reply, or raise `LeanStopped`."""
        is_fresh = not self._imported
        self.prepare("\n".join(_IMPORT.findall(source)))
        outcome = self._send({"source": source, **request})
        reply = _parse_reply(outcome)
        if reply is not None:
            return reply
        self.close()
        if not is_fresh and outcome.limit in ("memory", None):  # earlier requests may be to blame
            return self.ask(source, **request)
        raise LeanStopped(
            f"Lean stopped at the limit on {outcome.limit}" if outcome.limit else "Lean crashed"
        )

    def close(self) -> None:
        self._imported.clear()
        self._box.close()

    def prepare(self, imports: str = "") -> None:
        """Start Lean and load the imports. That is no work of the model's, so it has its own time limit."""
        if imports in self._imported:
            return
        if len(self._imported) == MAX_IMPORT_LISTS:
            self.close()
        if not self._imported:
            self._box.write({"program.lean": self._source})
            self._box.shell(_START)
        outcome = self._send({"source": f"{imports}\ntheorem _stated : True := sorry"}, START_SECONDS)
        if _parse_reply(outcome) is None:
            self.close()
            raise RunError(
                f"Lean did not start in the sandbox: {outcome!s:.300}. "
                "It is tested with Lean 4.33 and env.sandbox.memory_mb=4096.",
                "state",
            )
        self._imported.add(imports)

    def _send(self, request: Mapping[str, Any], seconds: float | None = None) -> Outcome:
        line = json.dumps(request, ensure_ascii=False, separators=(",", ":"))
        self._box.write({"request": line.encode(errors="replace") + b"\n"})
        return self._box.shell(_ASK, seconds=seconds)


def _parse_reply(outcome: Outcome) -> dict[str, Any] | None:
    try:
        reply = json.loads(outcome.output)
    except (ValueError, RecursionError):
        return None
    return reply if outcome.ok and isinstance(reply, dict) else None


def toolchain() -> Path:
    """Return the folder of the Lean toolchain on the PATH."""
    lean = shutil.which("lean")
    if not lean:
        raise InputError(f"The environment lean needs the program lean on PATH. {_INSTALL}")
    return _prefix(lean)


@functools.cache
def _prefix(lean: str) -> Path:
    """Ask the program for its toolchain, since elan's `lean` is only a launcher that lies elsewhere."""
    try:
        output = subprocess.check_output([lean, "--print-prefix"], stderr=subprocess.DEVNULL, timeout=60)
    except (OSError, subprocess.SubprocessError):
        output = b""
    prefix = Path(output.decode(errors="replace").strip())
    if not (prefix.is_absolute() and (prefix / "lib" / "lean" / "Init.olean").is_file()):
        raise InputError(f"`{lean} --print-prefix` names no toolchain of Lean 4. {_INSTALL}")
    return prefix
