"""The pieces of a grammar in llguidance's dialect of Lark."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from sapwood.chat.template import ChatTemplate
from sapwood.proxy.requests import MAX_ERROR_CHARACTERS, ApiError

MAX_GRAMMAR_CHARACTERS = 500_000  # no other request is served while one is written and compiled

Separators = tuple[str, str]  # after an item, and after a key
SPACED = (", ", ": ")
COMPACT = (",", ":")

# The lexer takes the longest match and never goes back. A call that begins as JSON does must therefore be cut
# where JSON is, or it would shut out the JSON of a reply.
_JSON_LEXEME = re.compile(r'("[^"]*"|[{}]|[:,] )')


class LarkWriter:
    """Collects the rules of one grammar. `is_control` tells the tokens that no text in a grammar matches."""

    def __init__(self, template: ChatTemplate, is_control: Callable[[int], bool]) -> None:
        self._template = template
        self._is_control = is_control
        self._rules: list[str] = []
        self._characters = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, body: str, attribute: str = "") -> str:
        """Add a rule, and return its name."""
        name = f"rule_{len(self._rules)}"
        self._define(name + attribute, body)
        return name

    def terminal(self, body: str) -> str:
        """Add a rule that the lexer matches in one piece, and return its name."""
        name = f"TERMINAL_{len(self._rules)}"
        self._define(name, body)
        return name

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(options))

    def literal(self, text: str) -> str:
        """The text as a template writes it, with its control tokens."""
        parts = []
        for are_controls, ids in itertools.groupby(self._template.encode(text), self._is_control):
            if are_controls:
                parts += [f"<[{token}]>" for token in ids]
            else:
                lexemes = _JSON_LEXEME.split(self._template.decode(list(ids)))
                parts += map(quoted, filter(None, lexemes))
        return " ".join(parts)

    def before_controls(self, text: str) -> str:
        """The text up to its first control token."""
        ids = itertools.takewhile(lambda token: not self._is_control(token), self._template.encode(text))
        return self._template.decode(list(ids))

    def json(self, schema: Mapping[str, Any], separators: Separators, *, lenient: bool) -> str:
        """With `lenient`, a keyword that cannot be enforced is ignored, and otherwise it is an error."""
        # The spacing is fixed, as a model that may write any whitespace can write nothing else.
        options = {
            "whitespace_flexible": False,
            "item_separator": separators[0],
            "key_separator": separators[1],
            "lenient": lenient,
        }
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def _define(self, name: str, body: str) -> None:
        self._rules.append(f"{name}: {body}")
        self._characters += len(self._rules[-1])
        if self._characters > MAX_GRAMMAR_CHARACTERS:
            raise unenforceable(f"its grammar has over {MAX_GRAMMAR_CHARACTERS:,} characters")


def unenforceable(cause: str) -> ApiError:
    problem = f"The schema of the reply or of a tool cannot be enforced, so simplify it: {cause}"
    return ApiError(400, "invalid_json_schema", f"{problem[:MAX_ERROR_CHARACTERS]}.")


def quoted(text: str) -> str:
    """The text as it is, in which nothing is a control token."""
    return json.dumps(text, ensure_ascii=False) if text else ""
