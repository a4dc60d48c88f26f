"""Finding a recipe's secrets, and hiding them."""

import re
from collections.abc import Iterable
from typing import Any, TypeVar

from pydantic import BaseModel

from sapwood.core.redaction import HIDDEN, redact, remember, values_in, without
from sapwood.core.secrets import (
    Found,
    is_about_a_secret,
    is_placeholder,
    is_secret,
    looks_like_a_key,
    looks_random,
    secrets_in,
    unmistakable_in,
    without_scheme,
)

Section = TypeVar("Section", bound=BaseModel)

# In a key of Sapwood's own. Those hold prompts, which may well speak of a tag <hidden>.
HIDDEN_IN_TEXT = "<hidden secret>"
TABLES_OF_OPTIONS = ("options", "processor", "template_options", "variants")
_HEADERS = re.compile(r"headers?$", re.I)
_PLAIN_HEADER = re.compile(r"accept|content|cache|user.agent|host|origin|refere|title|version|language", re.I)
_VARIABLE = re.compile(r"(.*?)_?(env|env_?var|variable)", re.I)
_FEWEST_DIGITS = 4


def remember_secrets(section: BaseModel) -> None:
    """So that they are also hidden wherever an error or a tool quotes them."""
    finder = _Finder()
    finder.section(section)
    remember(finder.secrets, finder.variables)


def without_secrets(section: Section) -> Section:
    """The recipe, or a section of it, as it may be stored."""
    return _Finder().section(section)


def option_without_secrets(name: str, value: Any) -> Any:
    return _Finder().option(name, value)


class _Finder:
    """Each method gives its value without secrets, and notes them."""

    def __init__(self) -> None:
        self.secrets: set[str] = set()
        self.variables: set[str] = set()  # that hold a secret

    def section(self, section: Section) -> Section:
        changes = {name: self._field(name, getattr(section, name)) for name in type(section).model_fields}
        for name, value in (section.model_extra or {}).items():
            changes[name] = self.option(name, value)
        return section.model_copy(update=changes)

    def option(self, name: str, value: Any, owner: str = "") -> Any:
        """The user chose its name, so that is evidence. `owner` is the name of the table that it is in."""
        if isinstance(value, dict):
            return self._table(name, value)
        if isinstance(value, list):
            return self._list(name, value, owner)
        if isinstance(value, int) and len(str(abs(value))) >= _FEWEST_DIGITS:
            return self._whole(str(value)) if is_secret(name, str(value)) else value
        if not isinstance(value, str):
            return value
        self._note_variable(name, value)
        places = list(secrets_in(value))
        self.secrets.update(values_in(value, places))
        if is_secret(name, value) or looks_random(value) or _is_secret_in(owner, name, value):
            return self._whole(value)
        return redact(without(value, places))

    def _field(self, name: str, value: Any) -> Any:
        if isinstance(value, BaseModel):
            return self.section(value)
        if isinstance(value, dict) and name in TABLES_OF_OPTIONS:
            return self._table(name, value)
        if isinstance(value, dict):
            return {key: self._field(key, inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self._field(name, inner) for inner in value)
        if not isinstance(value, str):
            return value
        self._note_variable(name, value)
        return self._text(value, unmistakable_in(value))

    def _table(self, name: str, table: dict[str, Any]) -> dict[str, Any]:
        # Kubernetes and others write a variable or a header as {name, value}.
        label = str(table.get("name", table.get("key", "value")))
        hidden = {}
        for key, inner in table.items():
            if key in ("name", "key") and "value" in table:
                hidden[key] = inner
            else:
                hidden[key] = self.option(label if key == "value" else key, inner, name)
        return hidden

    def _list(self, name: str, entries: list[Any], owner: str) -> list[Any]:
        hidden = [self.option(name, entry, owner) for entry in entries]
        for index in range(1, len(entries)):
            label, entry = entries[index - 1], entries[index]
            if not (isinstance(label, str) and isinstance(entry, str)) or entry.startswith("-"):
                continue
            is_flag = re.fullmatch(r"--?[\w-]+", label)
            is_pair = len(entries) == 2 and looks_like_a_key(entry)
            if label in ("-u", "--user") and ":" in entry:
                user, _, password = entry.partition(":")
                hidden[index] = f"{user}:{self._whole(password)}"
            elif (is_flag or is_pair) and is_secret(label, entry):
                hidden[index] = self._whole(entry)
        return hidden

    def _whole(self, secret: str) -> str:
        self.secrets.add(secret)
        if HIDDEN not in secret:  # its parts may be quoted apart, as in user:password or a list of cookies
            self.secrets.update(filter(looks_like_a_key, re.split(r"[:;,= ]", secret)[1:]))
        return HIDDEN

    def _text(self, text: str, found: Iterable[Found]) -> str:
        places = list(found)
        self.secrets.update(values_in(text, places))
        return redact(without(text, places, HIDDEN_IN_TEXT), HIDDEN_IN_TEXT)

    def _note_variable(self, name: str, value: str) -> None:
        match = _VARIABLE.fullmatch(name)
        if match and (match[1] == "key" or is_secret(match[1], value)):
            self.variables.add(value)


def _is_secret_in(owner: str, name: str, value: str) -> bool:
    if is_placeholder(value) or _VARIABLE.fullmatch(name):
        return False
    if without_scheme(value) != value.strip() and looks_like_a_key(value):  # as in Basic ...
        return True
    if _HEADERS.search(owner):
        return looks_like_a_key(value) and not _PLAIN_HEADER.search(name)
    return is_secret(owner, value) and not is_about_a_secret(name)
