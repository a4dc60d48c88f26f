"""Reference solutions, for the pages that can be solved from their first view. The package has none."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sapwood.tasks.browser.view import PageView, Target


@dataclass(frozen=True)
class PageAction:
    """One call of a solution."""

    tool: str
    target: Target
    text: str = ""


def solution(page: str, view: PageView, by_point: bool) -> list[str]:
    """Return the calls in the line format, or none if no solution is known or a target is out of sight."""
    try:
        actions = SOLVERS[page](view)
    except (LookupError, ValueError):  # no solver, or a problem that it cannot read
        return []
    if not all(action.target.address(by_point) for action in actions):
        return []
    return [f"{action.tool} {action.target.address(by_point)} {action.text}".rstrip() for action in actions]


def quoted(goal: str) -> list[str]:
    return re.findall(r'"([^"]+)"', goal)


def _clicks(view: PageView, *names: str) -> list[PageAction]:
    shown = [target.name for target in view.targets]
    return [PageAction("click", view.targets[shown.index(name)]) for name in names]


def _fields(view: PageView) -> list[Target]:
    return [target for target in view.targets if target.takes_text]


def _submit(view: PageView) -> list[PageAction]:
    buttons = [target for target in view.targets if target.kind == "button"]
    return [PageAction("click", buttons[-1])]


def _fill(view: PageView, texts: Sequence[str]) -> list[PageAction]:
    typing = [PageAction("type", field, text) for field, text in zip(_fields(view), texts, strict=True)]
    return typing + _submit(view)


def _in_goal(pattern: str, view: PageView) -> str:
    """Return the one match in the goal, or raise `ValueError`."""
    (match,) = re.findall(pattern, view.goal)
    return match


def _click_quoted(view: PageView) -> list[PageAction]:
    return _clicks(view, *quoted(view.goal))


def _fill_quoted(view: PageView) -> list[PageAction]:
    return _fill(view, quoted(view.goal))


def _tick(view: PageView) -> list[PageAction]:
    listed = _in_goal(r"Select (.*) and click", view)
    names = [] if listed == "nothing" else listed.split(", ")
    return _clicks(view, *names) + _submit(view)


def _choose(view: PageView) -> list[PageAction]:
    return [PageAction("select", view.targets[0], _in_goal(r"Select (.*) from the", view)), *_submit(view)]


def _change_case(view: PageView) -> list[PageAction]:
    (text,) = quoted(view.goal)
    return _fill(view, [text.upper() if "upper case" in view.goal else text.lower()])


def _focus(view: PageView) -> list[PageAction]:
    ordinal = int(_in_goal(r"\d", view))
    return [PageAction("click", _fields(view)[ordinal - 1])]


SOLVERS: dict[str, Callable[[PageView], list[PageAction]]] = {
    "choose-list": _choose,
    "click-button": _click_quoted,
    "click-checkboxes": _tick,
    "click-checkboxes-large": _tick,
    "click-checkboxes-transfer": _tick,
    "click-link": _click_quoted,
    "click-option": _tick,
    "click-tab": lambda view: _clicks(view, _in_goal(r"Tab #\d", view)),
    "enter-date": lambda view: _fill(view, [_in_goal(r"\d\d/\d\d/\d{4}", view)]),
    "enter-password": lambda view: _fill(view, quoted(view.goal) * 2),
    "enter-text": _fill_quoted,
    "enter-text-2": _change_case,
    "enter-text-dynamic": _fill_quoted,
    "focus-text-2": _focus,
    "login-user": _fill_quoted,
}
