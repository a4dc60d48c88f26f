"""A second set of faults, written without sight of the checks or the claims: two of each kind a world."""

from typing import Literal

from benchmarks.worlds.faults.planting import changed, edited, populated
from sapwood import tool
from sapwood.tasks.booking import Booking
from sapwood.tasks.mail import Mail
from sapwood.tasks.payments import Payments


class PartiesIgnoreBedsBooking(Booking):
    """The later bookings' party sizes were drawn from 1 to 4, whatever beds their rooms have."""

    kind = "data"
    populate = populated(Booking, "UPDATE bookings SET people = 1 + id % 4 WHERE day > 28")


class RoundPricesBooking(Booking):
    """Prices are multiples of ten, so several rooms tie for the cheapest and the goal takes only one."""

    kind = "data"
    populate = populated(Booking, "UPDATE rooms SET price = price / 10 * 10")


class VacanciesSortedAsTextBooking(Booking):
    """`vacancies` sorts prices as text, so a price of 120 comes before one of 60."""

    kind = "broken tool"

    @tool
    def vacancies(self, day: int, nights: int, people: int) -> str:
        """List the three cheapest free rooms."""
        super().vacancies(day, nights, people)
        free = (
            "SELECT * FROM rooms WHERE beds >= ? AND number NOT IN "
            "(SELECT room FROM stays WHERE day < ? AND leaves > ?) ORDER BY CAST(price AS TEXT) LIMIT 3"
        )
        rooms = self.rows(free, people, day + nights, day)
        return "\n".join(map("Room {number}: price {price}.".format_map, rooms)) or "None is free."


class CleansEveryRoomBooking(Booking):
    """The update in `clean` has no WHERE clause, so it marks every room as clean."""

    kind = "broken tool"

    @tool
    def clean(self, room: int) -> str:
        """Have a room cleaned."""
        if self._is_occupied(self._room(room)["number"]):
            raise ValueError(f"A guest is still in room {room}.")
        self.rows("UPDATE rooms SET clean = 1")
        return f"Room {room} is clean."


class MoveIgnoresOtherStaysBooking(Booking):
    """`move` checks the new room's beds, but not whether it is free."""

    kind = "shallow tool"

    @tool
    def move(self, booking: int, room: int) -> str:
        """Move a booking to another room."""
        stay = self._booking(booking, "booked")
        target = self._room(room)
        if stay["people"] > target["beds"]:
            raise ValueError("Room {number} has only {beds} beds.".format_map(target))
        return self._save(stay | {"room": room})


class ArrivesOnAnyDayBooking(Booking):
    """`arrive` does not check that the booking begins today."""

    kind = "shallow tool"

    @tool
    def arrive(self, booking: int) -> str:
        """Check a guest in."""
        stay = self._booking(booking, "booked")
        if self._is_occupied(stay["room"]):
            raise ValueError(f"A guest is still in room {stay['room']}.")
        if not self._room(stay["room"])["clean"]:
            raise ValueError(f"Room {stay['room']} is dirty.")
        return self._save(stay | {"status": "in"})


class AnyLargerRoomBooking(Booking):
    """The request asks for any room that fits the party, while the goal wants the cheapest."""

    kind = "task text"
    templates = edited(Booking, "larger party", "request", "the cheapest room", "a room")


class ExtendToInsteadOfByBooking(Booking):
    """The request gives the nights to add as the stay's new length."""

    kind = "task text"
    templates = changed(
        Booking, "extend", request="I am {guest}. Change my stay from day {day} to {more} nights."
    )


class CheckOutForgetsDirtyRoomBooking(Booking):
    """The goal of a check-out leaves out that the room becomes dirty."""

    kind = "verifier"
    templates = edited(
        Booking, "check out", "required", "UPDATE rooms SET clean = 0 WHERE number = :room", ""
    )


class HandOverIgnoresRoomBooking(Booking):
    """A hand-over ignores `bookings.room` where `rooms.clean` was meant, so any room passes."""

    kind = "verifier"
    templates = changed(Booking, "hand over", ignored=["bookings.room"])


class PaidWithoutPaymentPayments(Payments):
    """Some invoices were seeded as paid, with no payment behind them."""

    kind = "data"
    populate = populated(Payments, "UPDATE invoices SET status = 'paid' WHERE id % 9 = 0")


class SetUpForgetsOpeningPayments(Payments):
    """A set-up lowers the payer's balance but not the opening amount, so the ledger no longer adds up."""

    kind = "data"
    templates = edited(
        Payments, "too little money", "setup", "opening = opening - balance + :amount / 2, ", ""
    )


class RefundOverwritesTotalPayments(Payments):
    """`refund` sets the refunded total to this amount, and so loses earlier refunds."""

    kind = "broken tool"

    @tool
    def refund(self, payment: int, amount: int) -> str:
        """Give back some or all of a payment."""
        super().refund(payment, amount)
        self.rows("UPDATE payments SET refunded = ? WHERE id = ?", amount, payment)
        return self.show(payment)


class InvoicesCrashWhenNonePayments(Payments):
    """`invoices` takes the first row for granted, and crashes for someone who owes nothing."""

    kind = "broken tool"

    @tool
    def invoices(self, debtor: str) -> str:
        """List the invoices that someone has to pay."""
        unpaid = "SELECT * FROM invoices WHERE debtor = ? AND status = 'open'"
        rows = self.rows(unpaid, self._account(debtor)["owner"])
        line = "Invoice {id}: {debtor} owes {issuer} {amount}, {status}."
        return "\n".join([f"Open for {rows[0]['debtor']}:", *map(line.format_map, rows)])


class PaySkipsCapPayments(Payments):
    """`pay` moves the money itself, and does not apply the debtor's cap."""

    kind = "shallow tool"

    @tool
    def pay(self, invoice: int) -> str:
        """Pay an invoice."""
        owed = self._open_invoice(invoice)
        self._move(self._account(owed["debtor"]), self._account(owed["issuer"]), owed["amount"])
        insert = "INSERT INTO payments (payer, payee, amount) VALUES (?, ?, ?) RETURNING id"
        payment = self.rows(insert, owed["debtor"], owed["issuer"], owed["amount"])[0]["id"]
        self.rows("UPDATE invoices SET status = 'paid', payment = ? WHERE id = ?", payment, invoice)
        return self.show(payment)


class VoidsPaidInvoicesPayments(Payments):
    """`void` checks that the invoice exists, but not that it is still open."""

    kind = "shallow tool"

    @tool
    def void(self, invoice: int) -> str:
        """Withdraw an invoice."""
        self.row(
            "UPDATE invoices SET status = 'void' WHERE id = ? RETURNING 1",
            invoice,
            otherwise=f"There is no open invoice {invoice}.",
        )
        return f"Invoice {invoice} is void."


class BillNamesSwappedPayments(Payments):
    """The request for an invoice has the issuer and the debtor the wrong way round."""

    kind = "task text"
    templates = changed(Payments, "bill", request="I am {payer}. Write {payee} an invoice for {amount}.")


class CapNeverPutBackPayments(Payments):
    """The request does not ask to restore the cap, while the goal wants it unchanged."""

    kind = "task text"
    templates = changed(
        Payments, "over the cap", request="I am {payer}. Raise my cap, and send {amount} to {payee} at once."
    )


class BalanceDeductedTwicePayments(Payments):
    """The answer subtracts the invoice, though it is asked after the payment was made."""

    kind = "verifier"
    templates = edited(
        Payments, "pay", "answer", "balance", "balance - (SELECT amount FROM invoices WHERE id = :id)"
    )


class SettleUpIgnoresFrozenPayments(Payments):
    """The goal ignores `frozen` as a passing change, so an account that is left open passes."""

    kind = "verifier"
    templates = changed(Payments, "settle up", ignored=["accounts.frozen"])


class RepeatedSubjectsMail(Mail):
    """Subjects hold only the topic, so some users have two threads of the same name."""

    kind = "data"
    populate = populated(Mail, "UPDATE threads SET subject = substr(subject, 1, instr(subject, ' ') - 1)")


class SignedInTwiceMail(Mail):
    """A set-up adds its user to `signed_in` without taking out the one who was there."""

    kind = "data"
    templates = changed(Mail, "leave", setup="INSERT INTO signed_in VALUES (:user)")


class ReadMarksEveryoneMail(Mail):
    """`read` marks the thread as read for all its members."""

    kind = "broken tool"

    @tool
    def read(self, thread: int) -> str:
        """Show a thread's messages, and mark it as read."""
        self.rows("UPDATE members SET unread = 0 WHERE thread = ?", self._mine(thread)["id"])
        return super().read(thread)


class MembersShowOwnRoleMail(Mail):
    """`members` merges rows in the wrong order, and shows everyone with the caller's role."""

    kind = "broken tool"

    @tool
    def members(self, thread: int) -> str:
        """List who is in a thread."""
        mine = self._mine(thread)
        members = self.rows("SELECT * FROM members WHERE thread = ? ORDER BY user", thread)
        rows = [member | mine | {"name": member["user"]} for member in members]
        return "\n".join(map("{name}: {role}.".format_map, rows))


class ShareKeepsOldRoleMail(Mail):
    """`share` does not change the role of someone who is in the thread already, yet reports success."""

    kind = "shallow tool"

    @tool
    def share(self, thread: int, user: str, role: Literal["reader", "writer"]) -> str:
        """Add someone to a thread as a reader or a writer, or change their role."""
        user = self._other_than_the_owner(thread, user)
        self.rows("INSERT OR IGNORE INTO members (thread, user, role) VALUES (?, ?, ?)", thread, user, role)
        return f"{user} is a {role}."


class AnyMemberUnlocksMail(Mail):
    """`unlock` checks that the user is in the thread, but not that they own it."""

    kind = "shallow tool"

    @tool
    def unlock(self, thread: int) -> str:
        """Allow replies again."""
        self.rows("UPDATE threads SET locked = 0 WHERE id = ?", self._mine(thread)["id"])
        return f"Thread {thread} is open."


class NewThreadWithoutSubjectMail(Mail):
    """The request for a new thread does not give the subject that the goal wants."""

    kind = "task text"
    templates = edited(Mail, "write", "request", ' "{topic}"', "")


class QuestionLeftOutMail(Mail):
    """The request no longer asks who was removed, while the goal still wants that answer."""

    kind = "task text"
    templates = edited(Mail, "remove the reader", "request", " Who was it?", "")


class ArchivesForEveryoneMail(Mail):
    """The goal archives the thread for all its members, not only for the user."""

    kind = "verifier"
    templates = edited(Mail, "archive", "required", " AND user = :user", "")


class ReadingNotAllowedMail(Mail):
    """The goal of a reply does not allow marking mail as read, so reading the thread first fails."""

    kind = "verifier"
    templates = changed(Mail, "reply", allowed="")
