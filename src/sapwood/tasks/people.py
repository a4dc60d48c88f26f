"""Who lives in the built-in worlds."""

from sapwood.tasks.directory import NAMES

PEOPLE = (
    NAMES
    + (
        "Adam Anna Carl Diana Eric Eva Felix Gina Hugo Iris Ivan Jack Karen Leo Lucy Maria Max Nora Omar "
        "Owen Peter Rita Ruth Sara Simon Tina Vera Zoe"
    ).split()
)


def as_name(text: str) -> str:
    """As a model may copy it from the end of a sentence."""
    return text.strip(' ."').capitalize()
