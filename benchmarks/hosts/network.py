"""Hosts on one Linux machine: network namespaces, joined by a switch in this process. It needs root."""

import contextlib
import fcntl
import os
import queue
import select
import socket
import struct
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

_TUNSETIFF = 0x400454CA
_PLAIN_IP_PACKETS = 0x1001  # IFF_TUN | IFF_NO_PI
_MTU = 60_000  # few, large packets keep the switch's own work small
_DESTINATION = slice(16, 20)  # in an IPv4 header


@dataclass
class Machine:
    name: str
    address: str
    disk: Path  # which it sees, and the others do not, at `Network.private`
    device: int
    is_cut_off: bool = False

    def processes(self) -> list[psutil.Process]:
        pids = set(map(int, _ip("netns", "pids", self.name).split()))
        return [process for process in psutil.process_iter() if process.pid in pids]


class Network:
    """The kernel may lack `netem`, so packets pass through here, where they wait or are dropped."""

    def __init__(self, machines: Sequence[Machine], private: Path, delay: float) -> None:
        self.machines = machines
        self.private = private
        self._delay = delay
        self._in_flight: queue.SimpleQueue[tuple[float, Machine, bytes]] = queue.SimpleQueue()
        for work in (self._receive, self._deliver):
            threading.Thread(target=work, daemon=True).start()

    def command_on(self, machine: Machine, command: Sequence[str]) -> list[str]:
        """`ip netns exec` gives each command mounts of its own, so this one changes nothing outside."""
        mount = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'
        return [
            "ip",
            "netns",
            "exec",
            machine.name,
            "sh",
            "-c",
            mount,
            "-",
            str(machine.disk),
            str(self.private),
            *command,
        ]

    def _receive(self) -> None:
        by_device = {machine.device: machine for machine in self.machines}
        by_address = {socket.inet_aton(machine.address): machine for machine in self.machines}
        with contextlib.suppress(OSError):  # the devices have been closed
            while True:
                for device in select.select(list(by_device), [], [])[0]:
                    packet = os.read(device, _MTU)
                    target = by_address.get(packet[_DESTINATION])
                    if target and not target.is_cut_off and not by_device[device].is_cut_off:
                        self._in_flight.put((time.monotonic() + self._delay, target, packet))

    def _deliver(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                due, target, packet = self._in_flight.get()
                time.sleep(max(0.0, due - time.monotonic()))
                os.write(target.device, packet)


@contextlib.contextmanager
def network_of(count: int, folder: Path, delay: float) -> Iterator[Network]:
    """Yield hosts that reach one another after `delay` seconds, and reach nothing else."""
    private = folder / "private"
    private.mkdir()
    with contextlib.ExitStack() as stack:
        machines = [stack.enter_context(_machine(index, folder)) for index in range(count)]
        yield Network(machines, private, delay)


@contextlib.contextmanager
def _machine(index: int, folder: Path) -> Iterator[Machine]:
    name = f"sw{os.getpid()}-{index}"
    disk = folder / f"disk-{index}"
    disk.mkdir()
    machine = Machine(name, f"10.77.0.{index + 1}", disk, os.open("/dev/net/tun", os.O_RDWR))
    _ip("netns", "add", name)
    try:
        fcntl.ioctl(machine.device, _TUNSETIFF, struct.pack("16sH", name.encode(), _PLAIN_IP_PACKETS))
        _ip("link", "set", name, "netns", name)
        _ip("-n", name, "address", "add", f"{machine.address}/24", "dev", name)
        _ip("-n", name, "link", "set", name, "mtu", str(_MTU), "up")
        _ip("-n", name, "link", "set", "lo", "up")
        _ip("-n", name, "route", "add", "default", "dev", name)  # by which Ray finds its own address
        yield machine
    finally:
        end_programs(machine)
        _ip("netns", "delete", name)
        os.close(machine.device)


def end_programs(machine: Machine) -> None:
    for process in machine.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def _ip(*arguments: str) -> str:
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout
