"""Starts the other ranks, and ends them."""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator

import torch
from torch import distributed

from sapwood.core.errors import InputError, RunError
from sapwood.learn.ranks.group import Rendezvous, joined, on_this_machine
from sapwood.learn.ranks.leader import Leader
from sapwood.learn.ranks.shard import Shard
from sapwood.model.hardware import choose_hardware


@contextlib.contextmanager
def leading(rendezvous: Rendezvous) -> Iterator[Leader]:
    """Join the process group as rank 0. The followers must have been started."""
    if distributed.is_initialized():
        raise InputError("Sapwood starts its own learners. Run it in one process, without torchrun.")
    with contextlib.ExitStack() as stack:
        try:
            group = stack.enter_context(joined(rendezvous, 0))
            leader = Leader(group, Shard(rendezvous, group))
        except RuntimeError as error:
            raise RunError(
                f"The {rendezvous.ranks} learners did not all start: {error!s:.200}. "
                f"Each needs a device, and to load {rendezvous.model.name} within cluster.timeout."
            ) from error
        try:
            yield leader
        finally:
            if not leader.broken:
                with contextlib.suppress(RuntimeError):
                    group.broadcast(None)  # which ends the followers


@contextlib.contextmanager
def local_followers(rendezvous: Rendezvous) -> Iterator[Rendezvous]:
    """Start the followers as processes on this machine, and yield the rendezvous with its URL."""
    device = choose_hardware(rendezvous.model).device.type
    if device == "mps" or (device == "cuda" and torch.cuda.device_count() < rendezvous.ranks):
        raise InputError(
            f"cluster.learners={rendezvous.ranks} needs as many CUDA devices. "
            "Lower it, or set model.device=cpu."
        )
    # The ranks share this machine's cores.
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // rendezvous.ranks))}
    followers: list[subprocess.Popen[bytes]] = []
    with on_this_machine(rendezvous) as rendezvous:
        try:
            for rank in range(1, rendezvous.ranks):
                command = [sys.executable, "-m", "sapwood.learn.ranks.follower"]
                # In a session of its own, so that Ctrl-C leaves it to help with the checkpoint.
                follower = subprocess.Popen(
                    command, stdin=subprocess.PIPE, env=os.environ | threads, start_new_session=True
                )
                followers.append(follower)
                assert follower.stdin
                with follower.stdin as pipe:
                    pickle.dump((rendezvous, rank), pipe)
            yield rendezvous
        finally:
            for follower in followers:
                follower.kill()
                follower.wait()
