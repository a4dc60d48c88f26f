"""A tokenizer's control tokens, and how text that merely spells one is kept from becoming it."""

import re
from collections.abc import Collection, Iterable
from typing import Any

# A Unicode noncharacter, set inside a control token's spelling so that the spelling stays text.
BREAK = "\ufdd0"

_BRACKETED = re.compile(r"<.+>|\[.*[A-Za-z].*\]")
# Gemma's vocabulary has these as added tokens, and they are the ordinary way to encode a web page.
_HTML = re.compile(
    r"</?(a|b|blockquote|body|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|s|span|strong|sub|sup"
    r"|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)
_WORDS = re.compile(r"[\w\s]*")


class ControlTokens:
    """The special tokens, and the `tags`, which are added tokens such as Qwen3's <tool_call>."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        added = tokenizer.added_tokens_decoder
        self.special_ids = {index for index, token in added.items() if token.special}
        special = {added[index].content for index in self.special_ids}
        others = {token.content for token in added.values()} - special
        self.tags = frozenset(text for text in others if _is_tag(text, template))
        spellings = [text for text in special | self.tags if len(text) > 1]
        self._unescaped = _any_of(spellings)
        self._escaped = _any_of(map(_with_break, spellings))

    def escape(self, text: str, keep: Collection[str] = ()) -> str:
        """The text with a break in each control token that is not in `keep`."""
        return self._unescaped.sub(
            lambda match: match[0] if match[0] in keep else _with_break(match[0]), text
        )

    def tail(self, text: str, keep: Collection[str]) -> str:
        """The text after its last control token that is not in `keep`."""
        ends = [match.end() for match in self._unescaped.finditer(text) if match[0] not in keep]
        return text[max(ends, default=0) :]

    def split(self, text: str) -> list[str]:
        """Split a text so that every second piece is an escaped control token."""
        return self._escaped.split(text)


def _is_tag(text: str, template: str) -> bool:
    """Whether an added token is markup. The others are vocabulary, such as words or runs of spaces."""
    if len(text) < 2 or _WORDS.fullmatch(text):
        return False
    # A template may put a tag together from parts, or leave it to the model alone.
    return text in template or bool(_BRACKETED.fullmatch(text.strip()) and not _HTML.fullmatch(text))


def _with_break(text: str) -> str:
    return text[0] + BREAK + text[1:]


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(spellings, key=len, reverse=True)
    alternatives = "|".join(map(re.escape, longest_first)) or "(?!)"  # which never matches
    return re.compile(f"({alternatives})")
