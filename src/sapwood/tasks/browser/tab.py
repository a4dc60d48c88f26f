"""One episode's page, worked by real mouse and keyboard events."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from sapwood.core.errors import RunError, suggest
from sapwood.core.image import Image
from sapwood.tasks.browser.pool import HEIGHT, POOL, WIDTH, Chromium
from sapwood.tasks.browser.view import PageView, Point, Target

if TYPE_CHECKING:
    from playwright.async_api import Page

MAX_TYPED = 500  # characters
# None of them uses the clipboard, which all of a browser's pages share.
KEYS = (
    *"Enter Tab Shift+Tab Space Backspace Delete Escape Control+a Home End PageUp PageDown".split(),
    *"ArrowUp ArrowDown ArrowLeft ArrowRight".split(),
)
_VIEW = TypeAdapter(PageView)
_ADDRESS = re.compile(r"#?([0-9]{1,5})|([0-9]{1,5}), ?([0-9]{1,5})")


class BadAction(Exception):
    """An action cannot be carried out, which is the model's fault. The message is the observation."""


class Tab:
    """A borrowed page. Its public methods run on any loop, and raise `RunError` if the browser fails."""

    view: PageView
    _page: "Page"

    def __init__(self, with_screenshots: bool) -> None:
        self.has_been_opened = False
        self._with_screenshots = with_screenshots
        self._browser: Chromium | None = None
        self._lock = asyncio.Lock()  # so that closing waits until a cancelled call has ended

    async def open(self, file: Path, seed: int) -> None:
        self.has_been_opened = True
        try:
            await self._on_pool(self._load, file, seed)
        except RunError:  # its browser may have died while it was idle
            await self._on_pool(self._load, file, seed)

    async def act(self, action: str, *arguments: str) -> None:
        actions: dict[str, Callable[..., Awaitable[None]]] = {
            "click": self._click,
            "type": self._type,
            "select": self._select,
            "press": self._press,
        }
        await self._on_pool(actions[action], *arguments)

    async def aclose(self) -> None:
        await self._on_pool(self._leave)

    async def _on_pool(self, method: Callable[..., Awaitable[None]], *arguments: Any) -> None:
        """Run a method on the pool's loop, and mark the browser as failed if it raises."""

        async def guarded() -> None:
            async with self._lock:
                try:
                    await method(*arguments)
                except BadAction:
                    raise
                except BaseException as error:  # a cancellation too, as the page may hang
                    if self._browser:
                        self._browser.has_failed = True
                    if not isinstance(error, Exception):
                        raise
                    cause = str(error).partition("\n")[0][:200]
                    raise RunError(f"Chromium failed: {cause}", "state") from error

        await asyncio.wrap_future(POOL.submit(guarded()))

    async def _load(self, file: Path, seed: int) -> None:
        """Load the page anew for each episode, since many keep state from one problem to the next."""
        await self._leave()
        self._browser = POOL.join(self)
        self._page = await self._browser.page()
        await self._page.goto(file.as_uri())
        await self._page.mouse.move(0, 0)
        await self._update_view("start", seed)

    async def _leave(self) -> None:
        browser = self._browser
        if browser:
            self._browser = None
            POOL.leave(self, browser, None if browser.has_failed else self._page)

    async def _click(self, address: str) -> None:
        place = _parse_address(address)
        target = await self._target_at(place)
        if target and target.options:
            raise BadAction(f"Use select, with one of: {', '.join(target.options)}.")
        point = place if isinstance(place, tuple) else await self._reach(place)
        await self._page.mouse.click(*point)
        await self._update_view("settle")

    async def _type(self, address: str, text: str) -> None:
        # A page may show what was typed as HTML.
        if len(text) > MAX_TYPED or "<" in text or not text.isprintable():
            raise BadAction(f"Type one line of up to {MAX_TYPED} characters, without <.")
        target = await self._target_at(_parse_address(address))
        if not (target and target.takes_text):
            raise BadAction(f"{address} takes no text.")
        await self._call_script("enter", target.number)
        if text:
            await self._page.keyboard.type(text)
        else:
            await self._page.keyboard.press("Delete")
        await self._update_view("settle")

    async def _select(self, address: str, option: str) -> None:
        target = await self._target_at(_parse_address(address))
        if not (target and target.options):
            raise BadAction(f"{address} is no list.")
        if option not in target.options:
            raise BadAction(f"There is no such option. {suggest(option[:MAX_TYPED], target.options)}")
        await self._call_script("choose", target.number, target.options.index(option))
        await self._update_view("settle")

    async def _press(self, key: str) -> None:
        if key not in KEYS:
            raise BadAction(f"Press one of: {', '.join(KEYS)}.")
        await self._page.keyboard.press(key)
        await self._update_view("settle", True)

    async def _target_at(self, place: int | Point) -> Target | None:
        """Return the target with a number or at a point. Only a point may have none."""
        number = await self._call_script("numberAt", *place) if isinstance(place, tuple) else place
        for target in self.view.targets:
            if target.number == number:
                return target
        if isinstance(place, tuple):
            return None
        raise BadAction(f"There is no #{place}.")

    async def _reach(self, number: int) -> Point:
        """Return a point at which a click reaches the target, which may take scrolling."""
        point = await self._call_script("reach", number)
        if not point:
            raise BadAction(f"#{number} is covered.")
        return point

    async def _update_view(self, function: str, *numbers: int) -> None:
        self.view = _VIEW.validate_python(await self._call_script(function, *numbers))
        if self._with_screenshots and self.view.reward is None:
            self.view = replace(self.view, screenshot=Image.of(await self._page.screenshot()))

    async def _call_script(self, function: str, *numbers: int) -> Any:
        return await self._page.evaluate("([name, ...rest]) => sapwood[name](...rest)", [function, *numbers])


def _parse_address(address: str) -> int | Point:
    match = _ADDRESS.fullmatch(address.strip())
    if not match:
        raise BadAction("A target is a number, or a point X,Y.")
    if match[1]:
        return int(match[1])
    x = int(match[2])
    y = int(match[3])
    if x >= WIDTH or y >= HEIGHT:
        raise BadAction(f"The page is {WIDTH} wide and {HEIGHT} high.")
    return x, y
