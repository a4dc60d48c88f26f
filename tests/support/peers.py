"""Virtual environments for packages whose pins clash with ours: `python -m tests.support.peers`.

Each is laid over the tests' own, so its file in `tests/peers` pins only what that lacks or has otherwise.
"""

import contextlib
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from tests.support.optional import lacking

PEERS = Path(sys.prefix) / "peers"
FILES = Path(__file__).parent.parent / "peers"


def python_with(name):
    python = PEERS / name / "bin" / "python"
    if not python.exists():
        lacking(f"{python}, which `make test` installs")
    return str(python)


def from_the_docs(name, folder):
    """An example that needs one of these Pythons, and so cannot run with the rest of its page."""
    page = (FILES.parent.parent / "docs" / "adapters.md").read_text()
    file = folder / name
    file.write_text(re.search(rf"^# {name}\n(.*?)^```", page, re.M | re.S)[1])
    return file


@contextlib.contextmanager
def openenv_server(folder):
    command = [python_with("mcp1"), FILES / "openenv_server.py"]
    # Without a PATH, `openenv init` finds no uv to lock versions with.
    with subprocess.Popen(command, cwd=folder, env={"PATH": ""}, stdout=subprocess.PIPE) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def install(pins):
    folder = PEERS / pins.stem
    venv.create(folder, clear=True, symlinks=True)
    (next(folder.glob("lib/*/site-packages")) / "ours.pth").write_text(sysconfig.get_path("purelib"))
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", "--requirement", pins], check=True)


if __name__ == "__main__":
    for pins in sorted(FILES.glob("*.txt")):
        install(pins)
