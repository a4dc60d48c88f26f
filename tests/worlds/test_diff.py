"""The changes between two states."""

import random

import pytest

from sapwood.worlds import images
from sapwood.worlds.diff import changes

TREE = images.build(
    """
    CREATE TABLE notes (
        id INTEGER PRIMARY KEY AUTOINCREMENT, parent INT REFERENCES notes, text COLLATE NOCASE
    );
    CREATE TABLE "odd ""name" (tag, weight);
    CREATE TABLE seats (number INTEGER PRIMARY KEY, guest);
    INSERT INTO notes (text) VALUES ('a'), ('b');
    INSERT INTO "odd ""name" VALUES ('x', 1), ('x', 1);
    """,
    lambda db: None,
)


def diff(script, *ignored):
    return changes(TREE, images.run_script(TREE, script), ignored)


@pytest.mark.parametrize(
    ("script", "ignored", "expected"),
    [
        ("UPDATE notes SET text = 'A' WHERE id = 1", [], ["update notes (id=1) text='A'"]),
        (
            "UPDATE notes SET text = 'c;d', parent = 2 WHERE id = 1",
            ["notes.text"],
            ["update notes (id=1) parent=2"],
        ),
        ("DELETE FROM notes WHERE id = 2", ["notes.id"], ["delete notes (id=2)"]),
        ("INSERT INTO notes (text) VALUES ('c'); DELETE FROM notes WHERE id = 3", [], []),
        ("INSERT INTO seats VALUES (7, x'ff')", [], ["insert seats number=7, guest=b'\\xff'"]),
        ("INSERT INTO seats VALUES (7, 'Ann')", ["seats"], []),
        ('DELETE FROM "odd ""name" WHERE rowid = 1', [], ["delete odd \"name (tag='x', weight=1)"]),
        ('UPDATE "odd ""name" SET weight = 2', ['odd "name.weight'], []),
        ("DROP TABLE seats", ["seats"], ["alter seats"]),
    ],
)
def test_a_diff_names_each_change(script, ignored, expected):
    assert list(map(str, diff(script, *ignored).elements())) == expected


def test_new_rows_may_come_in_any_order_but_not_under_other_parents():
    def adding(*rows):
        return diff("".join(f"INSERT INTO notes (parent, text) VALUES ({p}, '{t}');" for p, t in rows))

    first = adding((1, "c"), (1, "d"), (3, "under c"))
    assert first == adding((1, "d"), (1, "c"), (4, "under c")) != adding((1, "d"), (1, "c"), (3, "under c"))
    assert adding((3, "itself")) != adding((1, "itself"))


@pytest.mark.parametrize("seed", range(5))
def test_a_diff_is_that_of_all_rows_read_plainly(seed):
    rng = random.Random(seed)

    def state():
        seats = {number: rng.choice("aAb") for number in rng.sample(range(12), 8)}
        script = "".join(
            f"INSERT INTO seats VALUES ({number}, '{guest}');" for number, guest in seats.items()
        )
        return seats, images.run_script(TREE, script)

    was, before = state()
    now, after = state()
    plain = [f"delete seats (number={n})" for n in was.keys() - now.keys()]
    plain += [f"insert seats number={n}, guest={now[n]!r}" for n in now.keys() - was.keys()]
    plain += [
        f"update seats (number={n}) guest={now[n]!r}" for n in was.keys() & now.keys() if was[n] != now[n]
    ]
    assert sorted(map(str, changes(before, after).elements())) == sorted(plain)
