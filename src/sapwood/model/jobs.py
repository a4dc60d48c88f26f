"""A request that is being sampled."""

from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace

import numpy as np

from sapwood.core.sampling import FinishReason, Request, Sample, token_ids


class SamplingJob:
    """A request with the tokens drawn for it so far. Its episode waits on `result`."""

    def __init__(self, request: Request) -> None:
        self.request = replace(request, context=token_ids(request.context))
        self.result: Future[Sample] = Future()
        self.ids: list[int] = []
        self.logprobs: list[float] = []
        self.random = np.random.default_rng(request.seed)  # its own, so no other job can change its draws
        self._versions: list[int] = []
        self._kept_ids: list[Sequence[int]] = []
        self._original = request

    @property
    def done(self) -> bool:
        """Whether it has finished, or its episode has cancelled it."""
        return self.result.done()

    def accept(self, token: int, logprob: float, policy_version: int, kept_ids: Sequence[int] = ()) -> None:
        """Append a drawn token, and finish if it is a stop token or the last that is allowed."""
        self.ids.append(token)
        self.logprobs.append(logprob)
        self._versions.append(policy_version)
        if kept_ids:
            self._kept_ids.append(kept_ids)
        stopped = token in self.request.stop_ids
        if stopped or len(self.ids) == self._original.max_tokens:
            reason: FinishReason = "stop" if stopped else "length"
            sample = Sample.of(self.ids, self.logprobs, reason, self._versions, self._kept_ids)
            with suppress(InvalidStateError):  # cancelled meanwhile
                self.result.set_result(replace(sample, is_masked=self.request.mask is not None))

    def suspend(self) -> None:
        """Turn what it has drawn into context, so that other weights can go on from there."""
        original = self._original
        context = token_ids(original.context) + token_ids(self.ids)
        self.request = replace(original, context=context, max_tokens=original.max_tokens - len(self.ids))
