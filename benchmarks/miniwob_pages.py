"""python -m benchmarks.miniwob_pages: how many of MiniWoB++'s pages load, and repeat from their seed."""

import asyncio
import contextlib
import time

from sapwood import Task
from sapwood.core.errors import RunError
from sapwood.envs.scripted import as_action
from sapwood.tasks.browser import Browser
from sapwood.tasks.browser.installed import pages

MOVES = 3


async def observations(page: str) -> list[object]:
    """Return what is seen while the first, second and third allowed actions are taken in turn."""
    env = Browser(page)
    try:
        seen: list[object] = [await env.reset(Task(page, {"seed": 0}), 0)]
        for turn in range(MOVES):
            allowed = env.allowed_actions()
            seen.append(await env.step(as_action(allowed[turn % len(allowed)], env)))
        return seen
    finally:
        await env.close()


async def main() -> None:
    repeats: dict[str, bool] = {}
    start = time.perf_counter()
    for page in pages():
        with contextlib.suppress(RunError):
            first = await observations(page)
            second = await observations(page)
            repeats[page] = first == second
    seconds = (time.perf_counter() - start) / (2 * len(pages()))
    await Browser().close()
    print(f"{len(repeats)} of {len(pages())} pages play, in {seconds:.2f} s an episode.")
    print("Failing:", [page for page in pages() if page not in repeats])
    print("Not repeating:", [page for page, same in repeats.items() if not same])


if __name__ == "__main__":
    asyncio.run(main())
