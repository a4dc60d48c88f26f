"""Learners on Ray, which then accounts for every GPU of the run."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sapwood.core.addresses import free_port
from sapwood.core.errors import InputError
from sapwood.learn.ranks.follower import follow
from sapwood.learn.ranks.group import Rendezvous, on_this_machine, take_gpu


class _Reservation:
    """An actor that does nothing but hold a GPU."""

    def gpu(self) -> str:
        return str(ray.get_gpu_ids()[0])


class _Follower:
    def follow(self, rendezvous: Rendezvous, rank: int) -> None:
        follow(rendezvous, rank)


@contextlib.contextmanager
def own_gpu(needed: int, timeout: float) -> Iterator[None]:
    """Reserve a GPU for the training process. It is no actor, so one holds the GPU in its place."""
    present = ray.cluster_resources().get("GPU", 0)
    if present < needed:
        raise InputError(
            f"The learners and samplers need {needed} GPUs, one each, and Ray has {present:g}. "
            "Lower cluster.samplers or cluster.learners."
        )
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor: Any = ray.remote(_Reservation).options(num_gpus=1, num_cpus=0, scheduling_strategy=here).remote()
    try:
        try:
            gpu_id = str(ray.get(actor.gpu.remote(), timeout=timeout))
        except ray.exceptions.RayError:
            raise InputError("Ray has no free GPU on this node. Run Sapwood on one that has.") from None
        # Ray names a GPU as CUDA_VISIBLE_DEVICES does, and torch by its position in that list.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        take_gpu(visible.index(gpu_id) if gpu_id in visible else int(gpu_id))
        yield
    finally:
        ray.kill(actor)


@contextlib.contextmanager
def ray_followers(rendezvous: Rendezvous, *, across_nodes: bool) -> Iterator[Rendezvous]:
    """Start the followers as actors, and yield the rendezvous with its URL."""
    gpus = 1 if rendezvous.model.device == "cuda" else 0
    kind: Any = ray.remote(num_gpus=gpus, num_cpus=0)(_Follower)
    with_url = _on_this_node if across_nodes else on_this_machine
    with with_url(rendezvous) as rendezvous:
        places = itertools.repeat("DEFAULT") if gpus else _node_by_node()
        followers: list[Any] = [
            kind.options(scheduling_strategy=next(places)).remote() for _ in range(1, rendezvous.ranks)
        ]
        try:
            for rank, follower in enumerate(followers, 1):
                follower.follow.remote(rendezvous, rank)
            yield rendezvous
        finally:
            for follower in followers:
                ray.kill(follower)


def _node_by_node() -> Iterator[Any]:
    """Ranks on one node's CPUs would only share its cores, so this node's turn comes last."""
    here = ray.get_runtime_context().get_node_id()
    nodes = sorted((node["NodeID"] for node in ray.nodes() if node["Alive"]), key=lambda node: node == here)
    return (NodeAffinitySchedulingStrategy(node, soft=False) for node in itertools.cycle(nodes))


@contextlib.contextmanager
def _on_this_node(rendezvous: Rendezvous) -> Iterator[Rendezvous]:
    """Give the rendezvous a free TCP port on this node, which other nodes can reach."""
    host = ray.util.get_node_ip_address()
    yield replace(rendezvous, url=f"tcp://{host}:{free_port(host)}")
