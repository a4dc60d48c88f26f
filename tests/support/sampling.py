"""Requests to a sampler."""

import asyncio

from sapwood.core.sampling import Request
from tests.support.models import serve

PROMPT = list(range(10, 40))


def request(context=PROMPT, max_tokens=5, stop_ids=(), temperature=1.0, seed=0):
    return Request(tuple(context), max_tokens, frozenset(stop_ids), temperature, seed)


def ask(sampler, *requests):
    async def all_at_once():
        return await asyncio.gather(*map(sampler.sample, requests))

    return serve(sampler, all_at_once())
