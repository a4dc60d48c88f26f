"""A world that `tiny` can learn, and versions of it with faults."""

import sqlite3
from dataclasses import replace

from sapwood import Claim, Template, World, tool

BOOKS = "Dracula Ivanhoe Ulysses Walden Hamlet Dune".split()
MEMBERS = "Alice Ben Carl Diana Emma Frank Grace Henry Iris Jack Laura Tom".split()
_PAIRS = "SELECT title AS book, name AS member FROM books, members"
_LOAN = "INSERT INTO loans VALUES (:book, :member)"
_LENDING, _CALL = "Lend {book} to {member}.", "lend {book} {member}"


class Sound(World):
    instructions = "You work at a library."
    schema = """
        CREATE TABLE books (title TEXT PRIMARY KEY);
        CREATE TABLE members (name TEXT PRIMARY KEY);
        CREATE TABLE loans (book TEXT REFERENCES books, member TEXT REFERENCES members);
    """
    templates = (
        Template("lend", rows=_PAIRS, request=_LENDING, solution=[_CALL], required=_LOAN),
        Template(
            "lent already",
            rows=_PAIRS,
            setup="INSERT INTO loans SELECT :book, min(name) FROM members WHERE name != :member",
            request=_LENDING,
            solution=[_CALL],
            forbidden=_CALL,
        ),
        Template(
            "return",
            rows=_PAIRS,
            setup=_LOAN,
            request="{member} brings {book} back.",
            solution=["take {book}"],
            required="DELETE FROM loans",
        ),
        Template(
            "who has it",
            rows=_PAIRS,
            setup=_LOAN,
            request="Who has {book}?",
            solution=["look {book}"],
            answer="SELECT member FROM loans",
        ),
    )
    claims = (
        Claim("A book is lent once", never="SELECT book FROM loans GROUP BY book HAVING count(*) > 1"),
        Claim("A lent book is not lent", actions=["lend Dune Tom"], refused="lend Dune Ben"),
        Claim("A loan shows", actions=["lend Dune Tom", "look Dune"], shows="SELECT 'Tom'"),
        Claim("A return ends a loan", actions=["lend Dune Tom", "take Dune"], never="SELECT * FROM loans"),
    )

    def populate(self, db: sqlite3.Connection) -> None:
        db.executemany("INSERT INTO books VALUES (?)", [[title] for title in BOOKS])
        db.executemany("INSERT INTO members VALUES (?)", [[name] for name in MEMBERS])

    @tool
    def look(self, book: str) -> str:
        loan = self.row("SELECT member FROM loans WHERE book = ?", book, otherwise="It is not lent.")
        return f"It is with {loan['member']}."

    @tool
    def lend(self, book: str, member: str) -> None:
        if self.rows("SELECT 1 FROM loans WHERE book = ?", book):
            raise ValueError("Refused: A book is lent once.")
        self.rows("INSERT INTO loans VALUES (?, ?)", book, member)

    @tool
    def take(self, book: str) -> None:
        self.row("DELETE FROM loans WHERE book = ? RETURNING 1", book, otherwise="It is not lent.")


class Shallow(Sound):
    """Its one rule is not enforced."""

    @tool
    def lend(self, book: str, member: str) -> None:
        self.rows("INSERT INTO loans VALUES (?, ?)", book, member)


class Broken(Sound):
    """A request leaves out a value, and a verifier ignores the table that it should read."""

    templates = (
        replace(Sound.templates[0], request="Lend {book}."),
        Sound.templates[1],
        replace(Sound.templates[2], ignored=["loans"]),
        Sound.templates[3],
    )


class Both(Shallow, Broken):
    pass
