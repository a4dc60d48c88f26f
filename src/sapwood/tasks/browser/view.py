"""A page at one moment."""

from dataclasses import dataclass

from sapwood.core.image import Image

Point = tuple[int, int]


@dataclass(frozen=True)
class Target:
    """Something that can be acted on."""

    number: int
    kind: str  # of a form's control or a link, and else empty
    name: str
    options: tuple[str, ...]
    takes_text: bool
    point: Point | None  # where a click would reach it without scrolling

    def address(self, by_point: bool) -> str | None:
        """Return how an action names it: by its number, or by its point unless it is out of sight."""
        if not by_point:
            return str(self.number)
        return "{},{}".format(*self.point) if self.point else None


@dataclass(frozen=True)
class PageView:
    """What a page shows, as its scripts report it."""

    goal: str
    text: str
    targets: tuple[Target, ...]
    reward: float | None  # the page's own, without its time penalty, once it has ended the episode
    screenshot: Image | None = None
