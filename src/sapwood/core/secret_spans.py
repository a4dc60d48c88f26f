"""Finding secrets within a text, by their shape and by what stands around them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from sapwood.core.secrets import (
    MARKUP,
    SCHEME,
    Secrecy,
    is_placeholder,
    is_readable,
    looks_like_a_key,
    looks_random,
    may_name_a_secret,
    names_a_credential,
    secrecy,
)

# Keys in the shapes that well-known services issue.
_ISSUED = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----[^-]{20,10000}(?:-----END [A-Z ]+-----)?"
    r"|\b(?:(?:AKIA|ASIA)[0-9A-Z]{16}\b|AIza[\w-]{35}"
    r"|(?:gh[pousr]|github_pat|hf|gsk|[sr]k_live|[sr]k_test)_\w{0,40}[A-Za-z0-9]{20}\w*"
    r"|(?:sk|xox[abp]|xai|glpat|tvly|pplx|nvapi)-[\w-]{0,60}[A-Za-z0-9]{20}[\w-]*"
    r"|(?<!-)(?:sk-|ghp_|xox[abp]-)(?=[\w-]{0,60}[A-Z\d])[\w-]{12,})"
)
_JWT = re.compile(r"\beyJ[\w-]{8,2000}\.eyJ[\w-]{8,8000}\.[\w-]{8,}")
# The password may hold an unescaped @ or /. A port and a path before an @ are none.
_URL_PASSWORD = re.compile(
    r"://(?P<user>[^\s:/?#\[]{0,200}):(?!\d*[/?])"
    r"(?P<value>(?:(?!://)[^\s\"']){1,1000}?)@(?![^\s?,;:\"']{0,200}@)"
)
_URL_TOKEN = re.compile(r"://(?P<value>[\w%~-]{16,1000})(?::(?:x-oauth-basic)?)?@")
_WEBHOOK = re.compile(
    r"(?:hooks\.slack\.com/services/|/api/webhooks/|api\.telegram\.org/bot)(?P<value>[\w/:-]{16,})"
)
_URL = re.compile(r"://[^\s\"']+")
# user:password@host:port without a scheme, as in a database's connection string.
_BARE_PASSWORD = re.compile(
    r"(?<![^\s\"'=])(?:jdbc:oracle:\w+:)?(?P<user>\w{1,64})[:/](?P<value>[^\s\"'/@]{1,200})"
    r"@(?!sha\d)(?:tcp\(|(?://)?[\w.-]+:\d+)"
)
_NAME = r"(?<![\w-])(?P<name>[\w-]{2,64}+)"
# It spans few of = and :, as each of them starts another search.
_BARE = r"[=:]{0,4}+(?:[^\s\"'`&;,)\]}\\=:]{1,4000}+[=:]{0,4}+){1,6}"
# In order: name="value" or "name": "value", then name={value}; then name=value, then --name value.
_NAMED = (
    re.compile(
        rf"{_NAME}(?:\\?[\"'])? ?[=:] ?b?\\?(?P<quote>[\"'])"
        rf"(?:{SCHEME})?(?P<value>[^\n]{{1,4000}}?)\\?(?P=quote)"
    ),
    re.compile(rf"{_NAME}=\{{(?P<value>[^}}\n]{{1,200}})\}};"),
    re.compile(rf"{_NAME}=(?!self\.|os\.)(?=(?:{SCHEME})?(?P<value>{_BARE}))"),
    re.compile(rf"(?<![\w-])(?P<name>--[\w-]{{2,64}}+)(?: +|[\"'], [\"'])(?=[\"']?(?!-)(?P<value>{_BARE}))"),
)
# Prose has these forms too, as in "Wrong password: try again".
_LOOSELY_NAMED = (
    re.compile(rf"{_NAME}: ?(?=[\"']?(?:{SCHEME})?(?P<value>{_BARE}))"),
    re.compile(rf"\b(?P<name>Bearer) (?P<value>{_BARE})"),
)
_IN_A_SENTENCE = re.compile(
    rf"(?i:api[ _-]?key|(?:access|auth|api) token|password)(?: provided| is)?:? [\"']?(?P<value>{_BARE})"
)
_LOGIN = re.compile(r"(?:^|\s)(?:-u|--user)[ =][\"']?(?P<user>[^\s:]{1,200}):(?P<value>[^\s\"']{1,1000})")
_PARAMETER = re.compile(rf"[?&](?P<name>[\w-]{{2,64}}+)=(?P<value>{_BARE})")
_FAILURE = re.compile(
    r"error|exception|traceback|fail|denied|refused|rejected|unauthori[sz]ed|forbidden|invalid|incorrect"
    r"|timed out|timeout|exceeded|unable to|could ?n[o']t|can ?n?[o']t|non-zero|\b40[13]\b",
    re.I,
)
_CONNECTION = re.compile(
    r"\b(?:host|server|dbname|dsn|connect(?:ion|ing)?|headers?|40[13]|unauthori[sz]ed|authenticat\w+)\b", re.I
)
_ACCESS = re.compile(r"://|\b(?:url|api.?key|credentials?|login|auth)\b", re.I)
_HEADLINE = 200  # characters at the start of a result, in which it may say that it is an error


class SecretSpan(NamedTuple):
    """The place of a secret in a text."""

    start: int
    end: int
    user: str = ""  # whose password it is
    is_sure: bool = True


def unmistakable_in(text: str) -> Iterator[SecretSpan]:
    """Find the passwords of URLs, and keys in the shapes that well-known services issue."""
    yield from _issued_in(text)
    yield from (SecretSpan(*match.span()) for match in _JWT.finditer(text))
    yield from _values_of(_URL_PASSWORD, text)


def secrets_in(text: str) -> Iterator[SecretSpan]:
    """Also find those in query strings, connection strings, headers, command lines and printed tables."""
    yield from unmistakable_in(text)
    yield from _logins_in(text)
    yield from _random_parts_of_urls(text)
    yield from (found for _, found in _named_in(text))


def secrets_in_error(text: str) -> Iterator[SecretSpan]:
    """Find the secrets in an error that only people read. In doubt, a value counts as one."""
    yield from (found for found in secrets_in(text) if found.is_sure)
    yield from (found for name, found in _named_in(text) if name.startswith("--") or name.isupper())
    yield from (found for _, found in _parameters_in(text))
    yield from _in_sentences(text)


def secrets_in_result(text: str, *, has_failed: bool) -> Iterator[SecretSpan]:
    """Find what is surely a secret in a result that the model reads.

    A task may well show a made-up password or hand out a token, so those count only in an error.
    """
    yield from _issued_in(text)
    if "://" in text:
        for found in _values_of(_URL_PASSWORD, text):
            password = text[found.start : found.end]
            if not is_placeholder(password) and password != found.user:
                yield found
    for name, found in _parameters_in(text):
        if names_a_credential(name) and not is_readable(text[found.start : found.end]):
            yield found
    has_failed = has_failed or bool(_FAILURE.search(text, 0, _HEADLINE))
    for line in re.finditer(r".+", text):
        if has_failed or _FAILURE.search(line[0]):
            for found in _in_line_of_error(line[0]):
                yield found._replace(start=line.start() + found.start, end=line.start() + found.end)


def tells_of_refused_access(text: str) -> bool:
    """Return whether a result opens like a failed connection or login, which may quote credentials."""
    headline = text[:_HEADLINE]
    return bool(_FAILURE.search(headline) and (_CONNECTION.search(headline) or _ACCESS.search(headline)))


def _in_line_of_error(line: str) -> Iterator[SecretSpan]:
    is_of_a_connection = bool(_CONNECTION.search(line))
    yield from (SecretSpan(*match.span()) for match in _JWT.finditer(line))
    yield from _logins_in(line)
    yield from (found for _, found in _parameters_in(line) if found.is_sure or is_of_a_connection)
    for name, found in _named_in(line):
        is_a_key = names_a_credential(name) and looks_like_a_key(line[found.start : found.end])
        if found.is_sure and (is_a_key or is_of_a_connection or name.startswith("--")):
            yield found
    for found in _in_sentences(line):
        if is_of_a_connection or "password" not in line.lower():
            yield found
    if is_of_a_connection:
        yield from _random_parts_of_urls(line)


def _issued_in(text: str) -> Iterator[SecretSpan]:
    yield from (SecretSpan(*match.span()) for match in _ISSUED.finditer(text))
    yield from _values_of(_URL_TOKEN, text)
    yield from _values_of(_WEBHOOK, text)


def _logins_in(text: str) -> Iterator[SecretSpan]:
    yield from _values_of(_BARE_PASSWORD, text)
    yield from _values_of(_LOGIN, text)


def _random_parts_of_urls(text: str) -> Iterator[SecretSpan]:
    for url in _URL.finditer(text):
        for part in re.finditer(r"[\w-]+", url[0]):
            if looks_random(part[0]):
                yield SecretSpan(url.start() + part.start(), url.start() + part.end())


def _named_in(text: str) -> Iterator[tuple[str, SecretSpan]]:
    for pattern in (*_NAMED, *_LOOSELY_NAMED):
        for match in pattern.finditer(text):
            if pattern not in _LOOSELY_NAMED or looks_like_a_key(match["value"].rstrip(".")):
                yield from _if_secret(match)


def _parameters_in(text: str) -> Iterator[tuple[str, SecretSpan]]:
    for match in _PARAMETER.finditer(text):
        yield from _if_secret(match)


def _if_secret(match: re.Match[str]) -> Iterator[tuple[str, SecretSpan]]:
    name = match["name"]
    start = match.start("value")
    value = match["value"].rstrip(".")  # which ends the sentence
    if value.startswith(("<", "{", "[", "...")) or not may_name_a_secret(name):
        return
    level = secrecy(name, value)
    if level > Secrecy.ORDINARY:
        yield name, SecretSpan(start, start + len(value), is_sure=level == Secrecy.SURE)


def _in_sentences(text: str) -> Iterator[SecretSpan]:
    for match in _IN_A_SENTENCE.finditer(text):
        value = match["value"].rstrip(".:")
        if looks_like_a_key(value) and not is_placeholder(value):
            yield SecretSpan(match.start("value"), match.start("value") + len(value))


def _values_of(pattern: re.Pattern[str], text: str) -> Iterator[SecretSpan]:
    for match in pattern.finditer(text):
        if not MARKUP.fullmatch(match["value"]):
            yield SecretSpan(*match.span("value"), match.groupdict().get("user", ""))
