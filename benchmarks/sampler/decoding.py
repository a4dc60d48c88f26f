"""Tokens a second when many sequences are decoded at once, in Sapwood and in llama.cpp."""

import asyncio
import contextlib
import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.step_time.isolated import run_isolated
from sapwood.config.models import ModelSettings
from sapwood.core.background import BackgroundLoop
from sapwood.core.sampling import Request, Sample
from sapwood.model.policy import load_policy
from sapwood.model.sampler import LocalSampler

SEQUENCES = 32
PROMPT_TOKENS = 4
NEW_TOKENS = 128
ROUNDS = 2  # the sides take turns, and the best round of each counts
AGREEING_TOKENS = 8

Prompts = Sequence[Sequence[int]]


def against_llama_cpp(model: str) -> dict[str, Any]:
    from benchmarks.sampler.llama_cpp_arm import convert, run_llama_cpp

    prompts = random_prompts(SEQUENCES, PROMPT_TOKENS)
    ours = []
    theirs = []
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "model.gguf")
        convert(model, file)
        for _ in range(ROUNDS):
            seconds, our_reply = run_isolated(_run_sapwood, model, prompts)
            ours.append(SEQUENCES * NEW_TOKENS / seconds)
            seconds, their_reply = run_isolated(run_llama_cpp, file, prompts, NEW_TOKENS)
            theirs.append(SEQUENCES * NEW_TOKENS / seconds)
    if our_reply != their_reply[:AGREEING_TOKENS]:
        raise SystemExit(f"The two do not run the same model: they reply {our_reply} and {their_reply}.")
    return {
        "vs_llama_cpp": max(ours) / max(theirs),
        "tokens_per_second": {"sapwood": ours, "llama_cpp": theirs},
        "dtype": "float32",
    }


def random_prompts(count: int, length: int) -> list[list[int]]:
    rng = random.Random(0)
    return [[rng.randrange(300, 2000) for _ in range(length)] for _ in range(count)]


def sample_all(sampler: LocalSampler, prompts: Prompts, tokens: int, temperature: float) -> list[Sample]:
    """Sample exactly so many tokens after each prompt."""
    requests = [
        Request(prompt, tokens, frozenset(), temperature, seed) for seed, prompt in enumerate(prompts)
    ]

    async def all_at_once() -> list[Sample]:
        return await asyncio.gather(*map(sampler.sample, requests))

    with contextlib.closing(BackgroundLoop()) as loop:
        return sampler.sample_until_done(loop.submit(all_at_once()))


def _run_sapwood(model: str, prompts: Prompts) -> tuple[float, list[int]]:
    """Return the seconds of sampling at temperature 1, and the start of the first prompt's greedy reply."""
    sampler = LocalSampler(load_policy(ModelSettings(name=model, device="cpu", dtype="float32")))
    greedy = sample_all(sampler, prompts, AGREEING_TOKENS, 0)  # which also warms up
    started = time.perf_counter()
    sample_all(sampler, prompts, NEW_TOKENS, 1)
    return time.perf_counter() - started, list(greedy[0].ids)
