"""Machines that are not like ours: an old bubblewrap, a kernel that refuses it, and container engines."""

import os
import shutil

import pytest

from sapwood import InputError
from sapwood.sandbox import Sandbox, SandboxSettings, host, steps
from sapwood.sandbox.backends import SandboxLayout

REFUSED = "echo 'bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted' >&2; exit 1"
NO_IMAGE = "echo 'Error: python:3.12-slim: image not known' >&2; exit 125"
APPARMOR = {"kernel/apparmor_restrict_unprivileged_userns": 1, "user/max_user_namespaces": 63000}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Give the machine these programs, as shell scripts, and no others."""

    def install(**scripts):
        for name, script in scripts.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))

    monkeypatch.setattr(steps, "KERNEL_SETTINGS", tmp_path)
    host.choose_backend.cache_clear()
    yield install
    host.choose_backend.cache_clear()


@pytest.mark.program("bwrap")
def test_a_bubblewrap_without_size_gives_the_same_limits_and_no_more_rights(install):
    old = 'case " $* " in " --help ") exit;; *" --size "*) exit 1;; esac'
    install(bwrap=f'{old}\nexec {shutil.which("bwrap")} "$@"')
    folders = ("/logs", "/logs/inner")
    with Sandbox(SandboxSettings(disk_mb=2), _layout=SandboxLayout(folders=folders)) as box:
        for folder in (".", "/tmp", "/dev/shm", *folders):
            assert box.shell(f"head -c 1500000 /dev/zero > {folder}/a").ok
            assert "No space left" in box.shell(f"head -c 1500000 /dev/zero > {folder}/b").output
        sets = box.shell("grep -hE '^Cap(Inh|Prm|Eff|Amb)' /proc/1/status /proc/self/status | cut -f2").output
        assert sets.split() == ["0" * 16] * 8
        assert "Read-only" in box.shell("touch /usr/new").output


@pytest.mark.parametrize(
    ("kernel", "step"),
    [
        (APPARMOR, r"install bubblewrap apparmor-profiles\n.*\n.*apparmor_parser -r /etc/.*\n.*off the PATH"),
        ({"kernel/unprivileged_userns_clone": 0}, r"sysctl kernel\.unprivileged_userns_clone=1"),
        (APPARMOR | {"user/max_user_namespaces": 0}, r"sysctl user\.max_user_namespaces="),
        ({"kernel/apparmor_restrict_unprivileged_userns": 0}, "outside the container"),
    ],
)
def test_a_refused_bubblewrap_gets_the_steps_for_this_kernel(install, tmp_path, monkeypatch, kernel, step):
    for name, value in kernel.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    install(bwrap=REFUSED)
    for user, expected in [(1000, step), (0, "outside the container")]:
        monkeypatch.setattr(os, "geteuid", lambda user=user: user)
        with pytest.raises(InputError, match=f"RTM_NEWADDR.*\n?.*{expected}"):
            Sandbox()


def test_auto_goes_on_to_an_engine_that_starts_and_says_so(install, caplog):
    install(bwrap=REFUSED, docker=NO_IMAGE, podman="""echo '{"isolated": true}'; read line""")
    assert host.choose_backend(SandboxSettings()) == "podman"
    assert "uses podman, as bubblewrap does not start" in caplog.text
    with pytest.raises(InputError, match="RTM_NEWADDR"):
        Sandbox(SandboxSettings(backend="bubblewrap"))


def test_without_bubblewrap_an_engine_that_fails_does_not_hide_how_to_install_it(install):
    install(podman=NO_IMAGE)
    with pytest.raises(InputError, match=r"apt install bubblewrap.*\n.*podman pull python:3\.12-slim"):
        Sandbox()
