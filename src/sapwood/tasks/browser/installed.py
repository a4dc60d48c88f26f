"""The pages of the `miniwob` package, and a Chromium to show them."""

import functools
import shutil
from importlib.util import find_spec
from pathlib import Path

from sapwood.core.errors import InputError, suggest
from sapwood.core.extras import require

PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")  # the cheapest first


def program() -> str:
    """Return the path of Chromium, or raise `InputError` with the command that installs it."""
    require("playwright", "browser")
    for name in PROGRAMS:
        path = shutil.which(name)
        if path:
            return path
    raise InputError(
        f"This needs Chromium, as one of {', '.join(PROGRAMS)} on the PATH. "
        "On Debian, run: apt-get install chromium-headless-shell"
    )


@functools.cache
def pages() -> dict[str, Path]:
    """Return the pages by name, without importing the package, which registers them with Gymnasium."""
    require("miniwob", "browser")
    spec = find_spec("miniwob")
    assert spec and spec.origin
    return {file.stem: file for file in sorted(Path(spec.origin).parent.glob("html/miniwob/*.html"))}


def page_file(name: str) -> Path:
    if name not in pages():
        raise InputError(f"env.page: MiniWoB++ has no page {name}. {suggest(name, pages())}", "tasks")
    return pages()[name]
