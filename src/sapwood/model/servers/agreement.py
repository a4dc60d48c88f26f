"""Whether servers sample what the learner would, found by experiment before any training.

A server that ignores new weights agrees perfectly at the start, so they are also disturbed for a moment.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from sapwood.core.background import BackgroundLoop, together
from sapwood.core.episode import Row
from sapwood.core.errors import RunError
from sapwood.core.sampling import Request
from sapwood.model.policy import Policy
from sapwood.model.servers.client import Server
from sapwood.model.servers.engine import ServerEngine
from sapwood.recipes.settings import Recipe

# Long enough to fill blocks of a prefix cache.
PROMPT = "The sapwood of a tree carries water up from the roots, and each year its oldest ring dies. " * 3
DRAWS, TOKENS = 8, 8
ADAPTER_NOISE, NORM_NOISE = 0.02, 0.2
CLEARLY = 2  # times nearer to another explanation


def check_agreement(engine: ServerEngine, policy: Policy, recipe: Recipe, loop: BackgroundLoop) -> None:
    temperature, tolerance = recipe.rollout.temperature, recipe.sampler.tolerance
    context = tuple(policy.tokenizer.encode(PROMPT)[: max(1, engine.capacity - TOKENS)])
    stop_ids = frozenset({*policy.stop_ids, policy.tokenizer.eos_token_id} - {None})

    def rows_of(server: Server) -> list[Row]:
        requests = (Request(context, TOKENS, stop_ids, temperature, seed) for seed in range(DRAWS))
        samples = loop.submit(together(engine.sample_on(server, request) for request in requests)).result()
        if max(token for sample in samples for token in sample.ids) >= policy.vocabulary:
            raise RunError(
                f"{server.url} has another vocabulary. Have it serve {recipe.model.name}.", "model"
            )
        return [
            Row([*context, *s.ids], [len(context) + n for n in range(len(s.ids))], list(s.logprobs))
            for s in samples
        ]

    def refusal(server: Server, gap: float, reason: str) -> RunError:
        return RunError(
            f"The log-probs of {server.url} differ from the learner's by {gap:.3f}. {reason}", "model"
        )

    engine.publish()
    for server in engine.servers:
        gap = _gap(policy, rows := rows_of(server), temperature)
        if CLEARLY * _gap(policy, rows, 1.0) < gap:
            raise refusal(
                server, gap, f"It gives them before the temperature. Start it {server.for_temperature}."
            )
        if gap > tolerance:
            reason = (
                f"Have it serve {recipe.model.name}, not quantised and with no truncation of its own; "
                "or, if rounding alone is the cause, raise sampler.tolerance."
            )
            raise refusal(server, gap, reason)

    try:
        with _disturbed(policy):
            engine.publish()
            drawn = {server: rows_of(server) for server in engine.servers}
            gaps = {server: _gap(policy, rows, temperature) for server, rows in drawn.items()}
    finally:
        engine.catch_up()  # whatever comes of this, no server is left with the noise
    for server, gap in gaps.items():
        if CLEARLY * _gap(policy, drawn[server], temperature) < gap:
            raise refusal(
                server,
                gap,
                "It accepts new weights, but samples from its old ones. Give each engine's own URL.",
            )
        if gap > tolerance:
            reason = "That is after an update, so it keeps a stale cache or loads only some of the weights."
            raise refusal(server, gap, f"{reason} Turn its prefix cache off, or upgrade it.")


@torch.no_grad()
def _gap(policy: Policy, rows: Sequence[Row], temperature: float) -> float:
    theirs = policy.network.tensor([logprob for row in rows for logprob in row.sampler_logprobs])
    return (policy.network.logprobs(rows, temperature)[0] - theirs).abs().mean().item()


@contextlib.contextmanager
def _disturbed(policy: Policy) -> Iterator[None]:
    """Only small tensors, so that keeping the true ones costs nothing."""
    chosen = [weight for name, weight in policy.trained.items() if weight.dim() == 1 or "lora_B" in name]
    true, generator = [weight.data for weight in chosen], torch.Generator().manual_seed(0)
    for weight in chosen:
        noise = torch.randn(weight.shape, generator=generator).to(weight)
        weight.data = weight.data * (1 + NORM_NOISE * noise) if weight.dim() == 1 else ADAPTER_NOISE * noise
    try:
        yield
    finally:
        for weight, data in zip(chosen, true, strict=True):
            weight.data = data
