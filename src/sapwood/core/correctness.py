"""Telling from the name of a reward function whether it judges correctness."""

import re
from collections.abc import Iterable

_CORRECTNESS = "accuracy acc correctness correct solved exact em right".split()  # the surest first
# These count only in a name that says nothing more: `check_answer` does, and `compile_success` does not.
_LIKELY = {"answer", "pass", "passed", "passes"}
_FILLER = set("reward rewards func fn function check verify compute get score is task final math".split())
_FILLER |= {"rate", "test", "tests", "match"}
_SOMETHING_ELSE = re.compile(
    r"(format|tool|length|penal|xml|style|pars|token|repet|lang|incorrect|wrong|error|fail|struct|syntax).*"
    r"|.*(count|format)|(call|len|tag|turn|num)s?"
)


def named_for_correctness(names: Iterable[str], *, surely: bool = False) -> list[str]:
    """Return the names that stand for correctness, the surest first.

    `surely` leaves out those that are only likely to.
    """
    words = {name: _words(name) for name in names if not is_about_something_else(name)}
    telling_words = {name: words[name] - _FILLER for name in words}
    # First come the names that say nothing else, such as `accuracy_reward`.
    found = [name for name in words if telling_words[name] == {"success"}]
    for word in _CORRECTNESS:
        found += [name for name in words if telling_words[name] == {word}]
    for word in _CORRECTNESS:
        found += [name for name in sorted(words, key=len) if word in words[name]]
    if not surely:
        found += [name for name in words if telling_words[name] and telling_words[name] <= _LIKELY]
    return list(dict.fromkeys(found))


def is_about_something_else(name: str) -> bool:
    """Return whether the name speaks of something like a reply's format or length."""
    return any(_SOMETHING_ELSE.fullmatch(word) for word in _words(name))


def _words(name: str) -> set[str]:
    """Split a name in snake case or camel case."""
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
