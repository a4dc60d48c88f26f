"""Finds the secrets in a recipe, and hides them."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import BaseModel

from sapwood.config.algorithm_table import BARE_KEYS
from sapwood.config.algorithms import AlgorithmSettings
from sapwood.core.redaction import HIDDEN, redact_setting, remember, values_in, without
from sapwood.core.secret_spans import SecretSpan, secrets_in, secrets_in_result, unmistakable_in
from sapwood.core.secrets import (
    Secrecy,
    is_about_a_secret,
    is_placeholder,
    is_readable,
    looks_like_a_key,
    may_name_a_secret,
    secrecy,
    without_scheme,
)

Section = TypeVar("Section", bound=BaseModel)

# The marker in Sapwood's own keys. Those hold prompts, which may well mention a tag <hidden>.
HIDDEN_IN_TEXT = "<hidden secret>"
TABLES_OF_OPTIONS = ("extra_body", "options", "processor", "template_options", "variants")
_HEADERS = re.compile(r"headers?$", re.I)
_PLAIN_HEADER = re.compile(r"accept|content|cache|user.agent|host|origin|refere|title|version|language", re.I)
_VARIABLE = re.compile(r"(.*?)_?(env|env_?var|variable)", re.I)
_PROSE = re.compile(r"\n|(?<![\w-])[a-z]+ [a-z]+ [a-z]+\b(?![=-])")
_OF_A_LOGIN = re.compile(r"login|logon|account|basic|^user(pass|info)?$", re.I)
_OF_A_SERVER = re.compile(r"db|database|dsn|conn|oracle|proxy|server|broker|smtp|ftp|login", re.I)
_LOGIN = re.compile(r"(?P<user>[\w.@-]+):(?!//)(?P<value>\S+)")
_LOGIN_AT_HOST = re.compile(
    r"(?!mailto:|jdbc:)(?P<user>[\w.-]+)(?P<separator>[:/])(?!//)(?P<value>\S+)@(?!sha\d)[\w./:-]+"
)
_FEWEST_DIGITS = 4


def remember_secrets(section: BaseModel) -> None:
    """Registers the section's secrets, so that they are also hidden where an error or a tool quotes them."""
    redactor = _Redactor()
    redactor.section(section)
    remember(redactor.secrets, redactor.doubtful, redactor.variables)


def without_secrets(section: Section) -> Section:
    """The recipe, or a section of it, as it may be stored."""
    return _Redactor().section(section)


def option_without_secrets(name: str, value: Any) -> Any:
    return _Redactor().option(name, value)


class _Redactor:
    """Walks over settings. Each method returns its value with the secrets hidden, and collects them."""

    def __init__(self) -> None:
        self.secrets: set[str] = set()
        self.doubtful: set[str] = set()
        self.variables: set[str] = set()  # the environment variables that hold a secret

    def section(self, section: Section) -> Section:
        changes = {name: self._field(name, getattr(section, name)) for name in type(section).model_fields}
        for name, value in (section.model_extra or {}).items():
            hide = self._algorithm_key if isinstance(section, AlgorithmSettings) else self.option
            changes[name] = hide(name, value)
        return section.model_copy(update=changes)

    def option(self, name: str, value: Any, owner: str = "") -> Any:
        """Hides an option whose name the user chose, so the name is evidence. `owner` names its table."""
        if isinstance(value, dict):
            return self._table(name, value)
        if isinstance(value, list):
            return self._list(name, value, owner)
        if isinstance(value, int) and len(str(abs(value))) >= _FEWEST_DIGITS:
            level = secrecy(name, str(value))
            return self._hide_whole(str(value), level) if level else value
        if not isinstance(value, str):
            return value
        self._note_variable(name, value)
        places = [*_places_in(value), *_password_in(name, value)]
        self._note(value, places)
        level = max(secrecy(name, value), _secrecy_in(owner, name, value))
        if level:
            return self._hide_whole(value, level)
        return redact_setting(without(value, places))

    def _field(self, name: str, value: Any) -> Any:
        """Hides only what is unmistakably a secret, as the name of Sapwood's own key is no evidence."""
        if isinstance(value, BaseModel):
            return self.section(value)
        if isinstance(value, dict) and name in TABLES_OF_OPTIONS:
            return self._table(name, value)
        if isinstance(value, dict) and name == "algorithm":  # a stage's
            return {key: self._algorithm_key(key, inner) for key, inner in value.items()}
        if isinstance(value, dict):
            return {key: self._field(key, inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self._field(name, inner) for inner in value)
        if not isinstance(value, str):
            return value
        self._note_variable(name, value)
        places = list(unmistakable_in(value))
        self._note(value, places)
        return redact_setting(without(value, places, HIDDEN_IN_TEXT), HIDDEN_IN_TEXT)

    def _algorithm_key(self, name: str, value: Any) -> Any:
        """Any key but the built-in ones may be an option that a user's method has named."""
        return self._field(name, value) if name in BARE_KEYS else self.option(name, value)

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
        # An entry may be named by the one before it, as in a command line or a (header, value) pair.
        for index, (label, entry) in enumerate(itertools.pairwise(entries), start=1):
            if not (isinstance(label, str) and isinstance(entry, str)) or entry.startswith("-"):
                continue
            is_flag = re.fullmatch(r"--?[\w-]+", label)
            is_pair = len(entries) == 2 and may_name_a_secret(label) and looks_like_a_key(entry)
            if label in ("-u", "--user") and ":" in entry:
                user, _, password = entry.partition(":")
                hidden[index] = f"{user}:{self._hide_whole(password, Secrecy.SURE)}"
            elif is_flag or is_pair:
                level = secrecy(label, entry)
                if level:
                    hidden[index] = self._hide_whole(entry, level)
        return hidden

    def _hide_whole(self, secret: str, level: Secrecy) -> str:
        noted = self.secrets if level == Secrecy.SURE else self.doubtful
        noted.add(secret)
        if HIDDEN not in secret:  # its parts may be quoted apart, as in user:password or a list of cookies
            noted.update(filter(looks_like_a_key, re.split(r"[:;,= ]", secret)[1:]))
        return HIDDEN

    def _note(self, text: str, places: list[SecretSpan]) -> None:
        for place in places:
            noted = self.secrets if place.is_sure else self.doubtful
            noted.update(values_in(text, [place]))

    def _note_variable(self, name: str, value: str) -> None:
        match = _VARIABLE.fullmatch(name)
        if match and may_name_a_secret(match[1]):
            self.variables.add(value)


def _places_in(value: str) -> Iterator[SecretSpan]:
    """Finds the secrets in a text. In prose they are only doubtful, as the model may have to use them."""
    is_prose = bool(_PROSE.search(value))
    for place in secrets_in(value):
        yield place._replace(is_sure=False) if is_prose else place
    if is_prose:
        yield from secrets_in_result(value, has_failed=True)


def _password_in(name: str, value: str) -> Iterator[SecretSpan]:
    """Finds the password of user:password@host, Oracle's user/password@host or a login's user:password."""
    match = _LOGIN_AT_HOST.fullmatch(value)
    if match:
        is_sure = bool(_OF_A_SERVER.search(name))
        if not is_sure and match["separator"] == "/":
            return  # as in organisation/model@revision
        is_sure = is_sure or not is_readable(match["value"])
    elif _OF_A_LOGIN.search(name) and not is_about_a_secret(name.removesuffix("user")):
        match = _LOGIN.fullmatch(value)
        is_sure = True
    if match and not is_placeholder(match["value"]):
        yield SecretSpan(*match.span("value"), match["user"], is_sure)


def _secrecy_in(owner: str, name: str, value: str) -> Secrecy:
    """How secret a value is, going by its authentication scheme or by the table that it is in."""
    if is_placeholder(value) or _VARIABLE.fullmatch(name):
        return Secrecy.ORDINARY
    if without_scheme(value) != value.strip() and looks_like_a_key(value):  # as in Basic ...
        return Secrecy.SURE
    if _HEADERS.search(owner) and looks_like_a_key(value) and not _PLAIN_HEADER.search(name):
        return Secrecy.DOUBTFUL if is_readable(value) else Secrecy.SURE
    if may_name_a_secret(owner) and not is_about_a_secret(name):
        return secrecy(owner, value)
    return Secrecy.ORDINARY
