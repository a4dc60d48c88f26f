"""What the name of a reward says: that it judges correctness, or that it is about something else."""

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
    """The surest first. `surely` leaves out those that are only likely to be."""
    words = {name: _words(name) for name in names if not is_about_something_else(name)}
    beyond_filler = {name: own - _FILLER for name, own in words.items()}
    found = [name for name, own in beyond_filler.items() if own == {"success"}]
    found += [name for word in _CORRECTNESS for name, own in beyond_filler.items() if own == {word}]
    found += [name for word in _CORRECTNESS for name in sorted(words, key=len) if word in words[name]]
    if not surely:
        found += [name for name, own in beyond_filler.items() if own and own <= _LIKELY]
    return list(dict.fromkeys(found))


def is_about_something_else(name: str) -> bool:
    """Such as the format or the length of a reply."""
    return any(_SOMETHING_ELSE.fullmatch(word) for word in _words(name))


def _words(name: str) -> set[str]:
    """In snake case or camel case."""
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
