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

    def is_solved_by(self, reply: str) -> bool:
        return reply.strip().rstrip(".") == f"answer {self.answer}"


def solved_examples() -> list[tuple[str, dict[str, str], str]]:
    """Return two questions, each with the results of its searches by name, and with its last reply."""
    easy = Puzzle("example-1")
    person = easy.people[0]
    hard = Puzzle("example-2")
    return [
        (f"Where does {person} live?", {person: easy.search(person)}, f"answer {easy.cities[0]}"),
        (hard.question, {name: hard.search(name) for name in hard.people[:2]}, f"answer {hard.answer}"),
    ]


def few_shot_examples() -> list[dict[str, str]]:
    """Return the solved questions as chat messages of plain text."""
    messages = []
    for question, searches, answer in solved_examples():
        messages.append({"role": "user", "content": question})
        for name, result in searches.items():
            messages.append({"role": "assistant", "content": f"search {name}"})
            messages.append({"role": "user", "content": result})
        messages.append({"role": "assistant", "content": answer})
    return messages
