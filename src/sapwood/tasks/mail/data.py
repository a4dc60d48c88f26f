"""The mail service's tables, and the rows of its first state."""

import itertools
import random
import sqlite3

from sapwood.tasks.people import PEOPLE

SCHEMA = """
CREATE TABLE users (name TEXT PRIMARY KEY);
CREATE TABLE signed_in (user TEXT NOT NULL REFERENCES users);
CREATE TABLE threads (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    subject TEXT NOT NULL,
    locked INT NOT NULL DEFAULT 0
);
CREATE TABLE members (
    thread INT NOT NULL REFERENCES threads,
    user TEXT NOT NULL REFERENCES users,
    role TEXT NOT NULL CHECK (role IN ('owner', 'writer', 'reader')),
    unread INT NOT NULL DEFAULT 1,
    archived INT NOT NULL DEFAULT 0,
    PRIMARY KEY (thread, user)
);
CREATE TABLE messages (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    thread INT NOT NULL REFERENCES threads,
    sender TEXT NOT NULL REFERENCES users,
    body TEXT NOT NULL
);
"""
_TOPICS = "budget catering contract hiring launch lease picnic printer roadmap survey training travel".split()
_KINDS = "draft news plan questions review".split()


def populate(db: sqlite3.Connection) -> None:
    rng = random.Random("mail")
    db.executemany("INSERT INTO users VALUES (?)", [[name] for name in PEOPLE])
    db.execute("INSERT INTO signed_in VALUES (?)", PEOPLE[:1])
    subjects = [" ".join(words) for words in itertools.product(_TOPICS, _KINDS)]
    for thread, subject in enumerate(rng.sample(subjects, len(subjects)), 1):
        is_locked = thread % 5 == 0
        db.execute("INSERT INTO threads VALUES (?, ?, ?)", [thread, subject, is_locked])
        owner, writer, reader = rng.sample(PEOPLE, 3)
        for user, role in ((owner, "owner"), (writer, "writer"), (reader, "reader")):
            is_unread = user != writer  # who has sent the last message
            db.execute("INSERT INTO members VALUES (?, ?, ?, ?, 0)", [thread, user, role, is_unread])
        messages = [(owner, "Where do we meet?"), (writer, f"In room {rng.randrange(100, 500)}")]
        for sender, body in messages:
            db.execute("INSERT INTO messages (thread, sender, body) VALUES (?, ?, ?)", [thread, sender, body])
