"""How the ranks find each other, and pass small objects."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from sapwood.config.models import ModelSettings
from sapwood.model.hardware import choose_hardware

IDLE = timedelta(days=365)  # a follower waits through all of a step's sampling


@dataclass(frozen=True)
class Rendezvous:
    url: str  # file://, on one machine, or tcp://
    ranks: int
    model: ModelSettings
    seed: int
    timeout: float


class Group:
    def __init__(self, rank: int, ranks: int, timeout: timedelta) -> None:
        self.rank, self.ranks = rank, ranks
        self._talk = distributed.new_group(backend="gloo", timeout=IDLE if rank else timeout)

    def announce(self, value: Any = None) -> Any:
        """Rank 0's value, on every rank."""
        distributed.broadcast_object_list(box := [value], src=0, group=self._talk)
        return box[0]

    def collect(self, value: Any) -> list[Any]:
        """Every rank's value, on rank 0."""
        values: list[Any] = [None] * self.ranks
        distributed.gather_object(value, None if self.rank else values, dst=0, group=self._talk)
        return values


@contextlib.contextmanager
def joined(rendezvous: Rendezvous, rank: int) -> Iterator[Group]:
    backend = "nccl" if choose_hardware(rendezvous.model).device.type == "cuda" else "gloo"
    names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if rendezvous.url.startswith("file:") else ()
    loopback = {name: "lo0" if sys.platform == "darwin" else "lo" for name in names if name not in os.environ}
    os.environ.update(loopback)
    hook = sys.excepthook  # which torch replaces
    try:
        distributed.init_process_group(
            backend, rendezvous.url, timedelta(seconds=rendezvous.timeout), rendezvous.ranks, rank
        )
        yield Group(rank, rendezvous.ranks, timedelta(seconds=rendezvous.timeout))
    except BaseException:
        if backend == "nccl" and distributed.is_initialized():  # an orderly end would wait for the others
            distributed.distributed_c10d._abort_process_group()
        raise
    finally:
        if distributed.is_initialized():
            distributed.destroy_process_group()
        sys.excepthook = hook
        for name in loopback:
            del os.environ[name]


@contextlib.contextmanager
def on_this_machine(rendezvous: Rendezvous) -> Iterator[Rendezvous]:
    """Through a file, as a store on TCP would listen on every address."""
    with tempfile.TemporaryDirectory(prefix="sapwood-ranks-") as folder:
        yield replace(rendezvous, url=Path(folder, "store").as_uri())


def take_gpu(index: int) -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(index % torch.cuda.device_count())
