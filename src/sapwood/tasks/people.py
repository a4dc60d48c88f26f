"""The names of the people in the built-in worlds."""

from sapwood.tasks.directory import NAMES

_MORE_NAMES = (
    "Adam Anna Carl Diana Eric Eva Felix Gina Hugo Iris Ivan Jack Karen Leo Lucy Maria Max Nora Omar "
    "Owen Peter Rita Ruth Sara Simon Tina Vera Zoe"
).split()
PEOPLE = NAMES + _MORE_NAMES


def as_name(text: str) -> str:
    """Capitalise a name, without the quotes or the full stop that a model may copy with it."""
    return text.strip(' ."').capitalize()
