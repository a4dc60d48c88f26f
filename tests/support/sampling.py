"""Requests to a sampler."""

import asyncio

from sapwood.core.episode import Row
from sapwood.core.sampling import Request
from tests.support.models import serve

PROMPT = list(range(10, 40))


def request(context=PROMPT, max_tokens=5, stop_ids=(), temperature=1.0, seed=0):
    return Request(tuple(context), max_tokens, frozenset(stop_ids), temperature, seed)


def ask(sampler, *requests):
    async def all_at_once():
        return await asyncio.gather(*map(sampler.sample, requests))

    return serve(sampler, all_at_once())


def converse(sampler, *, temperature=1.0, episodes=6, delay=lambda: 0, prompt=PROMPT):
    """Episodes of three turns, on two prompts."""

    async def episode(index):
        row = Row(prompt + [index % 2] * (1 + index % 2))
        for turn in range(3):
            await asyncio.sleep(delay())
            sample = await sampler.sample(request(row.ids, 5, range(40), temperature, 10 * index + turn))
            row.sampled += range(len(row.ids), len(row.ids) + len(sample.ids))
            row.sampler_logprobs += sample.logprobs
            row.ids += [*sample.ids, *[7] * (1 + index)]
        return row

    async def all_at_once():
        return await asyncio.gather(*map(episode, range(episodes)))

    return serve(sampler, all_at_once())
