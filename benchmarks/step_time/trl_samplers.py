"""The two ways in which TRL samples: the model's own `generate`, and vLLM on the same GPU."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

from sapwood.core.sampling import Request, Sample

QUIET_SECONDS = 0.02

Generate = Callable[[Sequence[Request]], list[list[int]]]  # a reply to each, which may run past its stop


class TurnSampler:
    """Gathers the turn of every live episode into one call, as TRL's tool loop does."""

    def __init__(self, generate: Generate) -> None:
        self._generate = generate
        self._waiting: list[tuple[Request, asyncio.Future[Sample]]] = []

    async def sample(self, request: Request) -> Sample:
        result: asyncio.Future[Sample] = asyncio.get_running_loop().create_future()
        entry = (request, result)
        self._waiting.append(entry)
        await asyncio.sleep(QUIET_SECONDS)
        # The request that came last, with none after it for a while, samples for all.
        if self._waiting and self._waiting[-1] is entry:
            waiting = self._waiting
            self._waiting = []
            replies = self._generate([request for request, _ in waiting])
            for (asked, future), reply in zip(waiting, replies, strict=True):
                future.set_result(_as_sample(asked, reply))
        return await result


def _as_sample(request: Request, reply: list[int]) -> Sample:
    stops = [index for index, token in enumerate(reply) if token in request.stop_ids]
    kept = tuple(reply[: stops[0] + 1] if stops else reply)
    return Sample(kept, (0.0,) * len(kept), "stop" if stops else "length", policy_version=0)


@torch.no_grad()
def with_generate(model: Any, pad_id: int, dtype: str, requests: Sequence[Request]) -> list[list[int]]:
    width = max(len(request.context) for request in requests)
    first = requests[0]
    ids = torch.tensor([[pad_id] * (width - len(r.context)) + list(r.context) for r in requests])
    mask = torch.tensor([[0] * (width - len(r.context)) + [1] * len(r.context) for r in requests])
    ids = ids.to(model.device)
    mask = mask.to(model.device)
    config = transformers.GenerationConfig(
        max_new_tokens=first.max_tokens,
        do_sample=True,
        temperature=first.temperature,
        top_k=0,
        use_cache=True,
        eos_token_id=list(first.stop_ids),
        pad_token_id=pad_id,
    )
    # Around the whole call, or the trainer's own autocast would convert the weights for every token.
    with torch.autocast(ids.device.type, torch.bfloat16, enabled=dtype == "bfloat16"):
        return model.generate(ids, attention_mask=mask, generation_config=config)[:, width:].tolist()


def with_vllm(llm: Any, requests: Sequence[Request]) -> list[list[int]]:
    """`llm` is the engine that `GRPOTrainer` has started, and to which it sends each step's weights."""
    from vllm import SamplingParams

    first = requests[0]
    options = SamplingParams(
        max_tokens=first.max_tokens,
        temperature=first.temperature,
        stop_token_ids=list(first.stop_ids),
        detokenize=False,
    )
    prompts = [{"prompt_token_ids": list(request.context)} for request in requests]
    results = llm.generate(prompts, sampling_params=options, use_tqdm=False)
    return [list(result.outputs[0].token_ids) for result in results]
