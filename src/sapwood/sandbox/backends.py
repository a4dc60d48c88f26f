"""The command that starts a sandbox's first process, for each way of isolating it."""

import functools
import json
import os
import random
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt

Backend = Literal["auto", "bubblewrap", "docker", "podman", "unisolated"]

HOME = "/work"
_PROGRAMS = {"bubblewrap": "bwrap", "docker": "docker", "podman": "podman"}
_OUR_PACKAGES = "/packages"
_TOOLCHAIN = "/toolchain"
_SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"]
# The names of folders that hold installed packages. The last two hold pip's wheels.
_PACKAGE_FOLDERS = ["site-packages", "dist-packages", "ensurepip", "python-wheels"]
_SPARE_USERS = (40_000, 60_000)  # a range of user ids
_MEGABYTE = 1 << 20
# These libraries start a thread for each core, and on a large machine the stacks alone exceed the limits.
_ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "NUMEXPR_NUM_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
}
# Podman copies these in from our environment, and Docker from its configuration. They may hold a password.
_PROXIES = ["all_proxy", "ftp_proxy", "http_proxy", "https_proxy", "no_proxy"]


class SandboxSettings(BaseModel):
    """The backend and the limits of a sandbox, as `[env.sandbox]` gives them."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    backend: Backend = "auto"
    image: str = "python:3.12-slim"
    seconds: PositiveFloat = 10.0
    memory_mb: PositiveInt = 512
    processes: PositiveInt = 32
    disk_mb: PositiveInt = 64
    output_kb: PositiveInt = 1024
    site_packages: bool = True
    our_packages: bool = False


@dataclass(frozen=True)
class SandboxLayout:
    """What an environment needs of its sandbox, which no recipe can change."""

    toolchain: Path | None = None  # its `bin` and `lib` are shown read-only, and its programs come first
    folders: tuple[str, ...] = ()  # empty and writable, at these absolute paths
    packages: tuple[Path, ...] = ()  # these of our own are shown read-only, except in a container


@dataclass(frozen=True)
class Launch:
    """A command line and its environment variables."""

    argv: list[str]
    environment: dict[str, str] | None  # None is ours, which a container engine needs


def installed_backends(settings: SandboxSettings) -> list[Backend]:
    """The backend that the settings name, or for `auto` each that is installed, the best first."""
    if settings.backend == "unisolated":
        return [settings.backend]
    candidates: list[Backend]
    if settings.backend != "auto":
        candidates = [settings.backend]
    elif sys.platform == "linux":
        candidates = ["bubblewrap", "docker", "podman"]
    else:
        candidates = ["docker", "podman"]
    return [backend for backend in candidates if shutil.which(_PROGRAMS[backend])]


def launch(backend: Backend, settings: SandboxSettings, layout: SandboxLayout, folder: str) -> Launch:
    """The command that starts a guest. `folder` is its home, and is used only without isolation."""
    # The kernel limits processes by user, and never root's, so each sandbox gets a user of its own.
    user = random.SystemRandom().randrange(*_SPARE_USERS)
    drops_root = backend == "bubblewrap" and os.geteuid() == 0
    # The kernel's limit lies above ours, so that the guest sees ours passed and can name it.
    backstop = 2 * settings.processes + 2
    limits = settings.model_dump() | {"user": user if drops_root else None, "process_backstop": backstop}
    if backend == "bubblewrap" and not _sizes_folders(_bwrap()):
        limits["unsized_folders"] = _writable_folders(layout)
    source = (resources.files("sapwood.sandbox") / "guest.py").read_text(encoding="utf-8")
    guest = ["-I", "-S", "-c", source, json.dumps(limits)]
    # A virtual environment's Python is a link to this one, and the sandbox does not see that environment.
    python = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    variables = {"PATH": f"{python.parent}:/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8"} | _ONE_THREAD
    if settings.our_packages or layout.packages:
        variables["PYTHONPATH"] = sysconfig.get_path("purelib") if backend == "unisolated" else _OUR_PACKAGES
    if layout.toolchain:
        programs = Path(layout.toolchain if backend == "unisolated" else _TOOLCHAIN, "bin")
        variables["PATH"] = f"{programs}:{variables['PATH']}"
    if backend == "unisolated":
        return Launch([str(python), *guest], variables | {"HOME": folder})
    if backend == "bubblewrap":
        argv = _bubblewrap(settings, layout, python, drops_root)
        return Launch([*argv, *guest], variables | {"HOME": HOME})
    return Launch([*_container(backend, settings, layout, user, backstop), *guest], None)


def _bubblewrap(
    settings: SandboxSettings, layout: SandboxLayout, python: Path, drops_root: bool
) -> list[str]:
    argv = [_bwrap(), "--as-pid-1", "--new-session", "--cap-drop", "ALL"]
    argv += ["--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--hostname", "sandbox"]
    if drops_root:  # the guest needs these to become its own user
        argv += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    else:
        argv += ["--unshare-user"]

    # The system and Python are read-only, and empty folders cover what they hold of the user's.
    for path in [*map(Path, _SYSTEM), _library(), python]:
        if path.exists():
            for parent in reversed(path.parents[:-1]):
                argv += ["--dir", str(parent)]
            argv += ["--ro-bind", str(path), str(path)]
    hidden = [] if settings.site_packages else _installed_packages()
    for path in [*hidden, *_project_folders(python)]:
        argv += ["--tmpfs", str(path), "--remount-ro", str(path)]

    if settings.our_packages:
        argv += ["--ro-bind", sysconfig.get_path("purelib"), _OUR_PACKAGES]
    elif layout.packages:
        argv += ["--dir", _OUR_PACKAGES]
        for package in layout.packages:
            argv += ["--ro-bind", str(package), f"{_OUR_PACKAGES}/{package.name}"]
    if layout.toolchain:  # not all of it: a conda environment also holds its owner's settings
        argv += ["--dir", _TOOLCHAIN]
        for name in ("bin", "lib"):
            argv += ["--ro-bind", str(layout.toolchain / name), f"{_TOOLCHAIN}/{name}"]

    # Only these folders are writable, each up to its own size.
    argv += ["--proc", "/proc", "--dev", "/dev"]
    size = ["--size", str(settings.disk_mb * _MEGABYTE)]
    if not _sizes_folders(_bwrap()):
        size = []
        argv += ["--cap-add", "CAP_SYS_ADMIN"]  # the guest mounts them anew, and then gives this up
    for folder in _writable_folders(layout):
        argv += ["--perms", "1777", *size, "--tmpfs", folder]
    return [*argv, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", HOME, str(python)]


def _bwrap() -> str:
    return shutil.which("bwrap") or "bwrap"


@functools.cache
def _sizes_folders(bwrap: str) -> bool:
    """Whether it has --size, which came in 0.7. Ubuntu 22.04 has 0.6.1, and there the guest does it."""
    return b"--size " in subprocess.run([bwrap, "--help"], capture_output=True).stdout


def _writable_folders(layout: SandboxLayout) -> list[str]:
    return list(dict.fromkeys([HOME, "/tmp", "/dev/shm", *layout.folders]))


def _project_folders(python: Path) -> list[Path]:
    """The user's folders that mounting /usr would show. In a container, a project often lies there."""
    working_folder = Path.cwd().resolve()
    folders = []
    for path in (Path("/usr/src"), working_folder):
        if path.is_dir() and path.is_relative_to("/usr") and not python.is_relative_to(path):
            folders.append(path)
            if working_folder.is_relative_to(path):
                break
    return folders


@functools.cache
def _installed_packages() -> list[Path]:
    """The package folders of every Python that a sandbox sees, by each path that leads there."""
    targets = {path: path.resolve() for path in [*map(Path, _SYSTEM), _library()] if path.is_dir()}
    roots = {str(target) for target in targets.values() if not set(target.parents) & set(targets.values())}
    # Programs bring their own Python, so the folders have to be searched for.
    any_name = [part for name in _PACKAGE_FOLDERS for part in ("-o", "-name", name)][1:]
    search = ["find", *roots, "-type", "d", "(", *any_name, ")", "-prune", "-print0"]
    output = os.fsdecode(subprocess.run(search, capture_output=True).stdout)
    folders = set()
    for path in map(Path, output.split("\0")[:-1]):
        for mount, target in targets.items():
            if target in path.parents:
                folders.add(mount / path.relative_to(target))
    return sorted(folders)


def _library() -> Path:
    """The folder that holds the standard library and Python's shared libraries."""
    return Path(sys.base_prefix).resolve() / sys.platlibdir


def _container(
    engine: str, settings: SandboxSettings, layout: SandboxLayout, user: int, processes: int
) -> list[str]:
    argv = [engine, "run", "--rm", "--interactive", "--pull=never", "--network=none", "--read-only"]
    argv += ["--cap-drop=ALL", "--security-opt=no-new-privileges", f"--user={user}:{user}"]
    memory = 2 * settings.memory_mb + 2 * settings.disk_mb  # its home and /tmp are held in memory too
    argv += [f"--pids-limit={processes}", f"--memory={memory}m", f"--memory-swap={memory}m"]
    for folder in dict.fromkeys([HOME, "/tmp", *layout.folders]):
        argv += [f"--tmpfs={folder}:rw,exec,mode=1777,size={settings.disk_mb}m"]
    variables = {"HOME": HOME} | _ONE_THREAD
    # An empty value overrides the engine's own. Podman's --http-proxy=false is missing in its remote client.
    variables |= dict.fromkeys([*_PROXIES, *map(str.upper, _PROXIES)], "")
    argv += [f"--env={name}={value}" for name, value in variables.items()]
    return [*argv, f"--workdir={HOME}", "--entrypoint=python3", "--", settings.image]
