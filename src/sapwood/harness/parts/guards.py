"""Guards on what the model sees, says and does, and a person's approval of marked tools."""

import asyncio
import contextlib
import inspect
import json
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Literal

from sapwood.chat.calls import LineFormat, as_reply
from sapwood.config.harness import TERMINAL, GuardSettings, HarnessSettings
from sapwood.core.env import Action, Tool, ToolCall
from sapwood.core.errors import InputError
from sapwood.core.message import Message
from sapwood.core.task import Task
from sapwood.core.user_code import describe_error, import_named
from sapwood.envs.live import Outage
from sapwood.harness.parts.formatter import substituted

NOT_APPROVED = "The call was not approved."
_MESSAGES = {"input": "[withheld]", "output": "That reply is not allowed.", "action": "That is not allowed."}
_REDACTED = "[redacted]"
_one_question = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock]()
_terminal = threading.Lock()  # a question outlives its episode's time-out, and no answer may go to another


class GuardRefusal(Exception):
    """Its message takes the place of what was refused, or of its result."""


class GuardStop(Exception):
    """The attempt ends here, and is scored as it stands."""


class Guards:
    """Raises `InputError` for a function that cannot be used. One that fails later lets nothing through."""

    def __init__(self, settings: HarnessSettings, tools: Sequence[Tool]) -> None:
        self._settings, self._lines = settings, LineFormat(tools)
        named = [guard.function for guard in settings.guards if guard.function]
        self._functions = {name: _imported(name, "text") for name in named}
        if settings.approve:
            self._functions[settings.approver] = _approver(settings.approver)

    async def passed(self, on: Literal["input", "output", "action"], text: str) -> str:
        """Perhaps redacted. Raises `GuardRefusal` or `GuardStop`."""
        for guard in self._settings.guards:
            if guard.on != on:
                continue
            if guard.pattern and guard.then == "redact":
                mark = _REDACTED if guard.message is None else guard.message
                text = substituted(guard.pattern, mark.replace("\\", "\\\\"), text)
            elif await self._trips(guard, text):
                raise GuardStop if guard.then == "stop" else GuardRefusal(guard.message or _MESSAGES[on])
        return text

    async def filter_input(self, text: str) -> str:
        try:
            return await self.passed("input", text)
        except GuardRefusal as refusal:
            return str(refusal)

    async def admitted(self, message: Message) -> Message:
        text = await self.filter_input(message.text)
        return message.with_text(text)

    async def permit(self, action: Action, task: Task) -> None:
        """All of a reply's calls, or none. Nobody is asked about one that a guard refuses."""
        if self._settings.guards:
            for move in action.calls or [action.text]:
                await self.passed("action", as_reply(move, self._lines))
        for call in action.calls:
            if call.name in self._settings.approve:
                async with _one_question.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
                    if await self._call(self._settings.approver, call, task) is not True:
                        raise GuardRefusal(NOT_APPROVED)

    async def _trips(self, guard: GuardSettings, text: str) -> bool:
        if guard.function:
            return bool(await self._call(guard.function, text))
        return len(substituted(guard.pattern or "", r"\g<0>!", text)) > len(text)

    async def _call(self, name: str, *arguments: object) -> object:
        function = self._functions[name]
        try:
            result = await _on_a_thread(lambda: function(*arguments))
            return await result if inspect.isawaitable(result) else result
        except Exception as error:
            trace = "".join(traceback.format_exception(error))
            raise Outage("harness", f"{name} raised {describe_error(error)}", trace) from None


def irreversible_tools(settings: HarnessSettings, tools: Sequence[Tool]) -> list[str]:
    """With those that need approval, which holds for one call."""
    return [tool.name for tool in tools if tool.irreversible or tool.name in settings.approve]


def ask_at_the_terminal(call: ToolCall, task: Task) -> bool:
    shown = json.dumps({"task": task.id, "tool": call.name, "arguments": dict(call.arguments)})  # escaped
    with _terminal:
        print(f"\n{shown}\nAllow this call? [y/N] ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")


def _approver(name: str) -> Callable[..., Any]:
    if name != TERMINAL:
        return _imported(name, "call", "task")
    if not (sys.stdin and sys.stdin.isatty()):
        raise InputError(
            "harness.approve asks at the terminal, and there is none. Set harness.approver=file.py:name.",
            "harness",
        )
    return ask_at_the_terminal


def _imported(name: str, *parameters: str) -> Callable[..., Any]:
    function = import_named(name)
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError:
        raise InputError(
            f"{name} must be a function of ({', '.join(parameters)}). Mend it.", "harness"
        ) from None
    return function


async def _on_a_thread(work: Callable[[], object]) -> object:
    """Of its own, which does not keep the program from ending while it waits for a person."""
    future = Future[object]()

    def run() -> None:
        with contextlib.suppress(BaseException):  # nobody waits for it any more
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
