"""Telling a secret from an ordinary value: by its name, by its shape, and by its place in a text."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_PASSWORD = re.compile(r"(password|passwd|passphrase|passcode)s?$|^(pass|pwd|pw|pin)$")
_CREDENTIAL = re.compile(
    r"(secret|credential|cookie|(api|access|auth|secret|private|app)(key|token))s?$"
    r"|^(creds?|auth|authorization|authentication|bearer|jwt)$"
)
# These name a secret only if the value looks like one.
_AMBIGUOUS = _words("key keys pat token tokens sig signature appid sessionid license licence webhook dsn")
# Before `key`, these leave no doubt.
_OF_A_SECRET_KEY = _words(
    "access account admin api app auth client consumer encryption license master private secret service "
    "session signing ssh subscription "
    "anthropic aws azure bing brave cohere deepseek exa gemini github google groq hf huggingface mistral "
    "openai openrouter serpapi serper stripe tavily together wandb"
)
# Before `key`, `token` or `pass`, these name a part of the data, of a vocabulary or of a procedure.
_OF_THE_DATA = _words(
    "action answer begin bos cache cls col column context data dict end eos eot field foreign group id image "
    "index input join label lookup mask max message messages metric min next num obs observation output pad "
    "partition primary prompt public query question reference response result reward row score sep separator "
    "solution sort special split start state stop target task text think unk "
    "all first forward last must per second single"
)
# As its last word, these make a name say something about a secret, as in `token_file`.
_ABOUT = _words(
    "budget class col column count dir endpoint env field file folder format hint host id ids kind "
    "len length limit method mode model name names path pattern policy prefix prompt provider regex scheme "
    "size sock source template type uri url user username var variable"
)
_PLACEHOLDERS = _words(
    "auto basic bearer default disabled dummy empty example false key nil none null oauth optional password "
    "placeholder required secret test token true unset unused"
)
_MARKUP = re.compile(r"<.*>|\[[A-Za-z_ ]*\]|\{+[\w. ]*\}+|\$\{.*\}|\$[A-Z_]+|%\(?\w*\)?s|\W*|[xX]+", re.S)
_IDENTIFIER = re.compile(
    r"_*[A-Za-z][a-z]{0,14}(?:[_. ][A-Za-z][a-z]{0,14}|[A-Z][a-z]{2,14}|I[dD])*_?\d{0,2}"
)
_WORD = re.compile(r"[A-Za-z][a-z]{0,13}|[A-Z]{1,13}|[\d.]{1,11}")
_SCHEME = r"(?i:bearer|basic|token|bot|apikey|api-key) +"

_ISSUED = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----[^-]{20,10000}(?:-----END [A-Z ]+-----)?"
    r"|\b(?:(?:AKIA|ASIA)[0-9A-Z]{16}\b|AIza[\w-]{35}|eyJ[\w-]{8,2000}\.eyJ[\w-]{8,8000}\.[\w-]{8,}"
    r"|(?:gh[pousr]|github_pat|hf|gsk|[sr]k_live|[sr]k_test)_\w{0,40}[A-Za-z0-9]{20}\w*"
    r"|(?:sk|xox[abp]|xai|glpat|tvly|pplx|nvapi)-[\w-]{0,60}[A-Za-z0-9]{20}[\w-]*"
    r"|(?<!-)(?:sk-|ghp_|xox[abp]-)(?=[\w-]{0,60}[A-Z\d])[\w-]{12,})"
)
# The password may hold an unescaped @ or /. A port and a path before an @ are none.
_URL_PASSWORD = re.compile(
    r"://(?P<user>[^\s:/?#\[]{0,200}):(?!\d*[/?])(?P<value>[^\s\"']{1,1000}?)@(?![^\s?,;:\"']{0,200}@)"
)
_URL_TOKEN = re.compile(r"://(?P<value>[\w%~-]{16,1000})(?::(?:x-oauth-basic)?)?@")
_WEBHOOK = re.compile(
    r"(?:hooks\.slack\.com/services/|/api/webhooks/|api\.telegram\.org/bot)(?P<value>[\w/:-]{16,})"
)
_URL = re.compile(r"://[^\s\"']+")
_BARE_PASSWORD = re.compile(
    r"(?<![^\s\"'=])(?P<user>\w{1,64}):(?P<value>[^\s\"'/@]{1,200})@(?:tcp\(|[\w.-]+:\d+)"
)
_NAME = r"(?<![\w-])(?P<name>[\w-]{2,64}+)"
_BARE = r"[^\s\"'`&;,)\]}\\]{1,4000}"
_NAMED = (
    re.compile(
        rf"{_NAME}(?:\\?[\"'])? ?[=:] ?b?\\?(?P<quote>[\"'])"
        rf"(?:{_SCHEME})?(?P<value>[^\n]{{1,4000}}?)\\?(?P=quote)"
    ),
    re.compile(rf"{_NAME}=\{{(?P<value>[^}}\n]{{1,200}})\}};"),
    re.compile(rf"{_NAME}=(?!self\.|os\.)(?=(?:{_SCHEME})?(?P<value>{_BARE}))"),
    re.compile(rf"(?<![\w-])(?P<name>--[\w-]{{2,64}}+)(?: +|[\"'], [\"'])(?=[\"']?(?!-)(?P<value>{_BARE}))"),
)
# Prose has these forms too, as in "Wrong password: try again".
_LOOSELY_NAMED = (
    re.compile(rf"{_NAME}: ?(?=[\"']?(?:{_SCHEME})?(?P<value>{_BARE}))"),
    re.compile(rf"\b(?P<name>Bearer) (?P<value>{_BARE})"),
)
_IN_A_SENTENCE = re.compile(
    rf"(?i:api[ _-]?key|(?:access|auth|api) token|password)(?: provided| is)?:? [\"']?(?P<value>{_BARE})"
)
_LOGIN = re.compile(r"(?:^|\s)(?:-u|--user)[ =][\"']?(?P<user>[^\s:]{1,200}):(?P<value>[^\s\"']{1,1000})")


class Found(NamedTuple):
    start: int
    end: int
    user: str = ""  # whose password it is


def is_secret(name: str, value: str) -> bool:
    """Whether the whole `value` of an option, a variable, a header or a parameter is a secret."""
    words = _words_of(name)
    if not words or is_placeholder(value) or is_about_a_secret(name):
        return False
    last = words[-1]
    before = words[-2] if len(words) > 1 else ""
    if before in _OF_THE_DATA and (last in _AMBIGUOUS or last == "pass"):
        return False
    if _PASSWORD.search(last) or _CREDENTIAL.search(last):
        return True
    if last in ("key", "keys") and before in _OF_A_SECRET_KEY:
        return True
    if last == "token" or "password" in words or "passwd" in words:
        return True
    if last == "dsn" and "://" in value:
        return False  # only its password is
    if any(_PASSWORD.search(word) or _CREDENTIAL.search(word) or word in _AMBIGUOUS for word in words):
        return looks_like_a_key(value)
    return False


def is_about_a_secret(name: str) -> bool:
    """As are `token_file`, and `user` in a table of credentials."""
    return not _ABOUT.isdisjoint(_words_of(name)[-1:])


def is_placeholder(value: str) -> bool:
    return value.lower() in _PLACEHOLDERS or bool(_MARKUP.fullmatch(value))


def looks_like_a_key(value: str) -> bool:
    """As opposed to the name of a column, a number, a path or a sentence."""
    value = without_scheme(value)
    if (
        not is_distinctive(value)
        or not value.isascii()
        or re.search(r"\s|^[/~.]|^[xX]-|^\w+://[^/]*/?$", value)
    ):
        return False
    return not _IDENTIFIER.fullmatch(value)


def looks_random(value: str) -> bool:
    """Whether it is a key under any name: long, and a jumble of capitals, small letters and digits."""
    if not re.fullmatch(r"[\w+=-]{20,200}", value, re.ASCII):
        return False
    longest = max(re.findall(r"[A-Za-z0-9]*", value), key=len)
    kinds = [(letter.isdigit(), letter.isupper()) for letter in longest]
    changes = sum(first != second for first, second in itertools.pairwise(kinds))
    return len(longest) >= 20 and len(set(kinds)) == 3 and changes > 0.45 * len(longest)


def is_distinctive(secret: str) -> bool:
    """Whether ordinary text is unlikely to hold it by chance, as it might a word or a number."""
    return len(secret) >= 6 and not _WORD.fullmatch(secret)


def without_scheme(value: str) -> str:
    return re.sub(f"^{_SCHEME}", "", value.strip())


def unmistakable_in(text: str) -> Iterator[Found]:
    """The passwords of URLs, and keys in the shapes that well-known services issue."""
    for match in _ISSUED.finditer(text):
        yield Found(*match.span())
    for pattern in (_URL_PASSWORD, _URL_TOKEN, _WEBHOOK):
        yield from _values_of(pattern, text)


def secrets_in(text: str) -> Iterator[Found]:
    """Also those in query strings, connection strings, headers, command lines and printed tables."""
    yield from unmistakable_in(text)
    for pattern in (_BARE_PASSWORD, _LOGIN):
        yield from _values_of(pattern, text)
    for url in _URL.finditer(text):
        for part in re.finditer(r"[\w-]+", url[0]):
            if looks_random(part[0]):
                yield Found(url.start() + part.start(), url.start() + part.end())
    for pattern in (*_NAMED, *_LOOSELY_NAMED):
        for match in pattern.finditer(text):
            start, value = match.start("value"), match["value"]
            value = value.rstrip(".")  # which ends the sentence
            if pattern in _LOOSELY_NAMED and not looks_like_a_key(value):
                continue
            if not value.startswith(("<", "{", "[", "...")) and is_secret(match["name"], value):
                yield Found(start, start + len(value))


def secrets_in_error(text: str) -> Iterator[Found]:
    """Also those that a sentence names, which in a prompt may be a part of the task."""
    yield from secrets_in(text)
    for match in _IN_A_SENTENCE.finditer(text):
        value = match["value"].rstrip(".:")
        if looks_like_a_key(value) and not is_placeholder(value):
            yield Found(match.start("value"), match.start("value") + len(value))


def _values_of(pattern: re.Pattern[str], text: str) -> Iterator[Found]:
    for match in pattern.finditer(text):
        if not _MARKUP.fullmatch(match["value"]):
            yield Found(*match.span("value"), match.groupdict().get("user", ""))


def _words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
