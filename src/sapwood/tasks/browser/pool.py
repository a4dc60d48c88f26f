"""The browsers of a process. Episodes borrow their pages, and one that fails is replaced."""

import asyncio
import contextlib
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from sapwood.core.background import BackgroundLoop
from sapwood.core.extras import optional
from sapwood.tasks.browser.installed import program

if TYPE_CHECKING:
    from playwright.async_api import BrowserContext, Page

T = TypeVar("T")

# The size of every MiniWoB++ task, in pixels.
WIDTH = 160
HEIGHT = 210
PAGES_PER_BROWSER = 32
CLOSING_SECONDS = 35.0  # Playwright kills a browser that takes 30
SCRIPTS = [Path(__file__).parent / "scripts" / f"{name}.js" for name in ("clock", "outline", "episode")]
FLAGS = (
    "--process-per-site",  # one renderer for all of a browser's pages
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--no-proxy-server",
    "--disable-gpu",
    "--disable-smooth-scrolling",
)


class Chromium:
    """One browser, with a Playwright of its own: either may die."""

    def __init__(self) -> None:
        self.borrowers: set[object] = set()
        self.idle: list[Page] = []
        self.has_failed = False
        self._running = contextlib.AsyncExitStack()
        self._context = asyncio.create_task(self._launch())

    async def page(self) -> "Page":
        if self.idle:
            return self.idle.pop()
        context = await asyncio.shield(self._context)  # other borrowers wait for the same launch
        return await context.new_page()

    async def close(self) -> None:
        with contextlib.suppress(Exception):  # it may be dead already
            async with asyncio.timeout(CLOSING_SECONDS):
                await asyncio.gather(self._context, return_exceptions=True)
                await self._running.aclose()

    async def _launch(self) -> "BrowserContext":
        driver = optional("playwright.async_api", "browser").async_playwright()
        playwright = await self._running.enter_async_context(driver)  # its browser ends with it
        # Ctrl-C lets a step finish, so it must not close the browser.
        browser = await playwright.chromium.launch(executable_path=program(), args=FLAGS, handle_sigint=False)
        browser.on("disconnected", lambda _: setattr(self, "has_failed", True))
        context = await browser.new_context(
            offline=True, viewport={"width": WIDTH, "height": HEIGHT}, locale="en-US", timezone_id="UTC"
        )
        scripts = "".join(file.read_text("utf-8") for file in SCRIPTS)
        await context.add_init_script(f"(() => {{{scripts}}})()")
        return context


class BrowserPool:
    """Lends pages of shared browsers. It never makes a borrower wait, who might be holding another page.

    Playwright's objects belong to one event loop, and tasks are listed where there is none. So the pool has
    its own loop, which `submit` reaches, and on which all other methods are to be called.
    """

    def __init__(self) -> None:
        self.browsers: list[Chromium] = []
        self._closing: set[asyncio.Task[None]] = set()
        self._loop: BackgroundLoop | None = None
        self._starting = threading.Lock()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._starting:
            self._loop = self._loop or BackgroundLoop()
        return self._loop.submit(work)

    def join(self, borrower: object) -> Chromium:
        self._end_failed()
        browser = self._browser_with_room()
        browser.borrowers.add(borrower)
        return browser

    def leave(self, borrower: object, browser: Chromium, page: "Page | None") -> None:
        browser.borrowers.remove(borrower)
        if page:
            browser.idle.append(page)
        self._end_failed()

    async def close_unused(self) -> None:
        for browser in [browser for browser in self.browsers if not browser.borrowers]:
            self._end(browser)
        await asyncio.gather(*self._closing)

    def _browser_with_room(self) -> Chromium:
        for browser in self.browsers:
            if len(browser.borrowers) < PAGES_PER_BROWSER and not browser.has_failed:
                return browser
        browser = Chromium()
        self.browsers.append(browser)
        return browser

    def _end_failed(self) -> None:
        """End each failed browser that its last borrower has left."""
        for browser in [browser for browser in self.browsers if browser.has_failed and not browser.borrowers]:
            self._end(browser)

    def _end(self, browser: Chromium) -> None:
        self.browsers.remove(browser)
        closing = asyncio.create_task(browser.close())
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)


POOL = BrowserPool()
