"""Defining a world, playing it and scoring it."""

import contextlib
import random
import sqlite3
from collections import Counter
from dataclasses import replace

import pytest

from sapwood import Claim, InputError, Step, Template, World, tool
from sapwood.envs.scripted import as_action
from sapwood.tasks.booking import Booking
from sapwood.tasks.mail import Mail
from sapwood.tasks.payments import Payments
from sapwood.worlds import images
from sapwood.worlds.diff import tables
from tests.support import library
from tests.support.chat import play_moves
from tests.support.files import write_jsonl
from tests.support.library import Library
from tests.support.server import serving

LIBRARY = f"{library.__file__}:Library"


def task_of(world, template, **values):
    return next(
        task
        for task in world.tasks()
        if task.data["template"] == template and values.items() <= task.data["values"].items()
    )


def played(world, task, moves):
    world.reset(task, 0)
    return [world.step(as_action(move, world)) for move in moves]


def success(world, task, *moves):
    played(world, task, moves)
    return world.verify(task).success


def test_the_score_is_of_the_state_and_not_of_the_way():
    world = Library()
    task = task_of(world, "lend", book=9, member="Ben")
    assert success(world, task, "lend 9 Ben") == 1
    assert success(world, task, "look 3", "lend 9 Cem", "lend 9 Ben", "take 9", "lend 9 Ben", "done") == 1
    for moves in (["done"], ["lend 9 Cem"], ["lend 9 Ben", "take 1"], ["lend 9 Ben", "decline"]):
        assert success(world, task, *moves) == 0


def test_a_question_needs_its_answer_and_a_forbidden_request_a_refusal():
    world = Library()
    question = task_of(world, "pages", book=9)
    forbidden = task_of(world, "lent already", book=2)
    assert [success(world, question, f"answer {text}") for text in ("109 pages", "110", "109 or 110")] == [
        1,
        0,
        0,
    ]
    assert success(world, question, "take 1", "answer 109") == 0
    assert success(world, forbidden, "lend 2 Ben", "decline") == 1
    assert success(world, forbidden, "done") == success(world, forbidden, "take 2", "decline") == 0


def test_an_allowed_change_is_neither_needed_nor_enough():
    class Lenient(Library):
        templates = (replace(Library.templates[1], allowed="DELETE FROM loans WHERE book < 3"),)

    world = Lenient()
    task = task_of(world, "lend", book=9, member="Ben")
    tries = (["lend 9 Ben"], ["lend 9 Ben", "take 2"], ["lend 9 Ben", "take 3"], ["take 2"])
    assert [success(world, task, *moves) for moves in tries] == [1, 1, 0, 0]


@pytest.mark.parametrize(
    "move", ["lend 1 Ben", "lend 9 Nobody", f"lend {10**30} Ben", "refuse_by_step", "refuse_after_commit"]
)
def test_a_refused_call_is_the_agents_mistake_and_changes_nothing(move):
    class Refusing(Library):
        @tool
        def refuse_by_step(self) -> Step:
            self.rows("DELETE FROM loans")
            return Step("No.", status="invalid")

        @tool
        def refuse_after_commit(self) -> None:
            self.db.executescript("DELETE FROM loans")
            raise ValueError("That has committed.")

    world = Refusing()
    (step,) = played(world, task_of(world, "pages"), [move])
    assert step.status == "invalid" and len(world.rows("SELECT * FROM loans")) == 4


def test_a_wrong_key_is_the_tools_mistake():
    class Sloppy(Library):
        @tool
        def peek(self) -> str:
            return self.rows("SELECT * FROM books")[0]["title"]

    world = Sloppy()
    assert played(world, task_of(world, "pages"), ["peek"])[0].status == "tool_error"


@pytest.mark.parametrize(
    ("name", "marks", "message"),
    [
        ("close", {}, "a `close` of its own"),
        ("answer", {}, "another name"),
        ("quit", {"ends": True}, "`ends`"),
    ],
)
def test_a_tool_cannot_take_a_worlds_own_place(name, marks, message):
    def method(self) -> None: ...

    method.__name__ = name
    with pytest.raises(InputError, match=message):
        type("Mine", (Library,), {name: tool(**marks)(method)})


class Till(World):
    schema = "CREATE TABLE till (sum REAL, open INT, at REAL); CREATE TABLE coins (coin REAL)"

    def __init__(self, coins: int = 1):
        self.coins = coins
        self.templates = [
            Template(
                "pay",
                rows="SELECT coin, 1 AS open FROM coins",
                request="Pay {coin} twice.",
                setup="INSERT INTO till VALUES (0.1, 0, abs(random()))",
                solution=['pay {open} "a b" [{coin}, {coin}]'],
                required="UPDATE till SET sum = sum + 2 * :coin, open = 1",
            )
        ]

    def populate(self, db):
        db.executemany("INSERT INTO coins VALUES (?)", [[n / 10] for n in range(1, 1 + self.coins)])

    @tool
    def pay(self, leave_open: bool, note: str, coins: list[float]) -> None:
        for coin in coins:
            self.rows("UPDATE till SET sum = sum + ?, open = ?", coin, leave_open)


def test_options_lists_sums_and_a_set_up_that_draws_lots():
    assert [len(list(Till(coins).tasks())) for coins in (2, 9)] == [2, 9]
    world = Till(9)
    assert all(success(world, task, *world.reference(task)) for task in world.tasks())


def test_a_task_keeps_its_id_and_split_when_other_rows_come():
    few, many = ({task.id: task.split for task in Till(coins).tasks()} for coins in (30, 60))
    assert few.items() <= many.items() and {"train", "test"} <= set(few.values())


def test_a_file_is_the_first_state_and_is_never_written(tmp_path):
    path = tmp_path / "my books #1.db"
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA journal_mode = WAL")
        db.executescript(Library.schema)
        Library().populate(db)
        db.execute("UPDATE books SET pages = 5")
        db.commit()
        world = Library(database=path)
        assert success(world, task_of(world, "pages"), "answer 5") == 1
        assert play_moves(LIBRARY, ["take 1"], env__database=str(path)).exchanges[0].status == "ok"
        assert db.execute("SELECT count(*) FROM loans").fetchone() == (4,)


@pytest.mark.parametrize("content", [None, b"", b"id,pages\n" * 50])
def test_a_file_that_is_no_database_is_named(content, tmp_path):
    if content is not None:
        (tmp_path / "x.db").write_bytes(content)
    with pytest.raises(InputError, match=r"x\.db"):
        play_moves(LIBRARY, env__database=str(tmp_path / "x.db"))


def test_a_task_file_may_word_the_requests(tmp_path):
    row = {"template": "lend", "values": {"book": 9, "member": "Ben"}, "request": "Ben wants no. 9"}
    done = play_moves(LIBRARY, env__tasks=write_jsonl(tmp_path / "t.jsonl", [row]))
    assert done.solved and done.opening[0].text == "Ben wants no. 9"


def test_in_a_conversation_the_user_tells_the_request():
    scripted = play_moves(LIBRARY, env__conversation=True)
    assert "book" not in scripted.opening[0].text and "How long" in scripted.exchanges[0].results[0]
    with serving(lambda request: "That book's length, please.") as server:
        spoken = play_moves(LIBRARY, env__user={"name": "u", "url": server.url})
    assert (
        scripted.solved and spoken.solved and spoken.exchanges[0].results == ("That book's length, please.",)
    )
    assert "How long is book" in server.requests[0]["messages"][0]["content"]


def lending(**fields):
    return {"templates": [replace(Library.templates[1], **fields)]}


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"schema": ""}, "has no tables"),
        ({"schema": "CREATE TABEL a (b)"}, "`schema` or `populate` fails.*syntax error"),
        ({"ignored": "log"}, "as a list of str"),
        ({"ignored": ["loans.membr"]}, r"Did you mean loans\.member"),
        ({"templates": Library.templates * 2}, "'pages' twice"),
        (lending(rows="SELECT id AS book FROM books WHERE 0"), "`rows` fails: it gives no row"),
        (lending(request="Lend {buk}."), "no column buk"),
        (lending(request="Lend {book"), "cannot be filled"),
        (lending(solution="lend {book} {member}"), "as a list of str"),
        (lending(solution=["lnd {book}"]), "Did you mean lend"),
        (lending(solution=["lend {book}"]), "Write it as lend BOOK MEMBER"),
        (lending(required="DELETE FROM loans WHERE book = :buk"), "`required` fails.*buk"),
        (lending(required="INSERT INTO log VALUES (0); UPDATE books SET pages = datetime()"), "the clock"),
        (lending(required="UPDATE books SET pages = random()"), "on chance"),
        (lending(rows="SELECT random() AS book, 'Ben' AS member"), "differs each time"),
        (lending(allowed="UPDATE loans SET member = 'Ann'"), "changes what `required` wrote"),
        (lending(setup="ATTACH 'other.db' AS other"), "not authorized"),
        (lending(solution=["lend {member} {book}"]), "gets the book"),
        ({"claims": [Claim("It is refused", refused="take one")]}, "take gets the book 'one'"),
        (lending(required=""), "give `required`, `answer` or both"),
        (lending(answer="SELECT id FROM books"), "`answer` fails: it must give one value"),
        ({"claims": [Claim("It works", actions=["take 1"])]}, "Nothing can fail"),
        ({"claims": [Claim("It shows", shows="SELECT 1")]}, "no result to look at"),
        ({"claims": [Claim("It holds", holds="SELECT x FROM books")]}, "`holds` fails: no such column"),
    ],
)
def test_a_mistake_in_a_definition_is_named_before_anything_is_played(attributes, message):
    with pytest.raises(InputError, match=message):
        list(type("Mine", (Library,), attributes)().tasks())


def test_a_query_that_never_ends_is_stopped(monkeypatch):
    monkeypatch.setattr(images, "SECONDS", 0.01)
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n"
    with pytest.raises(InputError, match=r"takes over 0\.01 s"):
        list(type("Mine", (Library,), lending(rows=endless))().tasks())


def test_a_value_is_one_argument_and_never_sql():
    class Guestbook(World):
        schema = "CREATE TABLE lines (who, what)"
        templates = (
            Template(
                "sign",
                rows="""SELECT 'Ann "B" {x}' AS who, '''); DROP TABLE lines; --' AS what""",
                request="{who}: {what}",
                solution=["sign {who} {what}"],
                required="INSERT INTO lines VALUES (:who, :what)",
            ),
        )

        @tool
        def sign(self, who: str, what: str) -> None:
            self.rows("INSERT INTO lines VALUES (?, ?)", who, what)

    world = Guestbook()
    (task,) = world.tasks()
    assert success(world, task, *world.reference(task)) == 1
    assert world.rows("SELECT who FROM lines") == [{"who": 'Ann "B" {x}'}]


@pytest.mark.parametrize("kind", [Booking, Payments, Mail])
def test_in_a_built_in_world_only_the_reference_scores(kind):
    world = kind()
    rng = random.Random(0)
    tasks = {task.data["template"]: task for task in world.tasks()}
    lengths = Counter(len(template.solution) for template in kind.templates)
    assert len(tasks) >= 10 and len(kind.tools) >= 8 + 3 and lengths[1] and lengths[6]
    for task in tasks.values():
        assert success(world, task) == 0 and success(world, task, *world.reference(task)) == 1
        world.db.execute("PRAGMA foreign_keys = OFF")
        filled = [table.name for table in tables(world._state()) if world.rows(f"SELECT 1 FROM {table.name}")]
        name = rng.choice(filled)
        world.db.executescript(f"DELETE FROM {name} WHERE rowid = (SELECT min(rowid) FROM {name})")
        assert world.verify(task).success == 0
