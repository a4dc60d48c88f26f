"""The rules that the hotel claims to keep."""

from sapwood.tasks.booking.data import MAX_STAYS
from sapwood.worlds.definitions import Claim

# Ada has booking 901 in room 901, from today for two nights. Room 902 is free, and the cheapest.
_SETUP = """
    INSERT INTO rooms VALUES (901, 2, 20, 1), (902, 3, 10, 1);
    INSERT INTO guests VALUES ('Ada'), ('Bo');
    INSERT INTO bookings VALUES (901, 'Ada', 901, 10, 2, 2, 'booked');
"""


def _claim(says: str, *actions: str, **checks: str) -> Claim:
    return Claim(says, setup=_SETUP, actions=actions, **checks)


def _adas_booking(condition: str) -> str:
    return f"SELECT {condition} FROM bookings WHERE id = 901"


CLAIMS = (
    Claim(
        "No room holds two stays at once",
        never="SELECT a.id, b.id AS other FROM stays a JOIN stays b USING (room) "
        "WHERE a.id < b.id AND a.day < b.leaves AND b.day < a.leaves",
    ),
    Claim(
        "Every stay fits its room",
        never="SELECT id FROM stays JOIN rooms ON number = room "
        "WHERE people NOT BETWEEN 1 AND beds OR nights < 1",
    ),
    Claim(
        "Whoever has left, and nobody else, has a bill for their nights",
        never="SELECT id FROM bookings JOIN rooms ON number = room LEFT JOIN bills ON booking = id "
        "WHERE amount IS NOT iif(status = 'left', nights * price, NULL)",
    ),
    Claim(
        f"Nobody holds over {MAX_STAYS} bookings",
        never=f"SELECT guest FROM stays GROUP BY guest HAVING count(*) > {MAX_STAYS}",
    ),
    Claim("No two rooms have one price", never="SELECT price FROM rooms GROUP BY price HAVING count(*) > 1"),
    _claim(
        "A room shows its beds and price",
        "room 902",
        shows="SELECT beds, price FROM rooms WHERE number = 902",
    ),
    _claim(
        "A booking is stored as it was asked for",
        "book Bo 902 12 3 2",
        holds="SELECT (room, day, nights, people, status) = (902, 12, 3, 2, 'booked') "
        "FROM stays WHERE guest = 'Bo'",
    ),
    _claim(
        "A new booking is among the guest's",
        "book Bo 902 12 3 2",
        "stays Bo",
        shows="SELECT id, room FROM stays WHERE guest = 'Bo'",
    ),
    _claim("A booked room is not vacant", "book Bo 902 12 3 2", "vacancies 14 1 1", hides="SELECT 902"),
    _claim("A small room is no vacancy for many", "vacancies 20 1 3", shows="SELECT 902", hides="SELECT 901"),
    _claim("A cancelled room is vacant again", "cancel 901", "vacancies 10 1 1", shows="SELECT 901"),
    _claim(
        "A cancelled booking says so",
        "cancel 901",
        "show 901",
        shows="SELECT 'cancelled', 'Ada'",
        holds=_adas_booking("status = 'cancelled'"),
    ),
    _claim("A taken room cannot be booked", "book Bo 902 12 3 2", refused="book Ada 902 14 1 1"),
    _claim(
        "A stay may begin as another ends",
        "book Bo 901 12 1 1",
        holds="SELECT count(*) = 2 FROM stays WHERE room = 901",
    ),
    _claim("A room takes no more people than it has beds", refused="book Bo 902 12 1 4"),
    _claim("The past cannot be booked", refused="book Bo 902 9 1 1"),
    _claim(
        "A fifth booking is refused",
        *(f"book Bo 902 {day} 1 1" for day in range(11, 15)),
        refused="book Bo 902 20 1 1",
    ),
    _claim("A move changes the room", "move 901 902", holds=_adas_booking("room = 902")),
    _claim("A move needs a free room", "book Bo 902 11 1 1", refused="move 901 902"),
    _claim("An extension adds nights", "extend 901 3", holds=_adas_booking("nights = 5")),
    _claim("An extension cannot run into the next stay", "book Bo 901 13 1 1", refused="extend 901 2"),
    _claim("A party cannot outgrow its room", refused="resize 901 3"),
    _claim("It can after a move", "move 901 902", "resize 901 3", holds=_adas_booking("people = 3")),
    _claim("Arriving checks a guest in", "arrive 901", holds=_adas_booking("status = 'in'")),
    _claim("Nobody arrives early", "book Bo 902 11 1 1", refused="arrive 902"),
    _claim("A guest who is in cannot cancel", "arrive 901", refused="cancel 901"),
    _claim("An occupied room is not cleaned", "arrive 901", refused="clean 901"),
    _claim("Only a guest who is in can leave", refused="leave 901"),
    _claim(
        "Leaving bills the nights",
        "arrive 901",
        "leave 901",
        shows="SELECT 40",
        holds="SELECT amount = 40 FROM bills WHERE booking = 901",
    ),
    _claim(
        "Nobody arrives in a dirty room",
        "arrive 901",
        "leave 901",
        "book Bo 901 10 1 1",
        refused="arrive 902",
    ),
    _claim(
        "A cleaned room says so",
        "arrive 901",
        "leave 901",
        "clean 901",
        "room 901",
        shows="SELECT 'clean'",
        holds="SELECT clean FROM rooms WHERE number = 901",
    ),
)
