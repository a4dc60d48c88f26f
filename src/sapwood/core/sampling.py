"""What a harness may ask of a model: token ids in, token ids out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from sapwood.core.image import Image

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Request:
    context: tuple[int, ...]
    max_tokens: int
    stop_ids: frozenset[int]
    temperature: float  # 0 is greedy
    seed: int
    allowed_ids: tuple[int, ...] | None = None  # draw among these alone, renormalised
    group: str = ""  # requests of one group begin alike, so they should meet one cache
    images: tuple[Image, ...] = ()  # those whose tokens are in the context


@dataclass(frozen=True)
class Sample:
    ids: tuple[int, ...]  # ends with the stop token, if one was sampled
    logprobs: tuple[float, ...]
    finish_reason: FinishReason
    policy_version: int  # of the weights that drew its last token
    token_versions: tuple[int, ...] = ()  # of each token's, if the weights changed meanwhile

    @classmethod
    def of(
        cls, ids: Sequence[int], logprobs: Sequence[float], reason: FinishReason, versions: Sequence[int]
    ) -> "Sample":
        return cls(tuple(ids), tuple(logprobs), reason, versions[-1], versions_if_mixed(versions))

    @property
    def versions(self) -> tuple[int, ...]:
        return self.token_versions or (self.policy_version,) * len(self.ids)


class Sampler(Protocol):
    async def sample(self, request: Request) -> Sample: ...


def versions_if_mixed(versions: Sequence[int]) -> tuple[int, ...]:
    return tuple(versions) if len(set(versions)) > 1 else ()
