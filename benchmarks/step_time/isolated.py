"""Each measurement runs in a new process, so that the peak of memory is its own."""

import contextlib
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import psutil
import torch

T = TypeVar("T")

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or a process that has looked for a GPU could not fork
DEFAULT_SPINS = 300_000  # of GCC's OpenMP
# A GPU sets its own.
MEMORY_LIMIT_GB = math.inf if torch.cuda.is_available() else 0.85 * psutil.virtual_memory().total / 1e9


_start_method = "spawn"
_deadline = math.inf


def import_once(modules: list[str]) -> None:
    """Fork each later process from one that has these modules. A GPU's peak does not depend on that."""
    global _start_method
    _start_method = "forkserver"
    multiprocessing.set_forkserver_preload(modules)


def end_within(seconds: float) -> None:
    """Have `run_isolated` raise `TimeoutError` once this program has run for so long."""
    global _deadline
    _deadline = psutil.Process().create_time() + seconds


def run_isolated(function: Callable[..., T], *arguments: Any) -> T | None:
    """Return the function's result, or None if it went over the memory limit. A crash is an `EOFError`."""
    _check_the_time()
    context = multiprocessing.get_context(_start_method)
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_send_result, args=(theirs, function, arguments))
    with _environment_for(function):
        process.start()
    theirs.close()
    try:
        while not ours.poll(0.25):
            _check_the_time()
            if psutil.Process(process.pid).memory_info().rss > MEMORY_LIMIT_GB * 1e9:
                return None
        return ours.recv()
    finally:
        process.kill()
        process.join()


def _check_the_time() -> None:
    if time.time() > _deadline:
        raise TimeoutError


@contextlib.contextmanager
def _environment_for(function: Callable[..., Any]) -> Iterator[None]:
    """Give TRL the spinning that its users have. Importing Sapwood shortens that, unless it is set."""
    if not function.__module__.endswith("trl_arm") or "OMP_WAIT_POLICY" in os.environ:
        yield
        return
    with mock.patch.dict(os.environ, GOMP_SPINCOUNT=str(DEFAULT_SPINS)):
        yield


def peak_gb() -> float:
    """Return this process's peak memory, on its GPU if it uses one."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 1e9
    if sys.platform == "linux":  # where `getrusage` would include the parent's peak
        status = Path("/proc/self/status").read_text()
        kibibytes = int(status.partition("VmHWM:")[2].split()[0])
        return kibibytes * 1024 / 1e9
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def _send_result(pipe: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    os.dup2(2, 1)  # trainers print, and standard output is for the result
    try:
        pipe.send(function(*arguments))
    except torch.OutOfMemoryError:
        pipe.send(None)
