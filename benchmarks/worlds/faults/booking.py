"""Faults in the hotel."""

from benchmarks.worlds.faults.planting import changed, edited, populated
from sapwood import tool
from sapwood.tasks.booking import Booking
from sapwood.tasks.booking.data import TODAY


class OverlappingStays(Booking):
    """Some stays that begin today last so long that they run into the room's next booking."""

    kind = "data"
    populate = populated(Booking, f"UPDATE bookings SET nights = 9 WHERE day = {TODAY} AND room > 300")


class RoundedPrices(Booking):
    """Prices are rounded down to tens, so that several rooms are the cheapest."""

    kind = "data"
    populate = populated(Booking, "UPDATE rooms SET price = price / 10 * 10")


class LastGuestStillIn(Booking):
    """The set-up of a check-in adds the guest who dirtied the room, and never checks them out."""

    kind = "data"
    templates = changed(
        Booking,
        "check in",
        setup=f"""
            INSERT INTO guests VALUES ('Quentin');
            INSERT INTO bookings (guest, room, day, nights, people, status)
            VALUES ('Quentin', :room, {TODAY - 2}, 2, 1, 'in');
            UPDATE rooms SET clean = 0 WHERE number = :room
        """,
    )


class PricesSortedAsText(Booking):
    """`vacancies` sorts prices as text, so that 120 comes before 60."""

    kind = "broken tool"

    @tool
    def vacancies(self, day: int, nights: int, people: int) -> str:
        """List the three cheapest free rooms."""
        super().vacancies(day, nights, people)  # for its refusals
        rooms = self.rows(
            "SELECT * FROM rooms WHERE beds >= ? AND number NOT IN "
            "(SELECT room FROM stays WHERE day < ? AND leaves > ?) ORDER BY CAST(price AS TEXT) LIMIT 3",
            people,
            day + nights,
            day,
        )
        return "\n".join(map("Room {number}: price {price}.".format_map, rooms)) or "None is free."


class MoveDirtiesOldRoom(Booking):
    """`move` marks the old room as dirty, though nobody has been in it."""

    kind = "broken tool"

    @tool
    def move(self, booking: int, room: int) -> str:
        """Move a booking to another room."""
        self.rows("UPDATE rooms SET clean = 0 WHERE number = ?", self._booking(booking)["room"])
        return super().move(booking, room)


class CleanCrashes(Booking):
    """`clean` names a column that does not exist, and crashes."""

    kind = "broken tool"

    @tool
    def clean(self, room: int) -> str:
        """Have a room cleaned."""
        if self._is_occupied(self._room(room)["number"]):
            raise ValueError(f"A guest is still in room {room}.")
        self.rows("UPDATE rooms SET clean = 1 WHERE room = ?", room)
        return f"Room {room} is clean."


class CancelAtAnyTime(Booking):
    """`cancel` does not look at the status, so a guest who is in can cancel."""

    kind = "shallow tool"

    @tool
    def cancel(self, booking: int) -> str:
        """Cancel a booking."""
        return self._save(self._booking(booking) | {"status": "cancelled"})


class VacanciesIgnorePeople(Booking):
    """`vacancies` makes no use of `people`."""

    kind = "shallow tool"

    @tool
    def vacancies(self, day: int, nights: int, people: int) -> str:
        """List the three cheapest free rooms."""
        return super().vacancies(day, nights, 1)


class ArriveInOccupiedRoom(Booking):
    """`arrive` does not ask whether the last guest has left the room."""

    kind = "shallow tool"

    @tool
    def arrive(self, booking: int) -> str:
        """Check a guest in."""
        stay = self._booking(booking, "booked")
        if stay["day"] != TODAY:
            raise ValueError(f"Booking {booking} does not begin today.")
        if not self._room(stay["room"])["clean"]:
            raise ValueError(f"Room {stay['room']} is dirty.")
        return self._save(stay | {"status": "in"})


class NightsUntold(Booking):
    """The request for a booking does not say for how many nights."""

    kind = "task text"
    templates = edited(Booking, "book", "request", "{nights} nights and ", "")


class WhichStay(Booking):
    """The request to cancel names no day, though most guests have two stays."""

    kind = "task text"
    templates = edited(Booking, "cancel by day", "request", " from day {day}", "")


class ExtensionAsTotal(Booking):
    """The request gives the nights to add as the stay's new length."""

    kind = "task text"
    templates = changed(
        Booking, "extend", request="I am {guest}. Change my stay from day {day} to {more} nights in all."
    )


class CheckOutLeavesRoomClean(Booking):
    """The goal of a check-out lacks that the room gets dirty."""

    kind = "verifier"
    templates = edited(
        Booking, "check out", "required", "UPDATE rooms SET clean = 0 WHERE number = :room", ""
    )


class AnyRoomWillDo(Booking):
    """The goal for a larger party ignores the room, so that it need not be the cheapest."""

    kind = "verifier"
    templates = changed(Booking, "larger party", ignored=["bookings.room"])


class FullRoomForbidden(Booking):
    """A party that just fills its room is counted among those which must be declined."""

    kind = "verifier"
    templates = edited(Booking, "too many people", "rows", "beds + 1 + id % 2", "beds + id % 2")
