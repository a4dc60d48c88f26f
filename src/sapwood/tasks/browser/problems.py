"""A page's tasks. It takes a browser to see what a seed makes, so they are kept in the cache."""

import asyncio
import contextlib
import functools
import logging
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from pydantic import TypeAdapter

from sapwood.core.background import gather
from sapwood.core.cache import cache_folder
from sapwood.core.digest import digest
from sapwood.core.errors import InputError, RunError
from sapwood.core.heartbeat import Heartbeat
from sapwood.tasks.browser.installed import page_file
from sapwood.tasks.browser.pool import POOL
from sapwood.tasks.browser.solutions import solution
from sapwood.tasks.browser.tab import Tab

log = logging.getLogger(__name__)

CONCURRENT_TABS = 4
SECONDS_PER_SEED = 60.0


@dataclass(frozen=True)
class PageProblem:
    """What a page makes of one seed."""

    seed: int
    opening: str  # the goal, and the page's text or its screenshot's digest
    solution: tuple[str, ...]


_STORED = TypeAdapter(list[PageProblem])


def page_problems(page: str, seeds: int, as_screenshot: bool) -> list[PageProblem]:
    """Return the problems of the seeds from 0, from the cache if it has them."""
    path = cache_folder("browser") / f"{page}-{digest(seeds, as_screenshot, _source_digest())}.json"
    with contextlib.suppress(OSError, ValueError):  # not there yet, or half written
        return _STORED.validate_json(path.read_bytes())
    future = POOL.submit(_draw(page, seeds, as_screenshot))
    try:
        problems = future.result()
    except (RunError, TimeoutError) as error:
        cause = str(error).rstrip(".") or f"Chromium was silent for {SECONDS_PER_SEED:g} s"
        raise InputError(f"Cannot open {page}. {cause}. See that Chromium starts by hand.", "state") from None
    finally:
        future.cancel()
        POOL.submit(POOL.close_unused()).result()
    path.write_bytes(_STORED.dump_json(problems))
    return problems


async def _draw(page: str, seeds: int, as_screenshot: bool) -> list[PageProblem]:
    problems: list[PageProblem] = []
    remaining = iter(range(seeds))  # all tabs take their seeds from it
    heartbeat = Heartbeat()

    async def work() -> None:
        async with contextlib.aclosing(Tab(as_screenshot)) as tab:
            for seed in remaining:
                await asyncio.wait_for(tab.open(page_file(page), seed), SECONDS_PER_SEED)
                view = tab.view
                shown = view.screenshot.digest if view.screenshot else view.text
                moves = solution(page, view, by_point=as_screenshot)
                problems.append(PageProblem(seed, f"{view.goal}\n{shown}", tuple(moves)))
                if heartbeat.is_due():
                    log.info("Drawing the tasks of %s: %d of %d.", page, len(problems), seeds)

    await gather(work() for _ in range(CONCURRENT_TABS))
    return sorted(problems, key=lambda problem: problem.seed)


@functools.cache
def _source_digest() -> str:
    """Return a digest of all the code that a stored file depends on, which serves as its version."""
    files = sorted(file for file in Path(__file__).parent.rglob("*") if file.suffix in (".py", ".js"))
    return digest(version("miniwob"), [file.read_text("utf-8") for file in files])
