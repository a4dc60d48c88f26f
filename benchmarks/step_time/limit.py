"""The least time that a step could take: one forward and one backward pass over each unique token."""

import time
from collections.abc import Callable, Iterable, Sequence
from statistics import median

import torch

from sapwood.core.episode import Credited, Episode
from sapwood.core.tree import TokenTree
from sapwood.model.cpu import kernels, matmul
from sapwood.model.cpu.kernels import int16
from sapwood.model.network import inputs_of
from sapwood.model.policy import Policy

_SIZE = 1024
_TIMINGS = 12


def step_gflop(policy: Policy, episodes: Sequence[Episode], credited: Sequence[Credited]) -> float:
    """Count the matrix products. The backward pass has twice as many, for episodes with an advantage."""
    trained = [entry.episode for entry in credited if any(entry.token_advantages)]
    return (_forward_operations(policy, episodes) + 2 * _forward_operations(policy, trained)) / 1e9


def _forward_operations(policy: Policy, episodes: Iterable[Episode]) -> int:
    tree = TokenTree()
    depths: dict[int, int] = {}
    predicting = set()
    for row in (row for episode in episodes for row in episode.rows() if row.sampled):
        path = tree.insert(inputs_of(row))
        depths.update(zip(path, range(len(path)), strict=True))
        predicting.update(path[position - 1] for position in row.sampled)

    weights = sum(
        weight.numel() for layer in policy.layers for weight in layer.parameters() if weight.dim() == 2
    )
    query_widths = sum(layer.self_attn.q_proj.out_features for layer in policy.layers)
    pairs = sum(depths.values()) + len(depths)  # of a query and a key that it sees
    head = policy.network.model.get_output_embeddings().weight.numel()
    return 2 * (len(tree) * weights + 2 * pairs * query_widths + len(predicting) * head)


def best_gflops(policy: Policy) -> float:
    """Return the best rate of any library on a large product, in the type in which the policy computes."""
    hardware = policy.hardware
    size = _SIZE if hardware.is_cpu else 8 * _SIZE
    matrix = torch.randn(size, size, dtype=hardware.dtype, device=hardware.device)
    libraries: list[Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = [torch.mm, matmul.matmul]
    if hardware.is_cpu and hardware.dtype == torch.float32 and kernels.are_available():
        libraries.append(int16.matmul if hardware.is_int16 else kernels.linear)

    def seconds(multiply: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> float:
        started = time.perf_counter()
        multiply(matrix, matrix)[0, 0].item()  # which waits for a GPU
        return time.perf_counter() - started

    fastest = min(median(seconds(multiply) for _ in range(_TIMINGS)) for multiply in libraries)
    return 2 * size**3 / fastest / 1e9
