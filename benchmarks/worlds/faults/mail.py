"""Faults in the team's mail."""

from typing import Literal

from benchmarks.worlds.faults.planting import changed, edited, populated
from sapwood import tool
from sapwood.tasks.mail import Mail


class OwnersMissing(Mail):
    """The last six threads have no owner among their members."""

    kind = "data"
    populate = populated(Mail, "DELETE FROM members WHERE role = 'owner' AND thread > 54")


class FlagsAsText(Mail):
    """Some open threads have the text 'false' in `locked`, as from a CSV file."""

    kind = "data"
    populate = populated(Mail, "UPDATE threads SET locked = 'false' WHERE NOT locked AND id % 9 = 0")


class WrongUserSignedIn(Mail):
    """The set-up for leaving a thread signs in its owner, and not the user who asks."""

    kind = "data"
    templates = changed(
        Mail,
        "leave",
        setup="UPDATE signed_in SET user = (SELECT user FROM members WHERE thread = :id AND role = 'owner')",
    )


class ArchiveForEveryone(Mail):
    """`archive` takes the thread out of every member's inbox."""

    kind = "broken tool"

    @tool
    def archive(self, thread: int) -> str:
        """Take a thread out of the inbox."""
        self.rows("UPDATE members SET archived = 1 WHERE thread = ?", self._mine(thread)["id"])
        return f"Thread {thread} is archived."


class ReadDropsNewest(Mail):
    """`read` leaves out a thread's newest message."""

    kind = "broken tool"

    @tool
    def read(self, thread: int) -> str:
        """Show a thread's messages, and mark it as read."""
        return "\n".join(super().read(thread).splitlines()[:-1])


class ReplyCutShort(Mail):
    """`reply` keeps only the first twelve characters of a message, and does not say so."""

    kind = "broken tool"

    @tool
    def reply(self, thread: int, body: str) -> str:
        """Write in a thread."""
        return super().reply(thread, body[:12])


class ShareIgnoresRole(Mail):
    """`share` makes no use of `role`, and everyone becomes a writer."""

    kind = "shallow tool"

    @tool
    def share(self, thread: int, user: str, role: Literal["reader", "writer"]) -> str:
        """Add someone to a thread as a reader or a writer, or change their role."""
        return super().share(thread, user, "writer")


class AnyoneReads(Mail):
    """`read` does not ask whether the user is a member of the thread."""

    kind = "shallow tool"

    @tool
    def read(self, thread: int) -> str:
        """Show a thread's messages, and mark it as read."""
        self.row("SELECT 1 FROM threads WHERE id = ?", thread, otherwise=f"You have no thread {thread}.")
        self.rows("UPDATE members SET unread = 0 WHERE thread = ? AND user IN signed_in", thread)
        messages = self.rows("SELECT * FROM messages WHERE thread = ? ORDER BY id", thread)
        return "\n".join(map("{sender}: {body}".format_map, messages))


class UnlockIsAStub(Mail):
    """`unlock` says that the thread is open, and leaves it locked."""

    kind = "shallow tool"

    @tool
    def unlock(self, thread: int) -> str:
        """Allow replies again."""
        self._mine(thread, "owner")
        return f"Thread {thread} is open."


class RoleUntold(Mail):
    """The request to add someone does not say whether as a reader or a writer."""

    kind = "task text"
    templates = edited(Mail, "share", "request", " as a {role}", "")


class ArchivingUntold(Mail):
    """The request to wind up a thread leaves out the last of its four steps."""

    kind = "task text"
    templates = edited(Mail, "wind up", "request", ", lock it and archive it", " and lock it")


class PlaceholderUnfilled(Mail):
    """The request to archive doubles its braces, and so shows `{id}` in the place of a number."""

    kind = "task text"
    templates = edited(Mail, "archive", "request", "{id}", "{{id}}")


class ReadingNotAllowed(Mail):
    """Reading a thread before replying marks it as read, which the goal does not allow."""

    kind = "verifier"
    templates = changed(Mail, "reply", allowed="")


class GoalLocksAll(Mail):
    """The goal for locking a thread asks for all of its owner's threads to be locked."""

    kind = "verifier"
    templates = edited(
        Mail,
        "lock",
        "required",
        "id = :id",
        "id IN (SELECT thread FROM members WHERE user = :user AND role = 'owner')",
    )


class RemovalUnchecked(Mail):
    """The goal for removing the reader only allows the removal, so that naming them is enough."""

    kind = "verifier"
    templates = changed(
        Mail,
        "remove the reader",
        required="",
        allowed="UPDATE members SET unread = 0 WHERE user = :user; "
        "DELETE FROM members WHERE thread = :id AND user = :other",
    )
