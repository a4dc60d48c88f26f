"""Small versions of the library with faults in them, and patches that plant or repair more."""

from dataclasses import replace

from sapwood import tool
from tests.support.library import Library

LAX = """
def lend(self, book: int, member: str):
    self.rows("INSERT INTO loans (book, member) VALUES (?, ?)", book, member)
"""
STRICT = f"""{LAX}    if _count(self, book) > 1:
        raise ValueError("It is lent.")

def _count(self, book):
    return len(self.rows("SELECT 1 FROM loans WHERE book = ?", book))
"""
VAGUE = {"templates": [{"name": "lend", "request": "Lend {book}."}]}
LOOKING = {"harness.allowed_actions": True, "harness.tool_format": "line", "harness.max_turn_tokens": 16}
TOO_KIND = {"templates": [{"name": "return", "ignored": ["loans"]}]}


def world(name, *patches):
    """Return the recipe's keys for one of the worlds below, with these patches."""
    return {"env.name": f"{__file__}:{name}", "env.patches": list(patches)}


def quick_keys(model):
    """Return the recipe's keys for a run of two short steps."""
    keys = {"model.name": str(model), "steps": 2, "eval.tasks": 2, "doctor.live": False}
    return keys | {"harness.max_turns": 1, "harness.max_turn_tokens": 4, "algorithm.group_size": 2}


class Small(Library):
    templates = tuple(replace(template, most=3) for template in Library.templates)


class Lax(Small):
    @tool
    def lend(self, book: int, member: str) -> None:
        self.rows("INSERT INTO loans (book, member) VALUES (?, ?)", book, member)


class Lending(Library):
    templates = (replace(Library.templates[1], most=3),)
    claims = Library.claims[:4]


class Vague(Lending):
    templates = (replace(Lending.templates[0], request="Lend {book}."),)


class Forgetful(Lending):
    claims = Library.claims[2:4]

    @tool
    def lend(self, book: int, member: str) -> None:
        super().lend(book, "Ann")


class Brittle(Lending):
    templates = (replace(Library.templates[1], most=6),)
    claims = Library.claims[4:5]

    @tool
    def look(self, book: int) -> str:
        _ = 1 / (book - 99)  # a bug that no claim or solution reaches
        return super().look(book)

    def allowed_actions(self):
        return ["look 99"]


class Careless(Library):
    """Its solution makes a loan that its goal ignores, so the verifier passes a solution without it."""

    templates = (
        replace(
            Library.templates[0],
            rows="SELECT id AS book FROM books WHERE id > 7",
            solution=["lend 5 Ben", "look {book}"],
            answer="SELECT coalesce(pages, 999) FROM books WHERE id = :book",
            ignored=["loans"],
            most=4,
        ),
    )
