"""How an observation is worded: it is edited by patterns and by code, and then set in a frame."""

import functools
import json
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import regex

from sapwood.config.harness import AS_IT_IS, FIELD, HarnessSettings
from sapwood.core.errors import RunError
from sapwood.core.message import Message
from sapwood.envs.live import Outage
from sapwood.sandbox import Sandbox, SandboxSettings

TIMEOUT_SECONDS = 2.0  # for a pattern or the code, on one text
CACHED_EDITS = 4096

# It runs in the sandbox. The result gets a line of its own, whatever the code has printed.
_RUN_EDIT = """
import json, sys
code, text = json.load(sys.stdin)
scope = {}
exec(code, scope)
print("\\n" + json.dumps(scope["edit"](text)))
"""


@dataclass(frozen=True)
class FrameFields:
    """What `harness.observation_format` may show beside the observation."""

    task: str
    history: Sequence[str] = ()
    actions: Sequence[str] = ()


class Formatter:
    """Applies `harness.observation_edits`, `harness.code` and `harness.observation_format`."""

    def __init__(self, settings: HarnessSettings) -> None:
        self._settings = settings
        self._edit_by_code = None
        if settings.code:
            self._edit_by_code = functools.lru_cache(CACHED_EDITS)(_SandboxedEdit(settings.code))

    def edit(self, text: str) -> str:
        """The text after the patterns, and then the code."""
        for pattern, replacement in self._settings.observation_edits:
            text = substitute(pattern, replacement, text)
        return self._edit_by_code(text) if self._edit_by_code else text

    def frame(self, messages: Sequence[Message], fields: FrameFields) -> tuple[Message, ...]:
        """The messages, with the last in the frame. A line whose fields are all empty is left out."""
        template = self._settings.observation_format
        if template == AS_IT_IS or not messages:
            return tuple(messages)
        *earlier, last = messages
        values = {
            "observation": last.text,
            "task": fields.task,
            "history": ", ".join(fields.history),
            "actions": ", ".join(fields.actions),
        }
        lines = []
        for line in template.split("\n"):
            names = FIELD.findall(line)
            if not names or any(values[name] for name in names):
                lines.append(FIELD.sub(lambda match: values[match[1]], line))
        return (*earlier, last.with_text("\n".join(lines)))


class _SandboxedEdit:
    """The `edit` of `harness.code`. A model may have written it, so it only ever runs in the sandbox."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._sandbox = Sandbox(SandboxSettings(seconds=TIMEOUT_SECONDS))
        self._limit_error: str | None = None
        weakref.finalize(self, self._sandbox.close)

    def __call__(self, text: str) -> str:
        # Every episode waits while the code runs, so code that has run into a limit gets no second chance.
        if self._limit_error:
            raise Outage("harness", self._limit_error)
        command = ["python", "-I", "-S", "-c", _RUN_EDIT]
        try:
            outcome = self._sandbox.run(command, json.dumps([self._source, text]))
        except RunError as error:
            raise Outage("state", str(error)) from None
        if outcome.limit:
            self._limit_error = f"harness.code was stopped at the limit on {outcome.limit}"
            raise Outage("harness", self._limit_error)

        # The last line is the result, or the error that ends a traceback.
        output = outcome.output.rstrip() or str(outcome)
        last_line = output.splitlines()[-1]
        try:
            edited = json.loads(last_line)
        except (ValueError, RecursionError):
            edited = None
        if outcome.ok and isinstance(edited, str):
            return edited
        raise Outage("harness", f"harness.code gave {last_line!r:.200}; define edit(text), and return text")


def substitute(pattern: str, replacement: str, text: str) -> str:
    """Replace the matches of a user's pattern, within a time limit."""
    try:
        return regex.sub(pattern, replacement, text, timeout=TIMEOUT_SECONDS)
    except TimeoutError:
        raise _too_slow(pattern) from None


def matches(pattern: str, text: str) -> bool:
    """Whether a user's pattern occurs in the text, within a time limit."""
    try:
        return regex.search(pattern, text, timeout=TIMEOUT_SECONDS) is not None
    except TimeoutError:
        raise _too_slow(pattern) from None


def _too_slow(pattern: str) -> Outage:
    return Outage("harness", f"the pattern {pattern!r:.80} took over {TIMEOUT_SECONDS:g} s; simplify it")


def task_line(opening: Sequence[Message]) -> str:
    """The first line of the user's first message, which a frame shows as `{task}`."""
    for message in opening:
        if message.speaker == "user":
            return message.text.strip().partition("\n")[0]
    return ""
