"""An exception in a tool is the model's fault or the tool's own."""

import ast
import asyncio
import contextlib
import functools
import json
import operator
import re
import sqlite3
import statistics
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import pytest
from pydantic.alias_generators import to_snake

import sapwood
from sapwood import Action, ToolCall, ToolEnv
from sapwood.core.user_code import is_user_file
from sapwood.envs.errors.tool_errors import BUG_NOTE, ToolBugStep
from tests.support.chat import play

ROOMS = {"amber": "loft"}
FLOORS = {"attic": 3}
TICKETS = ["amber", "coral"]
OPERATORS = {ast.Div: operator.truediv}


def floor_of(room):
    return FLOORS[room]


def room_of(ticket):
    return ROOMS[ticket]


def row_of(ticket):
    return {"ticket": ticket, "room": ROOMS[ticket]}


def tidy(name):
    return name.strip().lower().replace(" ", "_")


def refuse():
    raise LookupError("There is nothing to return.")


def calculate(node):
    if isinstance(node, ast.Constant):
        return node.value
    return OPERATORS[type(node.op)](calculate(node.left), calculate(node.right))


def logged(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            raise error

    return wrapper


def page(text: str):
    start = int(text) * 10
    return TICKETS[start]


def pair(text: str):
    first, second = text.split(",")
    return first + second


def own_pair(text: str):
    first, second = ROOMS[text].split(",")
    return first + second


def rebound(text: str):
    text = ROOMS[text]
    return FLOORS[text]


def found(text: str):
    rows = [{"name": name} for name in TICKETS if name == text]
    return rows[0]["price"]


def broken(text: str):
    raise RuntimeError(f"No state for {text}")


def chained(text: str):
    return (
        sqlite3.connect(":memory:")  # a call that spans lines
        .execute(text)
        .fetchall()
    )


@logged
def decorated(text: str):
    return TICKETS[int(text) + 1]


@logged
def decorated_bug(text: str):
    return FLOORS[ROOMS[text]]


async def fetch(text: str):
    await asyncio.sleep(0)
    return FLOORS[ROOMS[text]]


async def grouped(text: str):
    async with asyncio.TaskGroup() as group:
        group.create_task(fetch(text))


BOARD = [[0] * 3] * 3
LOOK_UP = "SELECT name FROM {} WHERE name = '{}'"


class Square(NamedTuple):
    row: int
    column: int


class Notation:
    def square(self, text):
        return Square(self.number(text[0]), int(text[1]) - 1)

    @staticmethod
    def number(letter):
        return ord(letter) - ord("a")


def move(text: str):
    notation = Notation()
    row, column = notation.square(text)
    return BOARD[row][column]


def off_by_one(text: str):
    for index in range(len(TICKETS) + 1):
        ticket = TICKETS[index]
    return ticket


def own_field(text: str):
    for field in ("title", "price"):
        room = ROOMS[field]
    return room


def by_a_library(text: str):
    key = to_snake(text)
    return ROOMS[key]


def remembered(text: str):
    state = Notation()
    state.index = int(text) - 1
    return TICKETS[state.index]


def gathered(text: str):
    numbers = []
    for part in text.split():
        numbers.append(int(part) + 1)
    return TICKETS[numbers[0]]


def query(sql):
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("CREATE TABLE users (name UNIQUE)")
        return connection.executescript(sql).fetchall()


CASES = [
    ("invalid", "z9", move),
    ("invalid", "z", lambda text: TICKETS[Notation.number(text)]),
    ("invalid", "JadeGreen", by_a_library),
    ("invalid", "JadeGreen", lambda text: floor_of(to_snake(text))),
    ("invalid", "9", remembered),
    ("invalid", "7 8", gathered),
    ("failed", "O'Brien", lambda text: query(f"SELECT name FROM users WHERE name = '{text}'")),
    ("failed", "O'Brien", lambda text: query(LOOK_UP.format("users", text))),
    ("failed", "age", lambda text: query(f"SELECT {text} FROM users")),
    ("failed", "name,", lambda text: query(f"SELECT {text} FROM users")),
    ("failed", "7", lambda text: query(f"SELECT name FROM users_{text}")),
    ("failed", "SELECT * FROM usrs", lambda text: query(text)),
    ("failed", "ann", lambda text: query(f"INSERT INTO users VALUES ('{text}'), ('{text}')")),
    ("bug", "ann", lambda text: query(f"SELECT name FROM usrs WHERE name = '{text}'")),
    ("bug", "ann", lambda text: query(LOOK_UP.format("usrs", text))),
    ("bug", "ann", lambda text: query(f"SELECT nme FROM users WHERE name = '{text}'")),
    ("bug", "ann", lambda text: query(f"SELEC name FROM users WHERE name = '{text}'")),
    ("bug", "2", off_by_one),
    ("bug", "amber", lambda text: row_of(text)["price"]),
    ("bug", "2", lambda text: [TICKETS[index] for index in range(3)]),
    ("bug", "book title", own_field),
    ("bug", "book title", lambda text: floor_of("title")),
    ("bug", "amber loft", lambda text: int(ROOMS["amber"])),
    ("invalid", "x", lambda text: refuse()),
    ("invalid", "jade", lambda text: ROOMS[text]),
    ("invalid", "", lambda text: ROOMS[text]),
    ("invalid", " Jade Green", lambda text: ROOMS[tidy(text)]),
    ("invalid", "jade", lambda text: ROOMS[f"ticket/{text}"]),
    ("invalid", "jade", lambda text: floor_of(text)),
    ("invalid", "jade", lambda text: dict(ROOMS).pop(text)),
    ("invalid", "jade", lambda text: TICKETS.index(text)),
    ("invalid", "abc", lambda text: int(text)),
    ("invalid", "A b", lambda text: int(tidy(text))),
    ("invalid", "1,,2", lambda text: [int(part) for part in text.split(",")]),
    ("invalid", "one", lambda text: text.split()[1]),
    ("invalid", "{", lambda text: json.loads(text)),
    ("invalid", "{}", lambda text: json.loads(text)["name"]),
    ("invalid", "soon", lambda text: datetime.strptime(text, "%Y")),
    ("invalid", "2 ** 3", lambda text: calculate(ast.parse(text, mode="eval").body)),
    ("invalid", "7", page),
    ("invalid", "one", pair),
    ("invalid", "jade", found),
    ("invalid", "7", decorated),
    ("invalid", "jade", fetch),
    ("invalid", "jade", grouped),
    ("failed", "0", lambda text: 1 / int(text)),
    ("failed", "1 / 0", lambda text: eval(text)),
    ("failed", "x + 1", lambda text: eval(text)),
    ("failed", "[n + '' for n in [1]]", lambda text: eval(text)),
    ("failed", "1 / 0", lambda text: calculate(ast.parse(text, mode="eval").body)),
    ("failed", "(", lambda text: re.compile(text)),
    ("failed", "no such file", lambda text: Path(text).read_text()),
    ("failed", "SELEC 1", chained),
    ("bug", "amber", lambda text: FLOORS[ROOMS[text]]),
    ("bug", "amber", lambda text: floor_of(room_of(text))),
    ("bug", "coral", lambda text: ["loft"][TICKETS.index(text)]),
    ("bug", "price", lambda text: ROOMS["price"]),
    ("bug", "amber", lambda text: TICKETS[len(TICKETS)]),
    ("bug", "amber", lambda text: int(ROOMS[text])),
    ("bug", "amber", lambda text: json.loads(room_of(text))),
    ("bug", "amber", lambda text: statistics.mean([])),
    ("bug", "amber", lambda text: f"{text}: {1.5:d}"),
    ("bug", "amber", lambda text: "{name} {room}".format(**{"name": text})),
    ("bug", "3", lambda text: text + 3),
    ("bug", "3", lambda text: text.uper()),
    ("bug", "3", lambda text: int(text) / len(TICKETS[2:])),
    ("bug", "3", lambda text: sqlite3.connect(":memory:").execute("SELEC ?", [text])),
    ("bug", "3", lambda text: {(1, 2): text}),
    ("bug", "amber", own_pair),
    ("bug", "amber", rebound),
    ("bug", "amber", found),
    ("bug", "amber", broken),
    ("bug", "amber", decorated_bug),
    ("bug", "amber", fetch),
    ("bug", "amber", grouped),
]


def called(function, text):
    function.__annotations__ = {"text": str}
    members = {"functions": [function], "reset": None, "verify": None}
    step = type("One", (ToolEnv,), members)().step(Action("", (ToolCall(function.__name__, {"text": text}),)))
    return asyncio.run(step) if asyncio.iscoroutine(step) else step


@pytest.mark.parametrize(("fault", "text", "function"), CASES)
def test_an_error_goes_to_whoever_caused_it(fault, text, function):
    step = called(function, text)
    is_bug = fault == "bug"
    assert step.status == ("invalid" if fault == "invalid" else "tool_error"), step.observation
    assert (isinstance(step, ToolBugStep), step.observation[0].endswith(BUG_NOTE)) == (is_bug, is_bug)


def test_only_sapwoods_own_folder_is_taken_for_sapwood():
    folder = Path(sapwood.__file__).parent
    assert not is_user_file(str(folder / "envs" / "tools.py"))
    assert is_user_file(str(folder.with_name("sapwood_envs") / "tools.py"))


def test_without_its_source_a_tool_is_judged_by_the_errors_words():
    names = {"ROOMS": ROOMS, "FLOORS": FLOORS, "__name__": "typed_in"}
    exec(compile("def look(text): return FLOORS[ROOMS[text]]", "<stdin>", "exec"), names)
    assert [called(names["look"], text).status for text in ("jade", "amber")] == ["invalid", "tool_error"]


@pytest.mark.parametrize("isolation", ["thread", "auto"])
def test_a_bug_is_scored_and_its_call_is_neither_trained_nor_counted_as_bad(isolation, caplog):
    replies = ["floor jade", *["floor amber"] * 3, "stop"]
    (episode,) = play("Hotel", replies, rollout__isolation=isolation)
    assert [turn.status for turn in episode.turns] == ["invalid", *["tool_error"] * 3, "ok"]
    assert [turn.weight for turn in episode.turns] == [1, 0, 0, 0, 1]
    assert (episode.ending, episode.reward) == ("done", 0)
    assert caplog.text.count("The tool floor has a bug") == 1
