"""Taking secrets out of text, before it is stored or shown.

The secrets that are known are those of every recipe that this process has loaded, and of its environment.
A doubtful one may be a part of the task, so it is left in what the model reads and in episodes.
"""

import base64
import contextlib
import functools
import html
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TextIO
from urllib.parse import unquote

from sapwood.core.secret_spans import (
    SecretSpan,
    secrets_in_error,
    secrets_in_result,
    tells_of_refused_access,
    unmistakable_in,
)
from sapwood.core.secrets import (
    is_distinctive,
    is_placeholder,
    is_secret_variable,
    looks_like_a_key,
    without_scheme,
)

HIDDEN = "<hidden>"
SHORTEST_SECRET = 4  # a shorter one cannot be told from the text around it
_FRAGMENT = re.compile(r"[\w-]{10,}")
_ESCAPES = {"\n": "n", "\r": "r", "\t": "t"}

# Replaced whole and never changed in place, as other threads read them.
_given: frozenset[str] = frozenset()
_doubtful: frozenset[str] = frozenset()
_named_variables: frozenset[str] = frozenset()


class Remembered(NamedTuple):
    """The known secrets, in a form that can be sent to a worker process."""

    secrets: frozenset[str]
    doubtful: frozenset[str]


@dataclass(frozen=True)
class _KnownSecret:
    text: str
    anchor: str  # a part that no escaping changes, for a quick search
    anywhere: re.Pattern[str]
    in_errors: re.Pattern[str]


def remember(secrets: Iterable[str], doubtful: Iterable[str] = (), variables: Iterable[str] = ()) -> None:
    """From now on hide these, and the values of these environment variables."""
    global _given, _doubtful, _named_variables
    _given = _given.union(secrets)
    _doubtful = _doubtful.union(doubtful)
    _named_variables = _named_variables.union(variables)


def remembered() -> Remembered:
    """Return the arguments for a worker process to `remember`."""
    return Remembered(_given.union(os.environ.get(name, "") for name in _named_variables), _doubtful)


def values_in(text: str, spans: Iterable[SecretSpan]) -> Iterator[str]:
    """Yield the secrets in these spans."""
    for start, end, user, _ in spans:
        yield text[start:end]
        if user:  # a password also travels with its user, in HTTP's basic authentication
            yield _base64(unquote(f"{user}:{text[start:end]}"))


def redact(text: str, mark: str = HIDDEN) -> str:
    """Hide the known secrets in any text, except one that is a plain word or a short number."""
    return _redact(text, _known(), mark)


def redact_setting(text: str, mark: str = HIDDEN) -> str:
    """Hide the known secrets, doubtful ones too, in a value of a recipe that is to be stored."""
    return _redact(text, _known() + _compiled_forms(_doubtful), mark)


def redact_error(text: str) -> str:
    """Hide everything that may be a secret in an error or a log message: plain words and fragments too."""
    known = _known() + _compiled_forms(_doubtful)
    text = _without_words(text, known)
    text = without(text, secrets_in_error(text))
    return _without_pieces(text, known)


def redact_result(text: str, status: str, seen: Sequence[str] = ()) -> str:
    """Hide only what is surely a secret in a result that the model reads, as a change can ruin its task.

    `seen` is what the model has read or written already. Taking that out would protect nothing.
    """
    known = _known()
    is_refused = tells_of_refused_access(text)
    if is_refused or status == "tool_error":  # the words are a library's, so no task depends on them
        known += _compiled_forms(_doubtful)
    if is_refused or status != "ok":
        text = _without_pieces(_without_words(text, known), known, seen)
    else:
        text = _redact(text, known)
    spans = secrets_in_result(text, has_failed=status != "ok")
    return without(text, [span for span in spans if not _is_in(seen, text[span.start : span.end])])


def redact_values(value: Any) -> Any:
    """Apply `redact` to every text in JSON-like values."""
    return _each_text(value, functools.partial(_redact, known=_known()))


def may_hold_secret(text: str) -> bool:
    """Test quickly for a known secret, even in text that has been escaped, as in JSON."""
    return any(secret.anchor in text and secret.anywhere.search(text) for secret in _known())


def without(text: str, spans: Iterable[SecretSpan], mark: str = HIDDEN) -> str:
    """Replace these spans with `mark`. Those that overlap get one mark."""
    parts: list[str] = []
    position = 0
    for start, end, *_ in sorted(spans):
        if start >= position:
            parts += [text[position:start], mark]
        position = max(position, end)
    return "".join([*parts, text[position:]])


def redact_streams() -> None:
    """Redact all that this process prints, tracebacks too. Call it only in a process of Sapwood's own."""
    sys.stdout = _RedactingStream(sys.stdout, redact)
    sys.stderr = _RedactingStream(sys.stderr, redact_error)


class _RedactingStream:
    def __init__(self, stream: TextIO | Any, clean: Callable[[str], str]) -> None:
        self._stream = stream
        self._clean = clean

    def write(self, text: str) -> int:
        # Libraries write bytes to find out whether a stream is binary, and must get its own TypeError.
        self._stream.write(self._clean(text) if isinstance(text, str) else text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _redact(text: str, known: Iterable[_KnownSecret], mark: str = HIDDEN) -> str:
    for secret in known:
        if secret.anchor in text:
            text = secret.anywhere.sub(mark, text)
    return text


def _without_words(text: str, known: Iterable[_KnownSecret]) -> str:
    for secret in known:
        if secret.anchor in text:
            text = secret.in_errors.sub(HIDDEN, text)
    return text


def _without_pieces(text: str, known: Sequence[_KnownSecret], seen: Sequence[str] = ()) -> str:
    """Hide fragments of known secrets, as an error may cut one short."""

    def if_cut_off(match: re.Match[str]) -> str:
        is_piece = any(match[0] in secret.text for secret in known) and looks_like_a_key(match[0])
        return HIDDEN if is_piece and not _is_in(seen, match[0]) else match[0]

    return _FRAGMENT.sub(if_cut_off, text)


def _is_in(texts: Iterable[str], part: str) -> bool:
    return any(part in text for text in texts)


def _each_text(value: Any, clean: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {_each_text(key, clean): _each_text(inner, clean) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_each_text(inner, clean) for inner in value]
    return clean(value) if isinstance(value, str) else value


def _known() -> tuple[_KnownSecret, ...]:
    # The environment is read each time, as users' code may load a .env file at any moment.
    return _secrets_of(_given, _named_variables, tuple(os.environ.items()))


@functools.lru_cache(maxsize=1)
def _secrets_of(
    given: frozenset[str], named: frozenset[str], environment: tuple[tuple[str, str], ...]
) -> tuple[_KnownSecret, ...]:
    values = set(given)
    for name, value in environment:
        if name in named or (is_secret_variable(name, value) and not _is_path(value)):
            values.add(value)
        elif "://" in value or "=" in value:
            values.update(values_in(value, secrets_in_error(value)))
        else:
            values.update(values_in(value, unmistakable_in(value)))
    return _compiled_forms(frozenset(values))


@functools.lru_cache(maxsize=4)
def _compiled_forms(values: frozenset[str]) -> tuple[_KnownSecret, ...]:
    forms = {form for value in values for form in _forms_of(value)}
    # The longest go first, as one may hold another.
    return tuple(_compiled(form) for form in sorted(forms, key=lambda form: (-len(form), form)))


def _is_path(value: str) -> bool:
    # PWD has a secret's name. Unlike `Path.exists`, this takes a value of any length.
    return os.access(value, os.F_OK)


def _forms_of(value: str) -> list[str]:
    """Return a secret as it may appear: plain, URL-decoded, in base64, or as the password within it."""
    secret = without_scheme(value)
    forms = [secret, unquote(secret)]
    if is_distinctive(secret):
        forms.append(_base64(secret))
    if value.lower().startswith("basic "):
        with contextlib.suppress(ValueError):
            forms.append(base64.b64decode(secret).decode().partition(":")[2])
    return [form for form in forms if len(form) >= SHORTEST_SECRET and not is_placeholder(form)]


def _base64(text: str) -> str:
    return base64.b64encode(text.encode(errors="replace")).decode().rstrip("=")


@functools.cache
def _compiled(secret: str) -> _KnownSecret:
    anchor = max(re.findall(r"[A-Za-z0-9]*", secret), key=len)
    spelt = "".join(map(_spellings, secret))
    if is_distinctive(secret):
        return _KnownSecret(secret, anchor, re.compile(spelt), re.compile(spelt))
    # A plain word is hidden only where it stands as a password, or in an error as a whole word.
    as_password = re.compile(rf"(?<=:){spelt}(?=@)|(?<=[Pp]assword=){spelt}\b")
    return _KnownSecret(secret, anchor, as_password, re.compile(rf"(?<![^\W_]){spelt}(?![^\W_])"))


def _spellings(character: str) -> str:
    """Return a pattern for it as it is, and as JSON, `repr`, a URL, HTML or a shell escape it, even twice."""
    if character.isascii() and character.isalnum():
        return character
    data = character.encode(errors="replace")
    units = character.encode("utf-16-be", "replace").hex(" ", 2).split()
    escaped = [
        "".join(f"%(?:25)?{byte:02x}" for byte in data),
        "".join(rf"\\{{1,8}}u{unit}" for unit in units),
        "".join(rf"\\{{1,8}}x{byte:02x}" for byte in data),
        f"&#(?:{ord(character)}|x{ord(character):x});",
        re.escape(html.escape(character)),
    ]
    if character in _ESCAPES:
        escaped.append(rf"\\{{1,8}}{_ESCAPES[character]}")
    if character == " ":
        escaped.append(r"\+")
    if character == "'":
        escaped.append("'\"'\"'")
    return rf"(?i:{'|'.join(escaped)}|\\{{0,8}}{re.escape(character)})"
