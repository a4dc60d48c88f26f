"""What the host spends on a pass that decodes one token of many long sequences, with the model left out."""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.random_models import save_random_model
from benchmarks.sampler.decoding import random_prompts
from sapwood.config.models import ModelSettings
from sapwood.core.sampling import Request
from sapwood.model.attention import ForwardPass, TreePass
from sapwood.model.block_attention import BlockAttention
from sapwood.model.jobs import SamplingJob
from sapwood.model.network import Network
from sapwood.model.passes import Passes, TreePasses
from sapwood.model.policy import load_policy
from sapwood.model.tree_decoder import TreeDecoder

SEQUENCES = 128
CONTEXT = 4000
GROUP = 8
SHARED = 1000  # of a group's tokens
PASSES = 20
CAPACITY = SEQUENCES * (CONTEXT + 1000)


class _WithoutModel(Network):
    """Plans a pass's attention, as the model's first layer would, and computes nothing."""

    def run_pass(
        self, tokens: torch.Tensor, depths: Any, tree_pass: ForwardPass, images: Any
    ) -> torch.Tensor:
        # A GPU's pass has been planned whole by now.
        if len(tokens) == SEQUENCES and isinstance(tree_pass, TreePass):
            tree_pass.attention(None)
        return torch.zeros(len(tokens), self.model.config.hidden_size)


def planning() -> dict[str, Any]:
    """`planning_ms` is the slower of the two default ways. Blocks serve where neither can run."""
    from sapwood.model.gpu.passes import PassRunner  # which needs Triton

    with tempfile.TemporaryDirectory() as scratch:
        name = save_random_model(Path(scratch), "toy", ["a"])
        network = _WithoutModel(**vars(load_policy(ModelSettings(name=name, device="cpu")).network))
    in_blocks = replace(network, dense_attention=BlockAttention)
    by_path = {
        "cpu": _milliseconds(network, TreePasses(network, CAPACITY)),
        "gpu": _milliseconds(network, PassRunner(network).passes(CAPACITY)),
        "blocks": _milliseconds(in_blocks, TreePasses(in_blocks, CAPACITY)),
    }
    return {"planning_ms": max(by_path["cpu"], by_path["gpu"]), "planning_ms_by_path": by_path}


def long_contexts() -> list[Sequence[int]]:
    rests = random_prompts(SEQUENCES, CONTEXT)
    return [rests[index - index % GROUP][:SHARED] + rest[SHARED:] for index, rest in enumerate(rests)]


@torch.inference_mode()
def _milliseconds(network: Network, passes: Passes) -> float:
    decoder = TreeDecoder(network, passes, 0)
    jobs = [SamplingJob(Request(ids, PASSES + 2, frozenset(), 1.0, 0)) for ids in long_contexts()]
    for job in jobs:
        decoder.add(job)
    while run := decoder.plan():  # the contexts, without a draw, so that all start to decode together
        run(())

    timings = []
    for _ in range(PASSES):
        decoder.advance()  # which only draws, as there is nothing left to compute
        started = time.perf_counter()
        decoder.plan()(())
        timings.append(time.perf_counter() - started)
    return 1000 * median(timings)
