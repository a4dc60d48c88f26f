"""The payment service's tables, and the rows of its first state."""

import random
import sqlite3

from sapwood.tasks.people import PEOPLE

SCHEMA = """
CREATE TABLE accounts (
    owner TEXT PRIMARY KEY,
    opening INT NOT NULL,
    balance INT NOT NULL,
    cap INT NOT NULL,
    frozen INT NOT NULL DEFAULT 0
);
CREATE TABLE payments (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    payer TEXT NOT NULL REFERENCES accounts,
    payee TEXT NOT NULL REFERENCES accounts,
    amount INT NOT NULL,
    refunded INT NOT NULL DEFAULT 0
);
CREATE TABLE invoices (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    issuer TEXT NOT NULL REFERENCES accounts,
    debtor TEXT NOT NULL REFERENCES accounts,
    amount INT NOT NULL,
    status TEXT NOT NULL DEFAULT 'open' CHECK (status IN ('open', 'paid', 'void')),
    payment INT REFERENCES payments
);
CREATE VIEW ledger AS SELECT owner, opening
    + (SELECT total(amount - refunded) FROM payments WHERE payee = owner)
    - (SELECT total(amount - refunded) FROM payments WHERE payer = owner) AS due
FROM accounts;
"""


def populate(db: sqlite3.Connection) -> None:
    rng = random.Random("payments")
    for index, owner in enumerate(PEOPLE):
        opening = rng.randrange(400, 900)
        cap = rng.choice([100, 150, 200, 250])
        is_frozen = index % 6 == 5
        db.execute("INSERT INTO accounts VALUES (?, ?, 0, ?, ?)", [owner, opening, cap, is_frozen])
    for owner in PEOPLE:
        # All different, so that two names are enough to find a payment or an invoice.
        first, second, *issuers = rng.sample([other for other in PEOPLE if other != owner], 4)
        for payee, refunded in ((first, 0), (second, rng.choice([0, 5, 10]))):
            payment = [owner, payee, rng.randrange(20, 90), refunded]
            db.execute("INSERT INTO payments (payer, payee, amount, refunded) VALUES (?, ?, ?, ?)", payment)
        for issuer in issuers:
            invoice = [issuer, owner, rng.randrange(10, 90)]
            db.execute("INSERT INTO invoices (issuer, debtor, amount) VALUES (?, ?, ?)", invoice)
    db.execute("UPDATE accounts SET balance = (SELECT due FROM ledger WHERE ledger.owner = accounts.owner)")
