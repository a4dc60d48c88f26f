"""Reads passages, in the forms that files give them."""

from collections.abc import Mapping
from typing import Any

from sapwood.envs.files.columns import decoded, first_value
from sapwood.envs.files.rows import plain_name

NAMES = (
    "context",
    "passage",
    "passages",
    "contexts",
    "paragraph",
    "paragraphs",
    "ctxs",
    "document",
    "documents",
)
_TEXTS = (
    "text",
    "sentences",
    "paragraph_text",
    "passage_text",
    "evidence_text",
    "contents",
    "content",
    "contexts",
    "page_content",
    "passage",
    "paragraph",
    "body",
    "snippet",
)
_TITLES = ("title", "wikipedia_title", "name")


def passages_in(value: Any) -> list[str] | None:
    """The passages in a value, each as "title: text" if it has a title, or None for anything else."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, Mapping):
        return _in_columns(value)
    if not isinstance(value, list | tuple):
        return None
    passages = [_passage(entry) for entry in value]
    return None if None in passages else list(filter(None, passages))


def out_of_cell(value: Any) -> Any:
    """A table's cell may hold a list of passages that was written as text."""
    parsed = decoded(value)
    return parsed if passages_in(parsed) else value


def _in_columns(value: Mapping[Any, Any]) -> list[str] | None:
    """One passage, or a list of titles beside a list of texts, as Hugging Face stores a list of objects."""
    title, text = _fields(value)
    if not isinstance(text, list) or isinstance(title, str):
        return passages_in([value])
    if title is None:
        return passages_in(text)
    if not isinstance(title, list) or len(title) != len(text):
        return None
    return passages_in(list(zip(title, text, strict=True)))


def _passage(entry: Any) -> str | None:
    if isinstance(entry, str):
        return entry
    if isinstance(entry, Mapping):
        title, text = _fields(entry)
    elif isinstance(entry, list | tuple) and len(entry) == 2:
        title, text = entry
    else:
        return None
    if isinstance(text, list) and all(isinstance(sentence, str) for sentence in text):
        text = _joined(text)
    if not isinstance(text, str):
        return None
    return f"{title}: {text}" if title else text


def _fields(entry: Mapping[Any, Any]) -> tuple[Any, Any]:
    fields = {plain_name(str(name)): value for name, value in entry.items() if value is not None}
    return first_value(fields, _TITLES), first_value(fields, _TEXTS)


def _joined(sentences: list[str]) -> str:
    """Join sentences with one space between them."""
    # HotpotQA's sentences bring their own spaces, and those of 2WikiMultihopQA do not.
    spaced = (text if text[:1].isspace() else f" {text}" for text in sentences[1:])
    return "".join([*sentences[:1], *spaced])
