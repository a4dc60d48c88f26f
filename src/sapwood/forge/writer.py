"""A language model that reads the original, and suggests calls and a description. Both are only data."""

import contextlib
import logging
import re
import textwrap

from sapwood.chat.endpoint import ContextTooLong
from sapwood.chat.models import ChatModel
from sapwood.core.background import BackgroundLoop
from sapwood.core.digest import derive_seed
from sapwood.core.errors import RunError
from sapwood.core.text import printable
from sapwood.forge.calls import UNPARSABLE, Finder, Found, names_in
from sapwood.forge.exam import Exam
from sapwood.forge.leaks import Print, code_print
from sapwood.forge.repository import parse
from sapwood.forge.statement import example_lines, is_description
from sapwood.forge.units import Unit

log = logging.getLogger(__name__)

MAX_FAILURES_IN_A_ROW = 5
MAX_TOKENS = 400
MAX_LINES = 60
MAX_DESCRIPTION = 2000
MAX_QUOTED_SHARE = 0.3
_CALLS = """```python
{source}```

Write 12 different calls of `{name}`, one on each line, that together reach every branch and edge case. \
Write each argument as a literal or a lambda, as in `{form}(...)`. Give only the calls, without results."""
_DESCRIPTION = """```python
{source}```

These calls show what it does:

{examples}

Describe in one paragraph what `{name}` does, for a programmer who must write it again unseen: \
what each parameter means, what is returned, the edge cases, and when it raises which error. \
Give no code, and do not say how it works inside."""


class Writer:
    def __init__(self, model: ChatModel, loop: BackgroundLoop, seed: int) -> None:
        self._model, self._loop, self._seed = model, loop, seed
        self._failures = 0

    def calls(self, unit: Unit) -> list[Found]:
        form = f"{unit.owner}(...).{unit.name}" if unit.needs_instance else unit.qualname
        reply = self._ask(unit, _CALLS, form=form)
        statements = []
        for line in reply.splitlines()[:MAX_LINES]:
            with contextlib.suppress(*UNPARSABLE):
                statements += parse(re.sub(r"^\s*(>>>|[-*]|\d+[.)])?\s*", "", line).strip("` ")).body
        finder = Finder({unit.name})
        finder.read(statements, names_in(unit.module))
        return finder.found[unit.name]

    def description(self, exam: Exam) -> str:
        """Empty if the reply is none, or gives the code away."""
        reply = self._ask(exam.unit, _DESCRIPTION, examples=example_lines(exam)).strip()
        has_code = re.search(r"```|>>>|^\s*def ", reply, re.M)
        if has_code or len(reply) > MAX_DESCRIPTION or not is_description(reply):
            return ""
        return "" if code_print(exam.unit).share_in(Print.of(reply)) > MAX_QUOTED_SHARE else printable(reply)

    def _ask(self, unit: Unit, template: str, **fields: str) -> str:
        prompt = template.format(source=textwrap.dedent(unit.source), name=unit.qualname, **fields)
        asking = self._model.ask(prompt, max_tokens=MAX_TOKENS, seed=derive_seed(self._seed, unit.id))
        try:
            reply = self._loop.submit(asking).result()
        except RunError as error:
            self._failures += not isinstance(error, ContextTooLong)
            if self._failures == MAX_FAILURES_IN_A_ROW:
                raise
            log.warning("The writer gave nothing for %s: %s.", unit.id, error)
            return ""
        self._failures = 0
        return reply
