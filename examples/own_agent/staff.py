"""The directory task: where does someone's boss live?"""

import random

NAMES = (
    "Alice Ben Clara David Emma Frank Grace Henry Julia Kevin Laura Mark Nina Oscar Paul Rose Sam "
    "Tom Victor Wendy"
).split()
CITIES = (
    "Paris London Rome Berlin Madrid Vienna Dublin Athens Tokyo Cairo Sydney Boston Chicago "
    "Moscow Delhi Toronto"
).split()
STAFF_SIZE = 4
INSTRUCTIONS = "Answer the question. Reply with one line: search NAME to look a person up, or answer CITY."


class Puzzle:
    """Four people in a ring, each the boss of the one before. The same name always gives the same puzzle."""

    def __init__(self, name: str) -> None:
        rng = random.Random(name)
        self.name = name
        self.people = rng.sample(NAMES, STAFF_SIZE)
        self.cities = rng.sample(CITIES, STAFF_SIZE)
        self.question = f"Where does the boss of {self.people[0]} live?"
        self.answer = self.cities[1]

    def search(self, name: str) -> str:
        if name not in self.people:
            return "Nobody has that name."
        index = self.people.index(name)
        boss = self.people[(index + 1) % STAFF_SIZE]
        return f"{name} lives in {self.cities[index]}. The boss of {name} is {boss}."


def few_shot_examples() -> list[dict[str, str]]:
    """Return two solved questions as chat messages, of which one takes one search and the other two."""
    easy = Puzzle("example-1")
    person = easy.people[0]
    hard = Puzzle("example-2")
    employee, boss = hard.people[:2]
    return [
        {"role": "user", "content": f"Where does {person} live?"},
        {"role": "assistant", "content": f"search {person}"},
        {"role": "user", "content": easy.search(person)},
        {"role": "assistant", "content": f"answer {easy.cities[0]}"},
        {"role": "user", "content": hard.question},
        {"role": "assistant", "content": f"search {employee}"},
        {"role": "user", "content": hard.search(employee)},
        {"role": "assistant", "content": f"search {boss}"},
        {"role": "user", "content": hard.search(boss)},
        {"role": "assistant", "content": f"answer {hard.answer}"},
    ]
