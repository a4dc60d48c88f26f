"""The sampler's interface: token ids in, and token ids with their log-probs out."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Protocol

from sapwood.core.image import Image

FinishReason = Literal["stop", "length"]

# A context is copied and compared at every turn. An array does that as a block of memory, many times as fast
# as a tuple does.
if TYPE_CHECKING:
    TokenIds = array[int]
else:
    TokenIds = array


def token_ids(ids: Iterable[int] = ()) -> TokenIds:
    return array("q", ids)  # of 64 bits, as an image's ids are made from its digest


@dataclass(frozen=True)
class Truncation:
    """Which of the likeliest tokens may be drawn."""

    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


@dataclass(frozen=True)
class TokenMask:
    """The tokens that a grammar allows. Inside a string those are nearly all, so each takes only a bit."""

    bits: bytes  # token 0 is the lowest bit of the first byte, and no token past the end is allowed

    @cached_property
    def only_token(self) -> int | None:
        """The token that it allows, if that is just one."""
        number = int.from_bytes(self.bits, "little")
        return number.bit_length() - 1 if number.bit_count() == 1 else None


@dataclass(frozen=True)
class Request:
    """A request for one completion of a context."""

    context: Sequence[int]
    max_tokens: int
    stop_ids: frozenset[int]
    temperature: float  # 0 is greedy
    seed: int
    allowed_ids: tuple[int, ...] | None = None  # sample among these alone, renormalised
    group: str = ""  # requests of one group begin alike, so they should meet one cache
    images: tuple[Image, ...] = ()  # those whose tokens are in the context
    conversation: str = ""  # a hint that its context begins much like that of the last with this name
    truncation: Truncation | None = None
    mask: TokenMask | None = None  # like `allowed_ids`. `Sample.is_masked` says whether it was applied.


@dataclass(frozen=True)
class Sample:
    """One completion, with the log-prob of each token under the weights that sampled it."""

    ids: tuple[int, ...]  # ends with the stop token, if one was sampled
    logprobs: tuple[float, ...]
    finish_reason: FinishReason
    policy_version: int  # of the weights that sampled its last token
    token_versions: tuple[int, ...] = ()  # each token's, if the weights changed meanwhile
    kept_ids: tuple[Sequence[int], ...] = ()  # under truncation, those among which each token was drawn
    is_masked: bool = False  # an inference server knows nothing of a request's mask

    @classmethod
    def of(
        cls,
        ids: Sequence[int],
        logprobs: Sequence[float],
        reason: FinishReason,
        versions: Sequence[int],
        kept_ids: Sequence[Sequence[int]] = (),
    ) -> "Sample":
        """Make one from the policy version of each token."""
        return cls(
            tuple(ids), tuple(logprobs), reason, versions[-1], versions_if_mixed(versions), tuple(kept_ids)
        )

    @property
    def versions(self) -> tuple[int, ...]:
        """The policy version of each token."""
        return self.token_versions or (self.policy_version,) * len(self.ids)


class Sampler(Protocol):
    """Whatever generates tokens: the built-in engine, or a client of inference servers."""

    async def sample(self, request: Request) -> Sample: ...


def versions_if_mixed(versions: Sequence[int]) -> tuple[int, ...]:
    """Return the versions if they differ, and else none, so that an on-policy record stays small."""
    return tuple(versions) if len(set(versions)) > 1 else ()
