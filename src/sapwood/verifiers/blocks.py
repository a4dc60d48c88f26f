"""Finding a code block or a JSON object in a model's reply."""

import json
import re
from typing import Any


class NoJsonObject(ValueError):
    """A reply holds no JSON object that can be read. The message is a sentence to show to the model."""


def code_blocks(reply: str, *, header: str = r"\w*\n", allow_unclosed: bool = False) -> list[str]:
    """Return the contents of each fenced code block, in order.

    `header` is a pattern for what stands between the opening fence and the code: by default, a language
    name and a line break. With `allow_unclosed`, a block may run to the end of a reply that was cut short.
    """
    end = r"(?:```|\Z)" if allow_unclosed else "```"
    return re.findall(rf"```{header}(.*?){end}", reply, re.S)


def unfenced(reply: str) -> str:
    """Return the first code block, even if it is cut short or on one line, or else the whole reply."""
    blocks = code_blocks(reply, header=r"(?:\w*[ \t]*\n)?", allow_unclosed=True)
    code = blocks[0] if blocks else reply
    return code.strip()


def json_object(reply: str, *, lenient: bool = False) -> dict[str, Any]:
    """Return the JSON object that starts at the reply's first brace, or raise `NoJsonObject`.

    A `lenient` reading skips braces that no quoted key follows, such as those of `{name}` in prose, and
    allows line breaks within strings, which a model leaves there when it writes code.
    """
    start = re.search(r'\{\s*"' if lenient else r"\{", reply)
    if not start:
        raise NoJsonObject("The reply holds no JSON object.")
    try:
        value, _ = json.JSONDecoder(strict=not lenient).raw_decode(reply, start.start())
    except (ValueError, RecursionError) as error:
        raise NoJsonObject(f"The reply is not valid JSON: {error}.") from None
    return value
