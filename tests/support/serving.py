"""The endpoint of `sapwood serve`: with a real model and its training, or with scripted replies."""

import _thread
import asyncio
import contextlib
import http.client
import itertools
import json
import random
from types import SimpleNamespace

import numpy as np
import openai

from sapwood.config.loader import load_recipe
from sapwood.core.addresses import listening_socket
from sapwood.core.background import BackgroundLoop
from sapwood.core.episode import Episode
from sapwood.core.sampling import Sample, token_ids
from sapwood.harness.token_client import TokenClient
from sapwood.proxy.codec import MessageCodec
from sapwood.proxy.listener import Listener
from sapwood.rollout.shaping import RewardShaper
from sapwood.serve import serve
from sapwood.serve.app import ServeApp
from sapwood.serve.episode_queue import EpisodeQueue
from sapwood.serve.launch import DEFAULTS
from tests.support.chat import ENVS, end_of_turn, tokenizer_for

_CLOSING_TAGS = ("\n</parameter>", "</arg_value>", '"', "'")


class SpellingSampler:
    """Gives the replies in order, however many requests each takes. It spells them byte by byte."""

    def __init__(self, replies, template):
        tokenizer = tokenizer_for(template)
        self.replies = [
            [*(t for c in text for t in tokenizer.encode(c)), end_of_turn(template)] for text in replies
        ]
        self.left = []  # of the reply under way
        self.reached = None  # the context that goes on with it
        self.seconds = 0

    async def sample(self, request):
        await asyncio.sleep(self.seconds)
        if request.context != self.reached:
            self.left = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        ids = tuple(self.left[: request.max_tokens])
        self.left = self.left[request.max_tokens :]
        self.reached = request.context + token_ids(ids)
        return Sample(ids, (-0.5,) * len(ids), "length" if self.left else "stop", 0)


class MaskedSampler:
    """Writes the reply that it follows as far as a mask allows it, and otherwise any token of the mask.

    It tells its place in that reply by the context, since some of a reply's tokens are inserted for it.
    """

    def __init__(self, tokenizer, text="", takes_masks=True):
        self.tokenizer = tokenizer
        self.takes_masks = takes_masks
        self.random = random.Random(0)
        self.follow(tokenizer.encode(text))

    def follow(self, ids):
        self.reply = list(ids)

    async def sample(self, request):
        context = list(request.context)
        done = max(n for n in range(len(self.reply) + 1) if context[len(context) - n :] == self.reply[:n])
        ids = (*self.reply[done:], self.tokenizer.eos_token_id)[: request.max_tokens]
        is_masked = bool(request.mask) and self.takes_masks
        if is_masked:
            allowed = np.unpackbits(np.frombuffer(request.mask.bits, np.uint8), bitorder="little").nonzero()[
                0
            ]
            if not (self.reply[done:] and ids[0] in allowed):
                ids = (self._any_of(allowed.tolist(), context),)
        length = next((n for n, token in enumerate(ids, 1) if token in request.stop_ids), len(ids))
        reason = "stop" if ids[length - 1] in request.stop_ids else "length"
        return Sample(ids[:length], (-0.5,) * length, reason, 0, is_masked=is_masked)

    def _any_of(self, allowed, context):
        """It soon heads for a closing tag or a control token, or a string would go on for ever."""
        before = self.tokenizer.decode(context[-20:])
        controls = [token for token in self.tokenizer.added_tokens_decoder if token in allowed]
        if controls and self.random.random() < 0.3:
            return self.random.choice(controls)
        for tag in _CLOSING_TAGS:
            begun = max(n for n in range(len(tag)) if before.endswith(tag[:n]))
            token = self.tokenizer.encode(tag[begun:])[0]
            if token in allowed and self.random.random() < (1 if begun else 0.1):
                return token
        return self.random.choice(allowed)


@contextlib.contextmanager
def scripted_server(
    *replies, template="qwen2_5", key=None, sampler=None, tokenizer=None, context=2000, **overrides
):
    """Overrides are written `serve__expire_after=1`."""
    changes = {name.replace("__", "."): value for name, value in overrides.items()}
    changes = {
        "algorithm.tasks_per_step": 1,
        "algorithm.group_size": 2,
        "harness.tool_format": "auto",
    } | changes
    recipe = load_recipe(ENVS.with_name("bare.toml"), changes, defaults=DEFAULTS)
    sampler = sampler or SpellingSampler(replies, template)
    tokenizer = tokenizer or tokenizer_for(template)
    codec = MessageCodec(TokenClient.of(recipe.harness, tokenizer, sampler, context, ()))
    queue = EpisodeQueue(
        recipe, codec, SimpleNamespace(settings=recipe.algorithm, shaper=RewardShaper(recipe, {}))
    )

    async def listen():
        listener = Listener(ServeApp(recipe, codec, queue, key).asgi, listening_socket("127.0.0.1", 0))
        queue.open_connections = listener.clients
        return listener

    loop = BackgroundLoop()
    url = loop.submit(listen()).result().url
    try:
        with openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0) as plain:
            yield SimpleNamespace(
                url=url,
                sampler=sampler,
                plain=plain,
                client=lambda episode="e", task="t": plain.with_options(
                    base_url=f"{url}/tasks/{task}/episodes/{episode}/v1"
                ),
                turns=lambda episode="e": queue._open["t", episode].recorder.trace.turns,
                taking=lambda: loop.submit(queue.take(1, 0)),
                take=lambda: loop.submit(queue.take(1, 0)).result(20),
            )
    finally:
        loop.close()


def messages_of(*texts):
    """The texts as the messages of a user and an assistant in turn."""
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def rows_of(turns):
    return Episode("", "", None, 0, tuple(turns), "done", None).rows()


def ask(client, messages, **options):
    return client.chat.completions.create(model="any", messages=messages, **options)


def reward(client, **body):
    return client.post("/reward", body=body, cast_to=object)


def post(url, path, body, method="POST", **headers):
    """The status and the JSON of the response, on a connection of its own."""
    data = body if isinstance(body, bytes) else json.dumps(body)
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    try:
        connection.request(method, path, data, headers)
        response = connection.getresponse()
        return response.status, json.loads(response.read())
    finally:
        connection.close()


def serve_to(agent, recipe, out, resume=False, **overrides):
    """Runs `async agent(url)` against a real server until that has done its steps. Returns its result."""
    loop = BackgroundLoop()
    running = []
    is_serving = True
    settings = {"serve.port": 0, "serve.linger": 0.5, "eval.tasks": 0} | overrides

    def stop_serving_on_error(finished):
        if is_serving and finished.exception():
            _thread.interrupt_main()

    def start(url):
        running.append(loop.submit(agent(url)))
        running[0].add_done_callback(stop_serving_on_error)

    try:
        with contextlib.suppress(KeyboardInterrupt):
            serve(recipe, overrides=settings, out=out, resume=resume, on_ready=start)
        is_serving = False  # from here on, an interruption would end the whole test run
        return running[0].result(20)
    finally:
        loop.close()
