"""What a harness may ask of a model: token ids in, token ids out."""

from dataclasses import dataclass
from typing import Literal, Protocol

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Request:
    context: tuple[int, ...]
    max_tokens: int
    stop_ids: frozenset[int]
    temperature: float  # 0 is greedy
    seed: int
    allowed_ids: tuple[int, ...] | None = None  # draw among these alone, renormalised


@dataclass(frozen=True)
class Sample:
    ids: tuple[int, ...]  # ends with the stop token, if one was sampled
    logprobs: tuple[float, ...]
    finish_reason: FinishReason
    policy_version: int


class Sampler(Protocol):
    async def sample(self, request: Request) -> Sample: ...
