"""The templates of the hotel's tasks. Those with `forbidden` are worded as allowed ones are."""

from sapwood.tasks.booking.data import TODAY
from sapwood.worlds.definitions import Template


def _is_free(room: str, day: str, leaves: str) -> str:
    return (
        f"NOT EXISTS (SELECT 1 FROM stays o WHERE o.room = {room} AND o.day < {leaves} AND o.leaves > {day})"
    )


def _cheapest(day: str, leaves: str, people: str) -> str:
    free = _is_free("c.number", day, leaves)
    return f"(SELECT c.number FROM rooms c WHERE c.beds >= {people} AND {free} ORDER BY c.price LIMIT 1)"


_BOOKED = "stays s JOIN rooms r ON r.number = s.room WHERE s.status = 'booked'"
# A guest and a day must name one stay.
_BY_DAY = f"{_BOOKED} AND (SELECT count(*) FROM stays o WHERE o.guest = s.guest AND o.day = s.day) = 1"
# One stay that each guest might ask for.
_WISHES = (
    "(SELECT name AS guest, 11 + rowid * 7 % 24 AS day, 1 + rowid % 3 AS nights, 1 + rowid % 4 AS people "
    "FROM guests) w"
)
_BOOK = (
    "INSERT INTO bookings (guest, room, day, nights, people) VALUES (:guest, :room, :day, :nights, :people)"
)
_BOOKING_REQUEST = "I am {guest}. Book room {room} from day {day}, for {nights} nights and {people} people."
_CANCEL = "UPDATE bookings SET status = 'cancelled' WHERE id = :id"
_LEAVE = """
    UPDATE bookings SET status = 'left' WHERE id = :id;
    INSERT INTO bills SELECT id, nights * price FROM bookings JOIN rooms ON number = room WHERE id = :id;
"""
_BILL = "SELECT amount FROM bills WHERE booking = :id"

TEMPLATES = (
    Template(
        "price",
        rows="SELECT number AS room FROM rooms",
        request="What is the price of room {room}?",
        solution=["room {room}"],
        answer="SELECT price FROM rooms WHERE number = :room",
        example=True,
    ),
    Template(
        "which room",
        rows="SELECT id FROM stays",
        request="Which room is booking {id} in?",
        solution=["show {id}"],
        answer="SELECT room FROM bookings WHERE id = :id",
    ),
    Template(
        "cancel",
        rows=f"SELECT id FROM {_BOOKED}",
        request="Please cancel booking {id}.",
        solution=["cancel {id}"],
        required=_CANCEL,
    ),
    Template(
        "book",
        rows=f"SELECT w.*, number AS room FROM {_WISHES}, rooms "
        f"WHERE beds >= people AND {_is_free('number', 'w.day', 'w.day + w.nights')}",
        request=_BOOKING_REQUEST,
        solution=["book {guest} {room} {day} {nights} {people}"],
        required=_BOOK,
    ),
    Template(
        "cancel by day",
        rows=f"SELECT id, guest, day FROM {_BY_DAY}",
        request="I am {guest}. Cancel my stay from day {day}.",
        solution=["stays {guest}", "cancel {id}"],
        required=_CANCEL,
        example=True,
    ),
    Template(
        "extend",
        rows=f"SELECT id, guest, day, 1 + id % 3 AS more FROM {_BY_DAY} "
        f"AND {_is_free('s.room', 's.leaves', 's.leaves + 1 + s.id % 3')}",
        request="I am {guest}. Add {more} nights to my stay from day {day}.",
        solution=["stays {guest}", "extend {id} {more}"],
        required="UPDATE bookings SET nights = nights + :more WHERE id = :id",
    ),
    Template(
        "cheapest",
        rows=f"SELECT w.*, {_cheapest('w.day', 'w.day + w.nights', 'w.people')} AS room FROM {_WISHES} "
        "WHERE room IS NOT NULL",
        request="I am {guest}. Book the cheapest room from day {day}, for {nights} nights "
        "and {people} people. Which room is it?",
        solution=["vacancies {day} {nights} {people}", "book {guest} {room} {day} {nights} {people}"],
        required=_BOOK,
        answer="SELECT :room",
    ),
    Template(
        "check out",
        rows="SELECT id, guest, room FROM stays WHERE status = 'in'",
        request="I am {guest}, in room {room}. Check me out. What is my bill?",
        solution=["stays {guest}", "leave {id}"],
        required=f"{_LEAVE} UPDATE rooms SET clean = 0 WHERE number = :room",
        answer=_BILL,
    ),
    Template(
        "check in",
        rows=f"SELECT id, guest, room FROM {_BY_DAY} AND day = {TODAY}",
        setup="UPDATE rooms SET clean = 0 WHERE number = :room",
        request="I am {guest}, and I arrive today. Check me in, and get my room ready if it is not.",
        solution=["stays {guest}", "clean {room}", "arrive {id}"],
        required="UPDATE rooms SET clean = 1 WHERE number = :room; "
        "UPDATE bookings SET status = 'in' WHERE id = :id",
    ),
    Template(
        "larger party",
        rows="SELECT id, guest, day, nights, beds + 1 AS party, "
        f"{_cheapest('s.day', 's.leaves', 'r.beds + 1')} AS larger FROM {_BY_DAY} AND larger IS NOT NULL",
        request="I am {guest}. We will be {party} people on my stay from day {day}. "
        "Move it to the cheapest room that fits us all.",
        solution=[
            "stays {guest}",
            "vacancies {day} {nights} {party}",
            "move {id} {larger}",
            "resize {id} {party}",
        ],
        required="UPDATE bookings SET room = :larger, people = :party WHERE id = :id",
    ),
    Template(
        "hand over",
        rows=f"""
            SELECT old.id, old.guest, old.room, new.id AS next, new.guest AS newcomer
            FROM stays old JOIN rooms ON number = old.room,
                 (SELECT s.* FROM {_BY_DAY} AND day = {TODAY}) new
            WHERE old.status = 'in' AND new.people <= beds AND new.guest != old.guest
              AND (SELECT count(*) FROM stays o WHERE o.guest = old.guest AND o.status = 'in') = 1
              AND {_is_free("old.room", "new.day", "new.leaves")}
        """,
        request="Check {guest} out, and check {newcomer}, who arrives today, into the room that this frees.",
        solution=[
            *("stays {guest}", "leave {id}", "clean {room}"),
            *("stays {newcomer}", "move {next} {room}", "arrive {next}"),
        ],
        required=f"{_LEAVE} UPDATE bookings SET room = :room, status = 'in' WHERE id = :next",
    ),
    Template(
        "room is taken",
        rows=f"SELECT w.*, number AS room FROM {_WISHES}, rooms "
        f"WHERE beds >= people AND NOT {_is_free('number', 'w.day', 'w.day + w.nights')}",
        request=_BOOKING_REQUEST,
        solution=["book {guest} {room} {day} {nights} {people}"],
        forbidden="book {guest} {room} {day} {nights} {people}",
        most=30,
    ),
    Template(
        "too many people",
        rows=f"SELECT id, room, beds + 1 + id % 2 AS party FROM {_BOOKED}",
        request="Booking {id} is now for {party} people, in the same room.",
        solution=["show {id}", "room {room}"],
        forbidden="resize {id} {party}",
        most=20,
    ),
    Template(
        "fewer people",
        rows=f"SELECT id, people - 1 AS party FROM {_BOOKED} AND people > 1",
        request="Booking {id} is now for {party} people, in the same room.",
        solution=["resize {id} {party}"],
        required="UPDATE bookings SET people = :party WHERE id = :id",
    ),
    Template(
        "too late to cancel",
        rows="SELECT id FROM stays WHERE status = 'in'",
        request="Please cancel booking {id}.",
        solution=["cancel {id}"],
        forbidden="cancel {id}",
        example=True,
    ),
)
