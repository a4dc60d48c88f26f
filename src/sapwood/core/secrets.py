"""Telling a secret from an ordinary value, by its name and its shape."""

import itertools
import re
from enum import Enum, IntEnum, auto


class Secrecy(IntEnum):
    """How sure it is that a value is a secret."""

    ORDINARY = 0
    DOUBTFUL = 1  # kept out of recipes and errors, but the model may have to read it
    SURE = 2


class _NameKind(Enum):
    """What a name says of its value."""

    SECRET = auto()  # api_key
    LIKELY = auto()  # pin, slack_token
    POSSIBLE = auto()  # weather_key
    DATA = auto()  # sort_key, stop_token
    ABOUT = auto()  # token_file
    UNRELATED = auto()


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_PASSWORD = re.compile(r"password|passwd|passphrase|passcode|^(pwd|pw)$")
_CREDENTIAL = re.compile(r"credentials?$|^(creds?|o?auth|authorization|authentication|bearer|jwt)$")
# A game or a parser has these too.
_LIKELY = _words("secret secrets token pass pin cookie cookies")
_POSSIBLE = _words("key keys tokens pat sk ak sig signature appid sessionid license licence webhook dsn")
# Before `key`, `token`, `secret` or `pass`, these leave no doubt.
_OF_A_SECRET = _words(
    "access account admin api app auth bearer bot client consumer encryption license master oauth private "
    "refresh secret service session signing ssh subscription "
    "database db ftp ldap mail mongo mysql pg postgres proxy redis root smtp sql "
    "anthropic aws azure bing brave cohere deepseek discord exa gemini gh github gitlab google groq hf hub "
    "huggingface mistral openai openrouter serpapi serper slack stripe tavily telegram together vault wandb"
)
# Before `key`, `token` or `pass`, these name a part of the data, of a vocabulary or of a procedure.
_OF_THE_DATA = _words(
    "action answer begin bos cache cls col column context data dict end eos eot field foreign group id image "
    "index input join label lookup mask max message messages metric min next num obs observation output pad "
    "partition primary prompt public query question reference response result reward row score sep separator "
    "solution sort special split start state stop target task text think unk "
    "abort complete completion continuation done exit fail failure final finish halt page quit submit "
    "success terminate termination door item room all first forward last must per second single"
)
_CHECKSUMS = _words("checksum commit digest fingerprint guid hash md ref rev revision seed sha uuid version")
# As its last word, these make a name say something about a secret, as in `token_file`.
_ABOUT = _CHECKSUMS | _words(
    "budget class col column count dir endpoint env field file folder format hint host id ids k kind label "
    "len length limit marker message method mode model name names path pattern policy prefix prompt provider "
    "regex scheme size sock source tag template type uri url user username var variable"
)
# Splits `apikey` and `dbpass`, but not `monkey` or `bypass`.
_RUN_TOGETHER = re.compile(
    r"(?!(?:mon|don|tur|hoc|joc|whis|hot)keys?$|(?:by|com|encom|sur|tres|over|under|multi)pass$"
    r"|oldpwd$)"
    r"(.{2,}?)(keys?|tokens?|secrets?|cookies?|pass|pwd|pw|auth)"
)
_PLACEHOLDERS = _words(
    "auto basic bearer default disabled dummy empty example false key nil none null oauth optional pass "
    "password placeholder required secret test token true unset unused"
)
# What stands in for a value, such as <key>, ${KEY}, %s or xxxx.
MARKUP = re.compile(r"<.*>|\[[A-Za-z_ ]*\]|\{+[\w. ]*\}+|\$\{.*\}|\$[A-Z_]+|%\(?\w*\)?s|\W*|[xX]+", re.S)
_TO_FILL_IN = re.compile(r"your[_-]?(?:[a-z]+[_-]){0,3}(?:key|token|password|secret)(?:[_-]here)?", re.I)
SCHEME = r"(?i:bearer|basic|token|bot|apikey|api-key) +"
_IDENTIFIER = re.compile(
    r"_*[A-Za-z][a-z]{0,14}(?:[_. ][A-Za-z][a-z]{0,14}|[A-Z][a-z]{2,14}|I[dD])*_?\d{0,2}"
)
_WORD = re.compile(r"[A-Za-z][a-z]{0,13}|[A-Z]{1,13}|[\d.]{1,11}")
_READABLE_PART = re.compile(r"(?:[A-Z]{1,14}|[A-Z]?[a-z]{1,14}(?:[A-Z][a-z]{2,14})*)?(?:\d{1,8}[A-Za-z]?)?")
_VERSIONED = re.compile(r"[A-Za-z-]+-(?:\d\.\d[a-z-]*|\d-[Cc]lause)")  # as are the names of licences
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)


def secrecy(name: str, value: str) -> Secrecy:
    """Rate the whole `value` of an option, a header or a parameter."""
    if is_placeholder(value):
        return Secrecy.ORDINARY
    words = words_of(name)
    match _kind_of(words):
        case _NameKind.SECRET:
            return Secrecy.SURE
        case _NameKind.LIKELY:
            return _of_a_likely_secret(words, value)
        case _NameKind.POSSIBLE:
            return _of_a_possible_secret(words, value)
        case _NameKind.DATA if looks_generated(value):
            return Secrecy.SURE
        case _NameKind.DATA if looks_like_a_key(value) and not is_readable(value):
            return Secrecy.DOUBTFUL
        case _NameKind.ABOUT if looks_generated(value):
            return Secrecy.DOUBTFUL
        case _NameKind.UNRELATED:
            return _of_any_name(words, value)
    return Secrecy.ORDINARY


def is_secret_variable(name: str, value: str) -> bool:
    """Return whether an environment variable is a secret.

    Those seldom hold what a model must read, so a doubtful name is enough.
    """
    if looks_random(value):
        return True
    if _kind_of(words_of(name)) in (_NameKind.SECRET, _NameKind.LIKELY, _NameKind.POSSIBLE):
        return secrecy(name, value) > Secrecy.ORDINARY
    return secrecy(name, value) == Secrecy.SURE


def may_name_a_secret(name: str) -> bool:
    return _kind_of(words_of(name)) not in (_NameKind.ABOUT, _NameKind.UNRELATED)


def names_a_credential(name: str) -> bool:
    """Return whether it is a name like `api_key`. A password's is not, as many tasks have made-up ones."""
    return _kind_of(words_of(name)) == _NameKind.SECRET and not _PASSWORD.search(name.lower())


def is_about_a_secret(name: str) -> bool:
    """Return whether the name only describes a secret, as do `token_file`, and `user` among credentials."""
    return not _ABOUT.isdisjoint(words_of(name)[-1:])


def is_placeholder(value: str) -> bool:
    """Return whether the value only stands in for a secret, as do `EMPTY` and `<your key>`."""
    return value.lower() in _PLACEHOLDERS or bool(MARKUP.fullmatch(value) or _TO_FILL_IN.fullmatch(value))


def looks_like_a_key(value: str) -> bool:
    """Return whether it could be a key, and is no column's name, number, path or sentence."""
    value = without_scheme(value)
    if not is_distinctive(value) or not value.isascii():
        return False
    if re.search(r"\s|^[/~.]|^[xX]-|^\w+://[^/]*/?$", value):  # a sentence, path, header's name or host
        return False
    return not (_IDENTIFIER.fullmatch(value) or _VERSIONED.fullmatch(value))


def is_readable(value: str) -> bool:
    """Return whether it is words and short numbers in one style, as are TASK_COMPLETE and item-001."""
    parts = re.split(r"[-_. :/@]", re.sub(r"^\W+|\W{1,20}$", "", without_scheme(value)))
    is_mixed = re.search(r"[A-Z]{4}", value) and re.search(r"[a-z]", value)
    return not is_mixed and all(map(_READABLE_PART.fullmatch, parts))


def looks_generated(value: str) -> bool:
    """Return whether a program made it up, as it does a key but also a checksum or an id."""
    value = without_scheme(value)
    if not re.fullmatch(r"[\w+=.-]{12,4000}", value, re.ASCII) or re.search(r"\.[a-z]{2,7}$", value):
        return False
    if looks_random(value) or _UUID.search(value):
        return True
    for run in re.findall(r"[A-Za-z0-9]{12,}", value):
        numbers = re.findall(r"\d+", run)
        is_long_mix = len(run) >= 16 and 4 <= len("".join(numbers)) < len(run)
        if (len(numbers) >= 3 or is_long_mix) and not is_readable(run):
            return True
    return False


def looks_random(value: str) -> bool:
    """Return whether it is a key under any name: a long jumble of capitals, small letters and digits."""
    if not re.fullmatch(r"[\w+=-]{20,200}", value, re.ASCII):
        return False
    longest = max(re.findall(r"[A-Za-z0-9]*", value), key=len)
    kinds = [(letter.isdigit(), letter.isupper()) for letter in longest]
    # Random letters and digits change their kind at about 6 places in 10, and words far less often.
    changes = sum(first != second for first, second in itertools.pairwise(kinds))
    return len(longest) >= 20 and len(set(kinds)) == 3 and changes > 0.45 * len(longest)


def is_distinctive(secret: str) -> bool:
    """Return whether ordinary text is unlikely to hold it by chance, as it might a word or a number."""
    return len(secret) >= 6 and not _WORD.fullmatch(secret)


def without_scheme(value: str) -> str:
    """Remove a leading `Bearer`, `Basic` or the like."""
    return re.sub(f"^{SCHEME}", "", value.strip())


def words_of(name: str) -> list[str]:
    """Split a name into lower-case words, even if they run together as in `dbpass`."""
    words = list[str]()
    for word in map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)):
        match = _RUN_TOGETHER.fullmatch(word)
        words += match.groups() if match else [word]
    return words


def _kind_of(words: list[str]) -> _NameKind:
    before, last = ["", "", *words][-2:]
    if (before, last) in (("id", "token"), ("secret", "id")):  # of OpenID Connect, and of Vault
        return _NameKind.SECRET
    if not any(map(_is_suspect, words)):
        return _NameKind.UNRELATED
    if last in _ABOUT:
        return _NameKind.ABOUT
    if any(map(_PASSWORD.search, [*words, before + last])) or _CREDENTIAL.search(last):
        return _NameKind.SECRET
    is_of_a_secret = before in _OF_A_SECRET or before.endswith(("api", "secret"))
    if is_of_a_secret and last in _LIKELY | {"key", "keys"}:
        return _NameKind.SECRET
    if words == ["keys"] or (before in _OF_THE_DATA and last in _POSSIBLE | {"token", "pass"}):
        return _NameKind.DATA
    return _NameKind.LIKELY if last in _LIKELY else _NameKind.POSSIBLE


def _is_suspect(word: str) -> bool:
    return word in _LIKELY or word in _POSSIBLE or bool(_PASSWORD.search(word) or _CREDENTIAL.search(word))


def _of_a_likely_secret(words: list[str], value: str) -> Secrecy:
    if value.isdigit() and words[-1] == "cookies":
        return Secrecy.ORDINARY
    if words[-1] == "token" and " " in without_scheme(value):
        return Secrecy.DOUBTFUL
    if len(words) == 1 and looks_like_a_key(value) and not value.isupper():
        return Secrecy.SURE
    return Secrecy.DOUBTFUL if is_readable(value) else Secrecy.SURE


def _of_a_possible_secret(words: list[str], value: str) -> Secrecy:
    if words[-1] == "dsn" and "@" in value:
        return Secrecy.ORDINARY  # only its password is one
    if looks_like_a_key(value):
        return Secrecy.DOUBTFUL if is_readable(value) else Secrecy.SURE
    is_no_column = re.fullmatch(r"[A-Za-z\d]{12,}|\w+_(?:key|secret|token)\d*", value)
    return Secrecy.DOUBTFUL if words[-1] == "key" and is_no_column else Secrecy.ORDINARY


def _of_any_name(words: list[str], value: str) -> Secrecy:
    is_a_label = not _ABOUT.isdisjoint(words[-1:]) or not _CHECKSUMS.isdisjoint(words)
    if looks_random(value):
        return Secrecy.DOUBTFUL if is_a_label else Secrecy.SURE
    if is_a_label or _UUID.fullmatch(value) or not looks_generated(value):
        return Secrecy.ORDINARY
    return Secrecy.DOUBTFUL if _OF_A_SECRET.isdisjoint(words) else Secrecy.SURE
