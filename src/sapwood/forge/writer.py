"""A language model that reads the original, and suggests calls and a description.

What it writes is parsed here, and runs only in the sandbox.
"""

import ast
import contextlib
import logging
import re
import textwrap
from collections.abc import Iterator

from sapwood.chat.endpoint_errors import ContextTooLong
from sapwood.chat.models import ChatModel
from sapwood.config.models import ModelSettings
from sapwood.core.background import BackgroundLoop
from sapwood.core.digest import derive_seed
from sapwood.core.errors import RunError
from sapwood.envs.options import open_model
from sapwood.forge.calls import PARSE_ERRORS, CallFinder, FoundCall, implicit_imports
from sapwood.forge.executor import SandboxExecutor
from sapwood.forge.leaks import Fingerprint, code_fingerprint
from sapwood.forge.mutants import UnitVersions
from sapwood.forge.report import UnitRejected
from sapwood.forge.repository import parse
from sapwood.forge.statement import format_examples, is_description, write_statement
from sapwood.forge.suite import TestSuite, as_tests
from sapwood.forge.units import Unit
from sapwood.runtime.models import local_helper
from sapwood.verifiers.blocks import code_blocks

log = logging.getLogger(__name__)

MAX_FAILURES_IN_A_ROW = 5
MAX_TOKENS = 400
MAX_CODE_TOKENS = 1500
REWRITE_SECONDS = 0.5  # of processor time for a call of the model's version
MAX_CALL_LINES = 60
MAX_DESCRIPTION_CHARACTERS = 2000
MAX_QUOTED_SHARE = 0.3

_PROMPT_OR_BULLET = re.compile(r"^\s*(>>>|[-*]|\d+[.)])?\s*")
_CODE = re.compile(r"```|>>>|^\s*def ", re.M)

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
    """The model that the setting `writer` names."""

    def __init__(self, model: ChatModel, loop: BackgroundLoop, seed: int) -> None:
        self._model = model
        self._loop = loop
        self._seed = seed
        self._failures_in_a_row = 0

    def suggest_calls(self, unit: Unit) -> list[FoundCall]:
        form = f"{unit.owner}(...).{unit.name}" if unit.needs_instance else unit.qualname
        reply = self._ask(unit, _CALLS, form=form)
        statements = []
        for line in reply.splitlines()[:MAX_CALL_LINES]:
            source = _PROMPT_OR_BULLET.sub("", line).strip("` ")
            with contextlib.suppress(*PARSE_ERRORS):
                statements += parse(source).body
        finder = CallFinder({unit.name})
        finder.read(statements, implicit_imports(unit.module))
        return finder.found[unit.name]

    def describe(self, suite: TestSuite, executor: SandboxExecutor) -> str:
        """Return a description, or "" if it gives the code away or is not enough to write the function."""
        reply = self._ask(suite.unit, _DESCRIPTION, examples=format_examples(suite)).strip()
        if _CODE.search(reply) or len(reply) > MAX_DESCRIPTION_CHARACTERS or not is_description(reply):
            return ""
        if code_fingerprint(suite.unit).share_in(Fingerprint.of(reply)) > MAX_QUOTED_SHARE:
            return ""
        return reply if self._can_rewrite_from(reply, suite, executor) else ""

    def _can_rewrite_from(self, description: str, suite: TestSuite, executor: SandboxExecutor) -> bool:
        # A model may describe a function wrongly, so it has to pass the tests from the statement alone.
        unit = suite.unit
        reply = self._ask(unit, _REWRITE, MAX_CODE_TOKENS, statement=write_statement(suite, description))
        try:
            body = _body_in(reply, unit.name)
            if not body:
                return False
            version = UnitVersions(unit).with_body(body)
            tests = as_tests(suite.tests)
            (result,) = executor.run_tests(unit, suite.imports, tests, [version], REWRITE_SECONDS)
        except (UnitRejected, *PARSE_ERRORS):
            return False
        return result.passed == len(suite.tests)

    def _ask(self, unit: Unit, template: str, max_tokens: int = MAX_TOKENS, **fields: str) -> str:
        """Return the model's reply. A failed request gives "", until too many fail in a row."""
        prompt = template.format(source=textwrap.dedent(unit.source), name=unit.qualname, **fields)
        request = self._model.ask(prompt, max_tokens=max_tokens, seed=derive_seed(self._seed, unit.id))
        try:
            reply = self._loop.submit(request).result()
        except RunError as error:
            if not isinstance(error, ContextTooLong):  # a long function is no sign of an outage
                self._failures_in_a_row += 1
            if self._failures_in_a_row == MAX_FAILURES_IN_A_ROW:
                raise
            log.warning("The writer gave nothing for %s: %s.", unit.id, error)
            return ""
        self._failures_in_a_row = 0
        return reply


@contextlib.contextmanager
def open_writer(settings: ModelSettings, seed: int) -> Iterator[Writer]:
    """Load the model, or check that its endpoint answers, and close it at the end."""
    model = open_model("writer", settings, local_helper)
    loop = BackgroundLoop()
    try:
        loop.submit(model.prepare()).result()
        yield Writer(model, loop, seed)
    finally:
        loop.close(model.close)


def _body_in(reply: str, name: str) -> list[ast.stmt]:
    """Return the body of the function `name` in a reply, after the imports and definitions beside it."""
    code = (code_blocks(reply) or [reply])[-1]
    tree = parse(textwrap.dedent(code))
    for function in ast.walk(tree):
        if isinstance(function, ast.FunctionDef) and function.name == name:
            beside = [node for node in tree.body if isinstance(node, _DEFINITIONS) and node is not function]
            return [*beside, *function.body]
    return []
