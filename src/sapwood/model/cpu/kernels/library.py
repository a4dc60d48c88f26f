"""Compiles the kernels for this processor at their first use, and keeps the library in the cache."""

import ctypes
import functools
import logging
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from sapwood.core.cache import cache_folder
from sapwood.core.digest import digest
from sapwood.core.errors import InputError, first_line

log = logging.getLogger(__name__)

_FOLDER = Path(__file__).parent
# Without contraction, the compiler fuses no arithmetic by itself, which could differ from loop to loop.
_FLAGS = ["-O2", "-march=native", "-ffp-contract=off", "-pthread"]
_COMPILE_SECONDS = 120


@functools.cache
def library() -> ctypes.CDLL | None:
    """Return the compiled kernels, or None if this machine cannot build them."""
    try:
        return ctypes.CDLL(str(_build()))
    except subprocess.CalledProcessError as error:
        cause = first_line(error.stderr or error)
    except (OSError, subprocess.TimeoutExpired, InputError) as error:
        cause = first_line(error)
    log.info("Steps would be faster with a C compiler, such as GCC 12. (%s)", cause)
    return None


def _build() -> Path:
    # The predefined macros name the compiler's version and the processor's instructions, so that machines
    # which share a home folder each get their own library.
    macros = _run_compiler("-dM", "-E", "-x", "c", os.devnull)
    sources = [path.read_text() for path in sorted(_FOLDER.glob("*.[ch]"))]
    built = cache_folder("kernels") / f"{digest(macros, _FLAGS, sources)}.so"
    if not built.exists():
        # It is moved into place whole, as another process may be building it too.
        with tempfile.TemporaryDirectory(dir=built.parent) as scratch:
            output = Path(scratch, built.name)
            _run_compiler("-shared", "-fPIC", *sorted(_FOLDER.glob("*.c")), "-lm", "-o", output)
            output.replace(built)
    return built


def _run_compiler(*arguments: str | Path) -> str:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    command = [*compiler, *_FLAGS, *map(str, arguments)]
    finished = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_COMPILE_SECONDS)
    return finished.stdout
