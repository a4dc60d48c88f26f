"""The pieces of a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from sapwood.chat.template import ChatTemplate
from sapwood.proxy.grammar.limits import MAX_GRAMMAR_CHARACTERS, check_size, unenforceable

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
        rest = text
        for token, spelling in self._controls_in(text):
            before, _, rest = rest.partition(spelling)
            parts += [*map(quoted, _JSON_LEXEME.split(before)), f"<[{token}]>"]
        parts += map(quoted, _JSON_LEXEME.split(rest))
        return " ".join(filter(None, parts))

    def before_controls(self, text: str) -> str:
        """The text up to its first control token."""
        for _, spelling in self._controls_in(text):
            text, _, _ = text.partition(spelling)
        return text

    def json(self, schema: Mapping[str, Any], separators: Separators, *, lenient: bool) -> str:
        """With `lenient`, a keyword that cannot be enforced is ignored, and otherwise it is an error."""
        check_size(schema)
        # The spacing is fixed, as a model that may write any whitespace can write nothing else.
        options = {
            "whitespace_flexible": False,
            "item_separator": separators[0],
            "key_separator": separators[1],
            "lenient": lenient,
        }
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def _controls_in(self, text: str) -> list[tuple[int, str]]:
        tokens = filter(self._is_control, self._template.encode(text))
        return [(token, self._template.tokenizer.convert_ids_to_tokens(token)) for token in tokens]

    def _define(self, name: str, body: str) -> None:
        self._rules.append(f"{name}: {body}")
        self._characters += len(self._rules[-1])
        if self._characters > MAX_GRAMMAR_CHARACTERS:
            raise unenforceable(f"its grammar has over {MAX_GRAMMAR_CHARACTERS:,} characters")


def quoted(text: str) -> str:
    """The text as it is, in which nothing is a control token."""
    return json.dumps(text, ensure_ascii=False) if text else ""
