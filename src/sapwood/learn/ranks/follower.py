"""A rank other than the first: it does what that one announces."""

import os
import pickle
import sys

from sapwood.core.termination import outlive_sigterm
from sapwood.learn.ranks.group import Rendezvous, joined, take_gpu
from sapwood.learn.ranks.shard import Shard


def follow(rendezvous: Rendezvous, rank: int) -> None:
    with joined(rendezvous, rank) as group:
        shard = Shard(rendezvous, group)
        while True:
            try:
                order = group.announce()
            except RuntimeError:  # rank 0 was killed
                return
            if order is None:
                return
            getattr(shard, order[0])(*order[1:])


if __name__ == "__main__":
    outlive_sigterm()  # to help with the checkpoint
    os.dup2(2, 1)
    rendezvous, rank = pickle.load(sys.stdin.buffer)
    take_gpu(rank)
    follow(rendezvous, rank)
