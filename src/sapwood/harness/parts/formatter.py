"""How an observation is worded: edited by patterns and by code, and then set in a frame."""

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

SECONDS = 2.0  # for a pattern or the code, on one text
REMEMBERED = 4096
_CALL = """
import json, sys
code, text = json.load(sys.stdin)
exec(code, scope := {})
print("\\n" + json.dumps(scope["edit"](text)))
"""


@dataclass(frozen=True)
class Scene:
    """What a frame may show beside the observation."""

    task: str
    history: Sequence[str] = ()
    actions: Sequence[str] = ()


class Formatter:
    def __init__(self, settings: HarnessSettings) -> None:
        self._settings = settings
        self._code = functools.lru_cache(REMEMBERED)(_Code(settings.code)) if settings.code else None

    def edited(self, text: str) -> str:
        for pattern, replacement in self._settings.observation_edits:
            text = substituted(pattern, replacement, text)
        return self._code(text) if self._code else text

    def framed(self, messages: Sequence[Message], scene: Scene) -> tuple[Message, ...]:
        """The last of them. A line of the frame whose fields are all empty is left out."""
        if (frame := self._settings.observation_format) == AS_IT_IS or not messages:
            return tuple(messages)
        *earlier, last = messages
        values = {"observation": last.text, "task": scene.task}
        values |= {"history": ", ".join(scene.history), "actions": ", ".join(scene.actions)}
        lines = [
            FIELD.sub(lambda field: values[field[1]], line)
            for line in frame.split("\n")
            if not (fields := FIELD.findall(line)) or any(values[name] for name in fields)
        ]
        return (*earlier, last.with_text("\n".join(lines)))


class _Code:
    """`harness.code`. A model may have written it, so it only ever runs in the sandbox."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._sandbox = Sandbox(SandboxSettings(seconds=SECONDS))
        self._overrun: str | None = None  # every episode waits for it, so it gets no second chance
        weakref.finalize(self, self._sandbox.close)

    def __call__(self, text: str) -> str:
        if self._overrun:
            raise Outage("harness", self._overrun)
        try:
            outcome = self._sandbox.run(["python", "-I", "-S", "-c", _CALL], json.dumps([self._source, text]))
        except RunError as error:
            raise Outage("state", str(error)) from None
        last = str(outcome).splitlines()[-1 - bool(outcome.exit_code and outcome.output.strip())]
        if outcome.limit:
            self._overrun = f"harness.code was stopped at the limit on {outcome.limit}"
        try:
            if outcome.ok and isinstance(edited := json.loads(last), str):
                return edited
        except (ValueError, RecursionError):
            pass
        problem = f"harness.code gave {last!r:.200}; define edit(text), and return text"
        raise Outage("harness", self._overrun or problem)


def substituted(pattern: str, replacement: str, text: str) -> str:
    try:
        return regex.sub(pattern, replacement, text, timeout=SECONDS)
    except TimeoutError:
        raise Outage("harness", f"the pattern {pattern!r:.80} took over {SECONDS:g} s; simplify it") from None


def task_line(opening: Sequence[Message]) -> str:
    return next((m.text.strip().partition("\n")[0] for m in opening if m.speaker == "user"), "")
