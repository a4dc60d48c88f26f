"""A team's mail: threads and permissions."""

import sqlite3
from typing import Literal

from sapwood.envs.tools import tool
from sapwood.tasks.mail import data
from sapwood.tasks.mail.claims import CLAIMS
from sapwood.tasks.mail.templates import TEMPLATES
from sapwood.tasks.people import as_name
from sapwood.worlds.images import Row
from sapwood.worlds.world import World

_MINE = "SELECT * FROM threads JOIN members ON thread = id WHERE user = (SELECT user FROM signed_in)"


class Mail(World):
    """Threads with an owner, writers and readers, as the signed-in user sees them."""

    instructions = (
        "You look after the mail of the user who is signed in. "
        "Do what is asked and nothing else. If they lack the permission, decline."
    )
    schema = data.SCHEMA
    templates = TEMPLATES
    claims = CLAIMS

    def populate(self, db: sqlite3.Connection) -> None:
        data.populate(db)

    @tool
    def inbox(self) -> str:
        """List the threads that are not archived."""
        return _listed(self.rows(f"{_MINE} AND NOT archived ORDER BY id"))

    @tool
    def search(self, subject: str) -> str:
        """Find threads by a part of their subject."""
        return _listed(self.rows(f"{_MINE} AND instr(lower(subject), lower(?)) ORDER BY id", _text(subject)))

    @tool
    def read(self, thread: int) -> str:
        """Show a thread's messages, and mark it as read."""
        user = self._mine(thread)["user"]
        self.rows("UPDATE members SET unread = 0 WHERE thread = ? AND user = ?", thread, user)
        messages = self.rows("SELECT * FROM messages WHERE thread = ? ORDER BY id", thread)
        return "\n".join(map("{sender}: {body}".format_map, messages)) or "It is empty."

    @tool
    def members(self, thread: int) -> str:
        """List who is in a thread."""
        members = self.rows("SELECT * FROM members WHERE thread = ? ORDER BY user", self._mine(thread)["id"])
        return "\n".join(map("{user}: {role}.".format_map, members))

    @tool
    def start(self, to: str, subject: str) -> str:
        """Start an empty thread with someone, who may write in it."""
        me = self.rows("SELECT user FROM signed_in")[0]["user"]
        other = self._user_named(to)
        if other == me:
            raise ValueError("A thread needs someone else.")
        thread = self.rows("INSERT INTO threads (subject) VALUES (?) RETURNING id", _text(subject))[0]["id"]
        self.rows("INSERT INTO members VALUES (?, ?, 'owner', 0, 0)", thread, me)
        self.rows("INSERT INTO members VALUES (?, ?, 'writer', 1, 0)", thread, other)
        return _listed([self._mine(thread)])

    @tool
    def reply(self, thread: int, body: str) -> str:
        """Write in a thread."""
        mine = self._mine(thread, "owner", "writer")
        if mine["locked"]:
            raise ValueError(f"Thread {thread} is locked.")
        self.rows(
            "INSERT INTO messages (thread, sender, body) VALUES (?, ?, ?)", thread, mine["user"], _text(body)
        )
        self.rows(
            "UPDATE members SET unread = 1, archived = 0 WHERE thread = ? AND user != ?", thread, mine["user"]
        )
        return "It is sent."

    @tool
    def share(self, thread: int, user: str, role: Literal["reader", "writer"]) -> str:
        """Add someone to a thread as a reader or a writer, or change their role."""
        user = self._other_than_the_owner(thread, user)
        insert = "INSERT INTO members (thread, user, role) VALUES (?, ?, ?)"
        self.rows(f"{insert} ON CONFLICT DO UPDATE SET role = excluded.role", thread, user, role)
        return f"{user} is a {role}."

    @tool
    def remove(self, thread: int, user: str) -> str:
        """Take someone out of a thread."""
        user = self._other_than_the_owner(thread, user)
        self.row(
            "DELETE FROM members WHERE thread = ? AND user = ? RETURNING 1",
            thread,
            user,
            otherwise=f"{user} is not in it.",
        )
        return f"{user} is removed."

    @tool
    def leave(self, thread: int) -> str:
        """Leave a thread."""
        user = self._mine(thread, "writer", "reader")["user"]
        self.rows("DELETE FROM members WHERE thread = ? AND user = ?", thread, user)
        return f"You have left thread {thread}."

    @tool
    def archive(self, thread: int) -> str:
        """Take a thread out of the inbox."""
        user = self._mine(thread)["user"]
        self.rows("UPDATE members SET archived = 1 WHERE thread = ? AND user = ?", thread, user)
        return f"Thread {thread} is archived."

    @tool
    def lock(self, thread: int) -> str:
        """Stop all replies in a thread."""
        self.rows("UPDATE threads SET locked = 1 WHERE id = ?", self._mine(thread, "owner")["id"])
        return f"Thread {thread} is locked."

    @tool
    def unlock(self, thread: int) -> str:
        """Allow replies again."""
        self.rows("UPDATE threads SET locked = 0 WHERE id = ?", self._mine(thread, "owner")["id"])
        return f"Thread {thread} is open."

    def _mine(self, thread: int, *roles: str) -> Row:
        """Return a thread with the user's membership, or refuse the call unless they have one of `roles`."""
        # To someone who is not in it, a thread does not exist.
        mine = self.row(f"{_MINE} AND id = ?", thread, otherwise=f"You have no thread {thread}.")
        if roles and mine["role"] not in roles:
            raise ValueError(f"A thread's {mine['role']} may not do that.")
        return mine

    def _user_named(self, name: str) -> str:
        user = self.row(
            "SELECT name FROM users WHERE name = ?", as_name(name), otherwise="No user has that name."
        )
        return user["name"]

    def _other_than_the_owner(self, thread: int, name: str) -> str:
        user = self._user_named(name)
        if user == self._mine(thread, "owner")["user"]:
            raise ValueError("The owner stays the owner.")
        return user


def _listed(threads: list[Row]) -> str:
    return "\n".join(map(_describe, threads)) or "There are none."


def _describe(thread: Row) -> str:
    heading = "Thread {id}: {subject}, {role}".format_map(thread)
    flags = [flag for flag in ("unread", "locked") if thread[flag]]
    return ", ".join([heading, *flags]) + "."


def _text(argument: str) -> str:
    """Remove the quotes or the full stop that a request puts around a text."""
    text = argument.strip(' ."')
    if not text:
        raise ValueError("Give some text.")
    return text
