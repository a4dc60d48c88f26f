"""The directory task: where does someone's boss live?"""

import random
from dataclasses import dataclass

NAMES = (
    "Alice Ben Clara David Emma Frank Grace Henry Julia Kevin Laura Mark Nina Oscar Paul Rose Sam "
    "Tom Victor Wendy"
)
CITIES = (
    "Paris London Rome Berlin Madrid Vienna Dublin Athens Tokyo Cairo Sydney Boston Chicago "
    "Moscow Delhi Toronto"
)
INSTRUCTIONS = "Answer the question. Reply with one line: search NAME to look a person up, or answer CITY."


@dataclass
class Puzzle:
    """Four people in a ring, each the boss of the one before. It follows from its name."""

    name: str

    def __post_init__(self) -> None:
        rng = random.Random(self.name)
        self.people, self.cities = rng.sample(NAMES.split(), 4), rng.sample(CITIES.split(), 4)
        self.question, self.answer = f"Where does the boss of {self.people[0]} live?", self.cities[1]

    def search(self, name: str) -> str:
        if name not in self.people:
            return "Nobody has that name."
        at = self.people.index(name)
        return f"{name} lives in {self.cities[at]}. The boss of {name} is {self.people[(at + 1) % 4]}."


def worked_examples() -> list[dict[str, str]]:
    one, two = Puzzle("example-1"), Puzzle("example-2")
    texts = [f"Where does {one.people[0]} live?", f"search {one.people[0]}", one.search(one.people[0])]
    texts += [f"answer {one.cities[0]}", two.question]
    for name in two.people[:2]:
        texts += [f"search {name}", two.search(name)]
    texts += [f"answer {two.answer}"]
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
