"""The hotel's tables, and the rows of its first state."""

import random
import sqlite3

from sapwood.tasks.people import PEOPLE

TODAY = 10
LAST_DAY = 40
MAX_STAYS = 4  # of one guest
_ROOMS = 36
_ROOMS_PER_FLOOR = 12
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
    # The guests are shuffled twice, so that each gets at most two bookings.
    guests = (name for _ in range(2) for name in rng.sample(PEOPLE, len(PEOPLE)))
    prices = rng.sample(range(50, 200), _ROOMS)  # all different, so that one room is the cheapest
    for index, price in enumerate(prices):
        floor, door = divmod(index, _ROOMS_PER_FLOOR)
        room = 100 * (floor + 1) + door + 1
        beds = rng.randint(1, 4)
        # A third of the rooms are occupied, and a third expect a guest today.
        is_occupied = index % 3 == 0
        has_arrival = index % 3 == 1
        is_clean = is_occupied or index % 2 == 1
        db.execute("INSERT INTO rooms VALUES (?, ?, ?, ?)", [room, beds, price, is_clean])
        stays = [(TODAY + rng.randint(5, 8), "booked"), (TODAY + rng.randint(14, 22), "booked")]
        if is_occupied:
            stays.insert(0, (TODAY, "in"))
        elif has_arrival:
            stays.insert(0, (TODAY, "booked"))
        for day, status in stays:
            nights = rng.randint(1, 4)
            first_day = day - nights if status == "in" else day  # a guest who is in leaves today
            db.execute(
                "INSERT INTO bookings (guest, room, day, nights, people, status) VALUES (?, ?, ?, ?, ?, ?)",
                [next(guests), room, first_day, nights, rng.randint(1, beds), status],
            )
