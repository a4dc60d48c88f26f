"""What to do when a sandbox does not start on this machine."""

import os
import re
import shutil
from pathlib import Path

from sapwood.sandbox.backends import Backend, SandboxSettings

INSTALL = (
    "On Linux, install bubblewrap: `sudo apt install bubblewrap` or `sudo dnf install bubblewrap`. "
    "On macOS or Windows, install Docker or Podman. To run the model's code with all your own rights "
    "instead, set env.sandbox.backend=unisolated."
)
KERNEL_SETTINGS = Path("/proc/sys")

_PROFILED_PROGRAM = "/usr/bin/bwrap"  # the only one that Ubuntu's profile applies to
_LOAD_THE_PROFILE = """AppArmor keeps it from using a user namespace, as on Ubuntu 24.04. To allow that, run:
    sudo apt install bubblewrap apparmor-profiles
    sudo cp /usr/share/apparmor/extra-profiles/bwrap-userns-restrict /etc/apparmor.d/
    sudo apparmor_parser -r /etc/apparmor.d/bwrap-userns-restrict"""
_IN_A_CONTAINER = (
    "It needs the right to make namespaces and mounts, which a container does not have by default. "
    "Run Sapwood outside the container, or install Docker or Podman."
)
# Settings that forbid user namespaces when they are 0, with a value that allows them.
_SWITCHES = {"kernel.unprivileged_userns_clone": 1, "user.max_user_namespaces": 15000}
_NO_IMAGE = re.compile(r"no such image|image not known|unable to find image", re.I)


def steps_to_mend(backend: Backend, settings: SandboxSettings, cause: str) -> str:
    """`cause` is the last line that the backend's program wrote."""
    if backend == "bubblewrap":
        return _for_bubblewrap(cause)
    if backend == "unisolated":
        return "It needs Linux or macOS."
    if _NO_IMAGE.search(cause):
        return f"Run `{backend} pull {settings.image}`."
    return f"Start {backend}, and check that `{backend} run --rm {settings.image} python3 -V` works for you."


def _for_bubblewrap(cause: str) -> str:
    if "Unknown option" in cause:
        return "Install bubblewrap 0.5 or newer, or else Docker or Podman."
    if os.geteuid() == 0:  # root makes no user namespace, so the kernel's settings for them do not apply
        return _IN_A_CONTAINER
    for name, value in _SWITCHES.items():
        if _kernel_setting(name) == "0":
            return f"User namespaces are turned off. To allow them, run `sudo sysctl {name}={value}`."
    if _kernel_setting("kernel.apparmor_restrict_unprivileged_userns") == "1":
        program = shutil.which("bwrap") or _PROFILED_PROGRAM
        if Path(program).resolve() == Path(_PROFILED_PROGRAM):
            return _LOAD_THE_PROFILE
        return f"{_LOAD_THE_PROFILE}\nThat holds for {_PROFILED_PROGRAM}, so take {program} off the PATH."
    return _IN_A_CONTAINER


def _kernel_setting(name: str) -> str | None:
    try:
        return KERNEL_SETTINGS.joinpath(*name.split(".")).read_text(encoding="ascii").strip()
    except OSError:  # this kernel has no such setting
        return None
