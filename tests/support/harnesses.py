"""Users' functions for `harness.function`."""

import asyncio

HELLO = [{"role": "user", "content": "hello"}]


async def ask(client, messages, **options):
    return (
        (await client.chat.completions.create(model="any", messages=messages, **options)).choices[0].message
    )


async def steps_the_env(client, env):
    messages = env.messages
    while not env.done:
        reply = (await ask(client, messages)).content
        messages += [
            {"role": "assistant", "content": reply},
            {"role": "user", "content": await env.step(reply)},
        ]


async def calls_its_tools(client, env):
    await ask(client, env.messages, tools=env.tools)
    assert await env.call("echo", text="there") == "there" and "no tool" in await env.call("shout")
    assert await asyncio.gather(env.call("done"), env.call("echo", text="too late")) == ["", ""] and env.done


async def answers(client):
    async with client:
        await ask(client, HELLO)
    return "done"


async def scores_itself(client, task):
    await ask(client, HELLO)
    return task.data["n"] / 20


async def overrules_the_verifier(client, env):
    await ask(client, HELLO)
    return 1


async def crashes(client):
    raise KeyError("oops")


async def asks_nothing(client):
    return 1


async def wants_more(client, tsak): ...


def blocks(client): ...
