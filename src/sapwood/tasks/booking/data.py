import random
import sqlite3

from sapwood.tasks.people import PEOPLE

TODAY, LAST_DAY, MOST_STAYS = 10, 40, 4
SCHEMA = """
CREATE TABLE rooms (number INTEGER PRIMARY KEY, beds INT NOT NULL, price INT NOT NULL, clean INT NOT NULL);
CREATE TABLE guests (name TEXT PRIMARY KEY);
CREATE TABLE bookings (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    guest TEXT NOT NULL REFERENCES guests,
    room INT NOT NULL REFERENCES rooms,
    day INT NOT NULL,
    nights INT NOT NULL,
    people INT NOT NULL,
    status TEXT NOT NULL DEFAULT 'booked' CHECK (status IN ('booked', 'in', 'left', 'cancelled'))
);
CREATE TABLE bills (booking INTEGER PRIMARY KEY REFERENCES bookings, amount INT NOT NULL);
CREATE VIEW stays AS SELECT *, day + nights AS leaves FROM bookings WHERE status IN ('booked', 'in');
"""


def populate(db: sqlite3.Connection) -> None:
    rng = random.Random("booking")
    db.executemany("INSERT INTO guests VALUES (?)", [[name] for name in PEOPLE])
    turns = (name for _ in range(2) for name in rng.sample(PEOPLE, len(PEOPLE)))
    prices = rng.sample(range(50, 200), 36)  # all different, so that one room is the cheapest
    for index, price in enumerate(prices):
        room, beds = 101 + 100 * (index // 12) + index % 12, rng.randint(1, 4)
        is_taken = index % 3 == 0
        db.execute("INSERT INTO rooms VALUES (?, ?, ?, ?)", [room, beds, price, is_taken or index % 2])
        stays = [(TODAY + rng.randint(5, 8), "booked"), (TODAY + rng.randint(14, 22), "booked")]
        if index % 3 < 2:
            stays.insert(0, (TODAY, "in" if is_taken else "booked"))
        for day, status in stays:
            nights = rng.randint(1, 4)
            db.execute(
                "INSERT INTO bookings (guest, room, day, nights, people, status) VALUES (?, ?, ?, ?, ?, ?)",
                [next(turns), room, day - nights * (status == "in"), nights, rng.randint(1, beds), status],
            )
