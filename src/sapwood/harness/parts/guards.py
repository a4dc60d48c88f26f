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
from sapwood.harness.parts.formatter import matches, substitute

NOT_APPROVED = "The call was not approved."
_REFUSALS = {"input": "[withheld]", "output": "That reply is not allowed.", "action": "That is not allowed."}
_REDACTED = "[redacted]"

# The approver is asked about one call at a time, whichever episode makes it.
_approval_locks = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock]()
# A question at the terminal outlives its episode's time-out, and its answer must not go to another.
_terminal_lock = threading.Lock()


class GuardRefusal(Exception):
    """A guard refused a text or an action. The model sees the message in place of the text or the result."""


class GuardStop(Exception):
    """A guard ended the attempt, which is scored as it stands."""


class Guards:
    """Applies `harness.guards` and `harness.approve`.

    Making it raises `InputError` for a function that cannot be used. One that fails later is an outage, and
    so lets nothing through.
    """

    def __init__(self, settings: HarnessSettings, tools: Sequence[Tool]) -> None:
        self._settings = settings
        self._line_format = LineFormat(tools)
        names = [guard.function for guard in settings.guards if guard.function]
        self._functions = {name: _import_function(name, "text") for name in names}
        if settings.approve:
            self._functions[settings.approver] = _load_approver(settings.approver)

    async def check(self, on: Literal["input", "output", "action"], text: str) -> str:
        """Pass a text through the guards, which may redact it. Raises `GuardRefusal` or `GuardStop`."""
        for guard in self._settings.guards:
            if guard.on != on:
                continue
            if guard.pattern and guard.then == "redact":
                mark = _REDACTED if guard.message is None else guard.message
                literal_mark = mark.replace("\\", "\\\\")  # so that it cannot refer to what it hides
                text = substitute(guard.pattern, literal_mark, text)
            elif await self._is_triggered(guard, text):
                if guard.then == "stop":
                    raise GuardStop
                raise GuardRefusal(guard.message or _REFUSALS[on])
        return text

    async def filter_input(self, text: str) -> str:
        """What the model may see of a text. Raises `GuardStop`."""
        try:
            return await self.check("input", text)
        except GuardRefusal as refusal:
            return str(refusal)

    async def filter_message(self, message: Message) -> Message:
        """What the model may see of a message. Raises `GuardStop`."""
        return message.with_text(await self.filter_input(message.text))

    async def check_action(self, action: Action, task: Task) -> None:
        """Let all of a reply's calls pass, or none. Raises `GuardRefusal` or `GuardStop`."""
        # The guards come first, so that nobody is asked about a call that they refuse.
        if self._settings.guards:
            for move in action.calls or [action.text]:
                await self.check("action", as_reply(move, self._line_format))
        for call in action.calls:
            if call.name in self._settings.approve:
                await self._require_approval(call, task)

    async def _require_approval(self, call: ToolCall, task: Task) -> None:
        lock = _approval_locks.setdefault(asyncio.get_running_loop(), asyncio.Lock())
        async with lock:
            answer = await self._call(self._settings.approver, call, task)
        if answer is not True:  # a value that is merely true, such as "no", approves nothing
            raise GuardRefusal(NOT_APPROVED)

    async def _is_triggered(self, guard: GuardSettings, text: str) -> bool:
        if guard.function:
            return bool(await self._call(guard.function, text))
        return matches(guard.pattern or "", text)

    async def _call(self, name: str, *arguments: object) -> object:
        function = self._functions[name]
        try:
            result = await _in_daemon_thread(lambda: function(*arguments))
            return await result if inspect.isawaitable(result) else result
        except Exception as error:
            stack = "".join(traceback.format_exception(error))
            raise Outage("harness", f"{name} raised {describe_error(error)}", stack) from None


def irreversible_tools(settings: HarnessSettings, tools: Sequence[Tool]) -> list[str]:
    """The tools whose calls must not be replayed. An approval holds for one call, so it makes a tool such."""
    return [tool.name for tool in tools if tool.irreversible or tool.name in settings.approve]


def ask_at_the_terminal(call: ToolCall, task: Task) -> bool:
    """The default approver, which shows the call to the user and reads the answer."""
    # JSON escapes any control characters that the model wrote.
    question = json.dumps({"task": task.id, "tool": call.name, "arguments": dict(call.arguments)})
    with _terminal_lock:
        print(f"\n{question}\nAllow this call? [y/N] ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")


def _load_approver(name: str) -> Callable[..., Any]:
    if name != TERMINAL:
        return _import_function(name, "call", "task")
    if not (sys.stdin and sys.stdin.isatty()):
        raise InputError(
            "harness.approve asks at the terminal, and there is none. Set harness.approver=file.py:name.",
            "harness",
        )
    return ask_at_the_terminal


def _import_function(name: str, *parameters: str) -> Callable[..., Any]:
    function = import_named(name)
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError:
        problem = f"{name} must be a function of ({', '.join(parameters)}). Fix it."
        raise InputError(problem, "harness") from None
    return function


async def _in_daemon_thread(work: Callable[[], object]) -> object:
    """Like `asyncio.to_thread`, whose threads would keep the program alive while they wait for a person."""
    future = Future[object]()

    def run() -> None:
        with contextlib.suppress(BaseException):  # the future may have been cancelled meanwhile
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
