"""Learners on Ray, which then accounts for every GPU of the run."""

import contextlib
import os
import socket
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sapwood.core.errors import InputError
from sapwood.learn.ranks.follower import follow
from sapwood.learn.ranks.group import Rendezvous, on_this_machine, take_gpu


class _Reservation:
    def gpu(self) -> str:
        return str(ray.get_gpu_ids()[0])


class _Follower:
    def follow(self, rendezvous: Rendezvous, rank: int) -> None:
        follow(rendezvous, rank)


@contextlib.contextmanager
def own_gpu(needed: int, timeout: float) -> Iterator[None]:
    """The training process is no actor, so one stands in for it and keeps others off its GPU."""
    if (present := ray.cluster_resources().get("GPU", 0)) < needed:
        raise InputError(
            f"The learners and samplers need {needed} GPUs, one each, and Ray has {present:g}. "
            "Lower cluster.samplers or cluster.learners."
        )
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor: Any = ray.remote(_Reservation).options(num_gpus=1, num_cpus=0, scheduling_strategy=here).remote()
    try:
        try:
            given = str(ray.get(actor.gpu.remote(), timeout=timeout))
        except ray.exceptions.RayError:
            raise InputError("Ray has no free GPU on this node. Run Sapwood on one that has.") from None
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        take_gpu(visible.index(given) if given in visible else int(given))
        yield
    finally:
        ray.kill(actor)


@contextlib.contextmanager
def ray_followers(rendezvous: Rendezvous, *, across_nodes: bool) -> Iterator[Rendezvous]:
    """Yields the meeting with its place filled in."""
    kind = ray.remote(_Follower).options(num_gpus=int(rendezvous.model.device == "cuda"), num_cpus=0)
    with (_on_this_node if across_nodes else on_this_machine)(rendezvous) as rendezvous:
        followers: list[Any] = [kind.remote() for _ in range(1, rendezvous.ranks)]
        try:
            for rank, follower in enumerate(followers, 1):
                follower.follow.remote(rendezvous, rank)
            yield rendezvous
        finally:
            for follower in followers:
                ray.kill(follower)


@contextlib.contextmanager
def _on_this_node(rendezvous: Rendezvous) -> Iterator[Rendezvous]:
    with socket.create_server((host := ray.util.get_node_ip_address(), 0)) as free:
        port = free.getsockname()[1]
    yield replace(rendezvous, url=f"tcp://{host}:{port}")
