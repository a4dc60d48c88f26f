"""How the ranks find each other, and pass Python objects."""

import contextlib
import os
import socket
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
import torch
from torch import distributed

from sapwood.config.models import ModelSettings
from sapwood.core.addresses import INTERFACE_VARIABLES, LOOPBACK_INTERFACE
from sapwood.model.hardware import choose_hardware

FOLLOWER_TIMEOUT = timedelta(days=365)  # a follower waits through all of a step's sampling


@dataclass(frozen=True)
class Rendezvous:
    """All that a rank needs to join the others and to load its shard."""

    url: str  # file://, on one machine, or tcp://
    ranks: int
    model: ModelSettings
    seed: int
    timeout: float


class RankGroup:
    """A channel for Python objects between the ranks, apart from the process group that FSDP uses."""

    def __init__(self, rank: int, ranks: int, timeout: timedelta) -> None:
        self.rank = rank
        self.ranks = ranks
        # Gloo needs no GPU, and only rank 0 times out: a follower cannot know how long sampling takes.
        self._channel = distributed.new_group(backend="gloo", timeout=FOLLOWER_TIMEOUT if rank else timeout)

    def broadcast(self, value: Any = None) -> Any:
        """Return rank 0's value on every rank."""
        objects = [value]
        distributed.broadcast_object_list(objects, src=0, group=self._channel)
        return objects[0]

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value on rank 0."""
        values: list[Any] = [None] * self.ranks
        distributed.gather_object(value, None if self.rank else values, dst=0, group=self._channel)
        return values


@contextlib.contextmanager
def joined(rendezvous: Rendezvous, rank: int) -> Iterator[RankGroup]:
    """Join the process group, and afterwards leave this process as it was."""
    backend = "nccl" if choose_hardware(rendezvous.model).device.type == "cuda" else "gloo"
    timeout = timedelta(seconds=rendezvous.timeout)
    interfaces = _interface_variables(rendezvous.url)
    os.environ.update(interfaces)
    hook = sys.excepthook  # which torch replaces
    try:
        distributed.init_process_group(backend, rendezvous.url, timeout, rendezvous.ranks, rank)
        yield RankGroup(rank, rendezvous.ranks, timeout)
    except BaseException:
        if backend == "nccl" and distributed.is_initialized():  # an orderly end would wait for the others
            distributed.distributed_c10d._abort_process_group()
        raise
    finally:
        if distributed.is_initialized():
            distributed.destroy_process_group()
        sys.excepthook = hook
        for name in interfaces:
            del os.environ[name]


def _interface_variables(url: str) -> dict[str, str]:
    """Name the network interface that leads to rank 0, unless the user has.

    Gloo would go by the machine's name, which often stands for a loopback address.
    """
    parts = urlsplit(url)
    if parts.scheme == "file":
        names = {LOOPBACK_INTERFACE}
    else:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((parts.hostname, parts.port))  # which sends nothing, and only chooses a route
            own_address = probe.getsockname()[0]
        interfaces = psutil.net_if_addrs().items()
        names = {name for name, entries in interfaces for entry in entries if entry.address == own_address}
    variables = set(INTERFACE_VARIABLES) - os.environ.keys()
    return dict.fromkeys(variables, min(names))


@contextlib.contextmanager
def on_this_machine(rendezvous: Rendezvous) -> Iterator[Rendezvous]:
    """Give the rendezvous a file for its URL, as a store on TCP would listen on every address."""
    with tempfile.TemporaryDirectory(prefix="sapwood-ranks-") as folder:
        yield replace(rendezvous, url=Path(folder, "store").as_uri())


def take_gpu(index: int) -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(index % torch.cuda.device_count())
