"""A language model that reads the original, and suggests calls and a description. Both are only data."""

import ast
import contextlib
import logging
import re
import textwrap

from sapwood.chat.endpoint import ContextTooLong
from sapwood.chat.models import ChatModel
from sapwood.core.background import BackgroundLoop
from sapwood.core.digest import derive_seed
from sapwood.core.errors import RunError
from sapwood.forge.calls import UNPARSABLE, Finder, Found, names_in
from sapwood.forge.exam import Exam, as_tests
from sapwood.forge.lab import Lab
from sapwood.forge.leaks import Print, code_print
from sapwood.forge.mutants import Versions
from sapwood.forge.report import Unfit
from sapwood.forge.repository import parse
from sapwood.forge.statement import example_lines, is_description, statement
from sapwood.forge.units import Unit
from sapwood.verifiers.blocks import code_blocks

log = logging.getLogger(__name__)

MAX_FAILURES_IN_A_ROW = 5
MAX_TOKENS, MAX_CODE_TOKENS = 400, 1500
REWRITE_SECONDS = 0.5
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
_REWRITE = "{statement}\nReply with the whole function, and any imports, in one block of code."
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.Assign)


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

    def description(self, exam: Exam, lab: Lab) -> str:
        """Empty if the reply is none, gives the code away, or is not enough to write the function from."""
        reply = self._ask(exam.unit, _DESCRIPTION, examples=example_lines(exam)).strip()
        has_code = re.search(r"```|>>>|^\s*def ", reply, re.M)
        if has_code or len(reply) > MAX_DESCRIPTION or not is_description(reply):
            return ""
        if code_print(exam.unit).share_in(Print.of(reply)) > MAX_QUOTED_SHARE:
            return ""
        return reply if self._suffices(reply, exam, lab) else ""

    def _suffices(self, description: str, exam: Exam, lab: Lab) -> bool:
        """A model may describe a function wrongly. So it has to pass the tests from the statement alone."""
        unit = exam.unit
        reply = self._ask(unit, _REWRITE, MAX_CODE_TOKENS, statement=statement(exam, description))
        with contextlib.suppress(StopIteration, Unfit, *UNPARSABLE):
            code = (code_blocks(reply) or [reply])[-1]
            tree = parse(textwrap.dedent(code))
            own = next(n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and n.name == unit.name)
            needs = [n for n in tree.body if isinstance(n, _DEFINITIONS) and n is not own]
            source = Versions(unit).with_body([*needs, *own.body])
            (verdict,) = lab.challenge(unit, exam.imports, as_tests(exam.tests), [source], REWRITE_SECONDS)
            return verdict.passed == len(exam.tests)
        return False

    def _ask(self, unit: Unit, template: str, tokens: int = MAX_TOKENS, **fields: str) -> str:
        prompt = template.format(source=textwrap.dedent(unit.source), name=unit.qualname, **fields)
        asking = self._model.ask(prompt, max_tokens=tokens, seed=derive_seed(self._seed, unit.id))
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
