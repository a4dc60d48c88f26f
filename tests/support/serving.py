"""The endpoint of `sapwood serve`: with a real model and its training, or with scripted replies."""

import _thread
import asyncio
import contextlib
from types import SimpleNamespace

import openai

from sapwood.config.loader import load_recipe
from sapwood.core.background import BackgroundLoop
from sapwood.core.sampling import Sample
from sapwood.harness.token_client import TokenClient
from sapwood.proxy.addresses import listening_socket
from sapwood.proxy.codec import Interpreter
from sapwood.proxy.listener import Listener
from sapwood.rollout.shaping import RewardShaper
from sapwood.serve import serve
from sapwood.serve.desk import Desk
from sapwood.serve.endpoint import Endpoint
from sapwood.serve.serving import DEFAULTS
from tests.support.chat import ENVS, end_of_turn, tokenizer_for


class Recital:
    """Gives the replies in order, however many requests each takes. It spells them byte by byte."""

    def __init__(self, replies, template):
        tokenizer = tokenizer_for(template)
        self.replies = [
            [*(t for c in text for t in tokenizer.encode(c)), end_of_turn(template)] for text in replies
        ]
        self.left, self.reached, self.seconds = [], None, 0

    async def sample(self, request):
        await asyncio.sleep(self.seconds)
        if request.context != self.reached:
            self.left = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        ids, self.left = tuple(self.left[: request.max_tokens]), self.left[request.max_tokens :]
        self.reached = request.context + ids
        return Sample(ids, (-0.5,) * len(ids), "length" if self.left else "stop", 0)


@contextlib.contextmanager
def scripted_server(*replies, template="qwen2_5", key=None, **overrides):
    """Overrides are written `serve__expire_after=1`."""
    changes = {name.replace("__", "."): value for name, value in overrides.items()}
    changes = {
        "algorithm.tasks_per_step": 1,
        "algorithm.group_size": 2,
        "harness.tool_format": "auto",
    } | changes
    recipe = load_recipe(ENVS.with_name("bare.toml"), changes, defaults=DEFAULTS)
    sampler = Recital(replies, template)
    interpreter = Interpreter(TokenClient.of(recipe.harness, tokenizer_for(template), sampler, 2000, ()))
    desk = Desk(
        recipe, interpreter, SimpleNamespace(settings=recipe.algorithm, shaper=RewardShaper(recipe, {}))
    )

    async def listen():
        listener = Listener(Endpoint(recipe, interpreter, desk, key).app, listening_socket("127.0.0.1", 0))
        desk.open_connections = listener.clients
        return listener

    url = (loop := BackgroundLoop()).submit(listen()).result().url
    try:
        with openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0) as plain:
            yield SimpleNamespace(
                url=url,
                sampler=sampler,
                plain=plain,
                client=lambda episode="e", task="t": plain.with_options(
                    base_url=f"{url}/tasks/{task}/episodes/{episode}/v1"
                ),
                turns=lambda episode="e": desk._open["t", episode].dialogue.trace.turns,
                taking=lambda: loop.submit(desk.take(1, 0)),
                take=lambda: loop.submit(desk.take(1, 0)).result(20),
            )
    finally:
        loop.close()


def serve_to(agent, recipe, out, resume=False, **overrides):
    """Runs `async agent(url)` against a real server until that has done its steps. Returns its result."""
    loop, running, is_serving = BackgroundLoop(), [], True
    settings = {"serve.port": 0, "serve.linger": 0.5, "eval.tasks": 0} | overrides

    def start(url):
        running.append(loop.submit(agent(url)))
        running[0].add_done_callback(
            lambda done: is_serving and done.exception() and _thread.interrupt_main()
        )

    try:
        with contextlib.suppress(KeyboardInterrupt):
            serve(recipe, overrides=settings, out=out, resume=resume, on_ready=start)
        is_serving = False  # from here on, an interruption would end the whole test run
        return running[0].result(20)
    finally:
        loop.close()
