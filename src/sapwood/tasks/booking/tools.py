"""A hotel's front desk: capacity and conflicts."""

import sqlite3

from sapwood.envs.tools import tool
from sapwood.tasks.booking import data
from sapwood.tasks.booking.claims import CLAIMS
from sapwood.tasks.booking.data import LAST_DAY, MAX_STAYS, TODAY
from sapwood.tasks.booking.templates import TEMPLATES
from sapwood.tasks.people import as_name
from sapwood.worlds.images import Row
from sapwood.worlds.world import World

_BOOKING = "Booking {id}: {guest}, room {room}, day {day}, {nights} nights, {people} people, {status}."
_OVERLAPPING = "SELECT room FROM stays WHERE day < ? AND leaves > ? AND id IS NOT ?"


class Booking(World):
    """Rooms, bookings and bills. A stay must fit its room, and must not overlap another."""

    instructions = (
        f"You work at a hotel's front desk, and today is day {TODAY}. "
        "Do what is asked and nothing else. If the hotel's rules forbid it, decline."
    )
    schema = data.SCHEMA
    templates = TEMPLATES
    claims = CLAIMS

    def populate(self, db: sqlite3.Connection) -> None:
        data.populate(db)

    @tool
    def room(self, number: int) -> str:
        """Show a room."""
        room = self._room(number)
        state = "clean" if room["clean"] else "dirty"
        return f"Room {number}: {room['beds']} beds, price {room['price']}, {state}."

    @tool
    def vacancies(self, day: int, nights: int, people: int) -> str:
        """List the three cheapest free rooms."""
        _require_stay(day, nights, people)
        free = (
            f"SELECT * FROM rooms WHERE beds >= ? AND number NOT IN ({_OVERLAPPING}) ORDER BY price LIMIT 3"
        )
        rooms = self.rows(free, people, day + nights, day, None)
        lines = ["Room {number}: price {price}.".format_map(room) for room in rooms]
        return "\n".join(lines) or "None is free."

    @tool
    def stays(self, guest: str) -> str:
        """List a guest's bookings."""
        stays = self.rows("SELECT * FROM stays WHERE guest = ? ORDER BY day", self._guest(guest))
        return "\n".join(map(_BOOKING.format_map, stays)) or "There are none."

    @tool
    def show(self, booking: int) -> str:
        """Show a booking."""
        return _BOOKING.format_map(self._booking(booking))

    @tool
    def book(self, guest: str, room: int, day: int, nights: int, people: int) -> str:
        """Book a room."""
        guest = self._guest(guest)
        _require_stay(day, nights, people)
        if len(self.rows("SELECT 1 FROM stays WHERE guest = ?", guest)) >= MAX_STAYS:
            raise ValueError(f"A guest may hold only {MAX_STAYS} bookings.")
        self._require_fit({"id": None, "room": room, "day": day, "nights": nights, "people": people})
        insert = "INSERT INTO bookings (guest, room, day, nights, people) VALUES (?, ?, ?, ?, ?) RETURNING *"
        return _BOOKING.format_map(self.rows(insert, guest, room, day, nights, people)[0])

    @tool
    def cancel(self, booking: int) -> str:
        """Cancel a booking."""
        return self._save(self._booking(booking, "booked") | {"status": "cancelled"})

    @tool
    def move(self, booking: int, room: int) -> str:
        """Move a booking to another room."""
        moved = self._booking(booking, "booked") | {"room": room}
        return self._save(self._require_fit(moved))

    @tool
    def extend(self, booking: int, nights: int) -> str:
        """Add nights to a booking."""
        stay = self._booking(booking, "booked", "in")
        _require_stay(stay["day"] + stay["nights"], nights, stay["people"])
        return self._save(self._require_fit(stay | {"nights": stay["nights"] + nights}))

    @tool
    def resize(self, booking: int, people: int) -> str:
        """Set how many people come."""
        stay = self._booking(booking, "booked")
        _require_stay(stay["day"], stay["nights"], people)
        return self._save(self._require_fit(stay | {"people": people}))

    @tool
    def arrive(self, booking: int) -> str:
        """Check a guest in."""
        stay = self._booking(booking, "booked")
        if stay["day"] != TODAY:
            raise ValueError(f"Booking {booking} does not begin today.")
        if self._is_occupied(stay["room"]):
            raise ValueError(f"A guest is still in room {stay['room']}.")
        if not self._room(stay["room"])["clean"]:
            raise ValueError(f"Room {stay['room']} is dirty.")
        return self._save(stay | {"status": "in"})

    @tool
    def leave(self, booking: int) -> str:
        """Check a guest out, and bill them."""
        stay = self._booking(booking, "in")
        amount = stay["nights"] * self._room(stay["room"])["price"]
        self.rows("INSERT INTO bills VALUES (?, ?)", booking, amount)
        self.rows("UPDATE rooms SET clean = 0 WHERE number = ?", stay["room"])
        self._save(stay | {"status": "left"})
        return f"The bill is {amount}. Room {stay['room']} is dirty."

    @tool
    def clean(self, room: int) -> str:
        """Have a room cleaned."""
        if self._is_occupied(self._room(room)["number"]):
            raise ValueError(f"A guest is still in room {room}.")
        self.rows("UPDATE rooms SET clean = 1 WHERE number = ?", room)
        return f"Room {room} is clean."

    def _guest(self, name: str) -> str:
        guest = self.row(
            "SELECT name FROM guests WHERE name = ?", as_name(name), otherwise="No guest has that name."
        )
        return guest["name"]

    def _room(self, number: int) -> Row:
        return self.row(
            "SELECT * FROM rooms WHERE number = ?", number, otherwise=f"There is no room {number}."
        )

    def _booking(self, number: int, *statuses: str) -> Row:
        """Return a booking, or refuse the call if `statuses` are given and it has none of them."""
        stay = self.row(
            "SELECT * FROM bookings WHERE id = ?", number, otherwise=f"There is no booking {number}."
        )
        if statuses and stay["status"] not in statuses:
            raise ValueError(f"That is not possible once a booking's status is '{stay['status']}'.")
        return stay

    def _is_occupied(self, room: int) -> bool:
        return bool(self.rows("SELECT 1 FROM bookings WHERE room = ? AND status = 'in'", room))

    def _require_fit(self, stay: Row) -> Row:
        """Return the stay, or refuse the call if its room is too small or is taken."""
        room = self._room(stay["room"])
        if stay["people"] > room["beds"]:
            raise ValueError("Room {number} has only {beds} beds.".format_map(room))
        overlapping = self.rows(_OVERLAPPING, stay["day"] + stay["nights"], stay["day"], stay["id"])
        if any(other["room"] == stay["room"] for other in overlapping):
            raise ValueError("Room {number} is taken then.".format_map(room))
        return stay

    def _save(self, stay: Row) -> str:
        columns = "room = :room, nights = :nights, people = :people, status = :status"
        self.db.execute(f"UPDATE bookings SET {columns} WHERE id = :id", stay)
        return _BOOKING.format_map(stay)


def _require_stay(day: int, nights: int, people: int) -> None:
    if nights < 1 or people < 1:
        raise ValueError("Nights and people must be 1 or more.")
    if day < TODAY or day + nights > LAST_DAY:
        raise ValueError(f"A stay must lie between day {TODAY} and day {LAST_DAY}.")
