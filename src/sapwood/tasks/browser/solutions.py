"""Reference solutions, for the pages that can be solved from their first view. The package has none."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sapwood.tasks.browser.view import Target, View


@dataclass(frozen=True)
class Deed:
    action: str
    target: Target
    text: str = ""


def solution(page: str, view: View, by_point: bool) -> list[str]:
    """In the line format. Empty if none is known, or if it takes a point that is out of sight."""
    try:
        deeds = SOLVERS[page](view)
    except (LookupError, ValueError):  # no solver, or a problem that it cannot read
        return []
    if not all(deed.target.address(by_point) for deed in deeds):
        return []
    return [f"{deed.action} {deed.target.address(by_point)} {deed.text}".rstrip() for deed in deeds]


def quoted(goal: str) -> list[str]:
    return re.findall(r'"([^"]+)"', goal)


def _clicks(view: View, *names: str) -> list[Deed]:
    shown = [target.name for target in view.targets]
    return [Deed("click", view.targets[shown.index(name)]) for name in names]


def _fields(view: View) -> list[Target]:
    return [target for target in view.targets if target.takes_text]


def _submit(view: View) -> list[Deed]:
    return [Deed("click", [target for target in view.targets if target.kind == "button"][-1])]


def _fill(view: View, texts: Sequence[str]) -> list[Deed]:
    return [*(Deed("type", *pair) for pair in zip(_fields(view), texts, strict=True)), *_submit(view)]


def _part(pattern: str, view: View) -> str:
    (found,) = re.findall(pattern, view.goal)
    return found


def _click_quoted(view: View) -> list[Deed]:
    return _clicks(view, *quoted(view.goal))


def _fill_quoted(view: View) -> list[Deed]:
    return _fill(view, quoted(view.goal))


def _tick(view: View) -> list[Deed]:
    names = _part(r"Select (.*) and click", view)
    return [*_clicks(view, *([] if names == "nothing" else names.split(", "))), *_submit(view)]


def _choose(view: View) -> list[Deed]:
    return [Deed("select", view.targets[0], _part(r"Select (.*) from the", view)), *_submit(view)]


def _change_case(view: View) -> list[Deed]:
    (text,) = quoted(view.goal)
    return _fill(view, [text.upper() if "upper case" in view.goal else text.lower()])


SOLVERS: dict[str, Callable[[View], list[Deed]]] = {
    "choose-list": _choose,
    "click-button": _click_quoted,
    "click-checkboxes": _tick,
    "click-checkboxes-large": _tick,
    "click-checkboxes-transfer": _tick,
    "click-link": _click_quoted,
    "click-option": _tick,
    "click-tab": lambda view: _clicks(view, _part(r"Tab #\d", view)),
    "enter-date": lambda view: _fill(view, [_part(r"\d\d/\d\d/\d{4}", view)]),
    "enter-password": lambda view: _fill(view, quoted(view.goal) * 2),
    "enter-text": _fill_quoted,
    "enter-text-2": _change_case,
    "enter-text-dynamic": _fill_quoted,
    "focus-text-2": lambda view: [Deed("click", _fields(view)[int(_part(r"\d", view)) - 1])],
    "login-user": _fill_quoted,
}
