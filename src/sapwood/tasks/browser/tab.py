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
from sapwood.tasks.browser.view import Point, Target, View

if TYPE_CHECKING:
    from playwright.async_api import Page

MAX_TYPED = 500  # characters
# None of them uses the clipboard, which all of a browser's pages share.
KEYS = (
    *"Enter Tab Shift+Tab Space Backspace Delete Escape Control+a Home End PageUp PageDown".split(),
    *"ArrowUp ArrowDown ArrowLeft ArrowRight".split(),
)
_VIEW = TypeAdapter(View)
_ADDRESS = re.compile(r"#?([0-9]{1,5})|([0-9]{1,5}), ?([0-9]{1,5})")


class BadAction(Exception):
    """The model's fault. Its text is the observation."""


class Tab:
    """Its public methods may be awaited on any loop. They raise `RunError` if the browser fails."""

    view: View
    _page: "Page"

    def __init__(self, with_screenshots: bool) -> None:
        self.has_been_opened = False
        self._with_screenshots = with_screenshots
        self._browser: Chromium | None = None
        self._in_turn = asyncio.Lock()  # so that closing waits until a cancelled call has ended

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
        async def watched() -> None:
            async with self._in_turn:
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

        await asyncio.wrap_future(POOL.submit(watched()))

    async def _load(self, file: Path, seed: int) -> None:
        """Anew for each episode: many pages keep state from one problem to the next."""
        await self._leave()
        self._browser = POOL.join(self)
        self._page = await self._browser.page()
        await self._page.goto(file.as_uri())
        await self._page.mouse.move(0, 0)
        await self._look("start", seed)

    async def _leave(self) -> None:
        if browser := self._browser:
            self._browser = None
            POOL.leave(self, browser, None if browser.has_failed else self._page)

    async def _click(self, address: str) -> None:
        place = _place(address)
        if (target := await self._found(place)) and target.options:
            raise BadAction(f"Use select, with one of: {', '.join(target.options)}.")
        await self._page.mouse.click(*(place if isinstance(place, tuple) else await self._reach(place)))
        await self._look("settle")

    async def _type(self, address: str, text: str) -> None:
        # A page may show what was typed as HTML.
        if len(text) > MAX_TYPED or "<" in text or not text.isprintable():
            raise BadAction(f"Type one line of up to {MAX_TYPED} characters, without <.")
        if not ((target := await self._found(_place(address))) and target.takes_text):
            raise BadAction(f"{address} takes no text.")
        await self._ask("enter", target.number)
        await (self._page.keyboard.type(text) if text else self._page.keyboard.press("Delete"))
        await self._look("settle")

    async def _select(self, address: str, option: str) -> None:
        if not ((target := await self._found(_place(address))) and target.options):
            raise BadAction(f"{address} is no list.")
        if option not in target.options:
            raise BadAction(f"There is no such option. {suggest(option[:MAX_TYPED], target.options)}")
        await self._ask("choose", target.number, target.options.index(option))
        await self._look("settle")

    async def _press(self, key: str) -> None:
        if key not in KEYS:
            raise BadAction(f"Press one of: {', '.join(KEYS)}.")
        await self._page.keyboard.press(key)
        await self._look("settle", True)

    async def _found(self, place: int | Point) -> Target | None:
        """A point may have nothing at it, and a number may not."""
        number = await self._ask("numberAt", *place) if isinstance(place, tuple) else place
        target = next((target for target in self.view.targets if target.number == number), None)
        if not (target or isinstance(place, tuple)):
            raise BadAction(f"There is no #{place}.")
        return target

    async def _reach(self, number: int) -> Point:
        if not (point := await self._ask("reach", number)):
            raise BadAction(f"#{number} is covered.")
        return point

    async def _look(self, function: str, *numbers: int) -> None:
        self.view = _VIEW.validate_python(await self._ask(function, *numbers))
        if self._with_screenshots and self.view.reward is None:
            self.view = replace(self.view, screenshot=Image.of(await self._page.screenshot()))

    async def _ask(self, function: str, *numbers: int) -> Any:
        return await self._page.evaluate("([name, ...rest]) => sapwood[name](...rest)", [function, *numbers])


def _place(address: str) -> int | Point:
    if not (match := _ADDRESS.fullmatch(address.strip())):
        raise BadAction("A target is a number, or a point X,Y.")
    if match[1]:
        return int(match[1])
    if int(match[2]) >= WIDTH or int(match[3]) >= HEIGHT:
        raise BadAction(f"The page is {WIDTH} wide and {HEIGHT} high.")
    return int(match[2]), int(match[3])
