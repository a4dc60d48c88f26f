"""A rank other than the first: it calls the methods of its shard that rank 0 broadcasts."""

import os
import pickle
import sys

from sapwood.core.termination import outlive_sigterm
from sapwood.learn.ranks.group import Rendezvous, joined, take_gpu
from sapwood.learn.ranks.shard import Shard


def follow(rendezvous: Rendezvous, rank: int) -> None:
    """Join the process group, and serve rank 0 until it ends or dies."""
    with joined(rendezvous, rank) as group:
        shard = Shard(rendezvous, group)
        while True:
            try:
                call = group.broadcast()
            except RuntimeError:  # rank 0 was killed
                return
            if call is None:  # the run has ended
                return
            method, *arguments = call
            getattr(shard, method)(*arguments)


if __name__ == "__main__":
    outlive_sigterm()  # to help with the checkpoint
    os.dup2(2, 1)  # standard output is the training process's, and may have to be JSON alone
    rendezvous, rank = pickle.load(sys.stdin.buffer)
    take_gpu(rank)
    follow(rendezvous, rank)
