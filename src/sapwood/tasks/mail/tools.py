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
    instructions = (
        "You look after the mail of the user who is signed in. "
        "Do what is asked and nothing else. If they lack the permission, decline."
    )
    schema, templates, claims = data.SCHEMA, TEMPLATES, CLAIMS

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
        self.rows(
            "UPDATE members SET unread = 0 WHERE thread = ? AND user = ?", thread, self._mine(thread)["user"]
        )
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
        me, other = self.rows("SELECT user FROM signed_in")[0]["user"], self._user_named(to)
        if other == me:
            raise ValueError("A thread needs someone else.")
        thread = self.rows("INSERT INTO threads (subject) VALUES (?) RETURNING id", _text(subject))[0]["id"]
        self.rows(
            "INSERT INTO members VALUES (?, ?, 'owner', 0, 0), (?, ?, 'writer', 1, 0)",
            thread,
            me,
            thread,
            other,
        )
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
        self.rows(
            "DELETE FROM members WHERE thread = ? AND user = ?",
            thread,
            self._mine(thread, "writer", "reader")["user"],
        )
        return f"You have left thread {thread}."

    @tool
    def archive(self, thread: int) -> str:
        """Take a thread out of the inbox."""
        self.rows(
            "UPDATE members SET archived = 1 WHERE thread = ? AND user = ?",
            thread,
            self._mine(thread)["user"],
        )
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
        """To anyone else, a thread does not exist."""
        mine = self.row(f"{_MINE} AND id = ?", thread, otherwise=f"You have no thread {thread}.")
        if roles and mine["role"] not in roles:
            raise ValueError(f"A thread's {mine['role']} may not do that.")
        return mine

    def _user_named(self, name: str) -> str:
        return self.row(
            "SELECT name FROM users WHERE name = ?", as_name(name), otherwise="No user has that name."
        )["name"]

    def _other_than_the_owner(self, thread: int, name: str) -> str:
        if (user := self._user_named(name)) == self._mine(thread, "owner")["user"]:
            raise ValueError("The owner stays the owner.")
        return user


def _listed(threads: list[Row]) -> str:
    lines = [
        "Thread {id}: {subject}, {role}".format_map(one)
        + ", unread" * one["unread"]
        + ", locked" * one["locked"]
        + "."
        for one in threads
    ]
    return "\n".join(lines) or "There are none."


def _text(given: str) -> str:
    """Without the quotes or the full stop that a request puts around it."""
    if not (text := given.strip(' ."')):
        raise ValueError("Give some text.")
    return text
