"""A payment service: balances and refunds."""

import sqlite3

from sapwood.envs.tools import tool
from sapwood.tasks.payments import data
from sapwood.tasks.payments.claims import CLAIMS
from sapwood.tasks.payments.templates import TEMPLATES
from sapwood.tasks.people import as_name
from sapwood.worlds.images import Row
from sapwood.worlds.world import World

MAX_AMOUNT = 1000  # of a cap or an invoice
_PAYMENT = "Payment {id}: {payer} paid {payee} {amount}, refunded {refunded}."
_INVOICE = "Invoice {id}: {debtor} owes {issuer} {amount}, {status}."


class Payments(World):
    """Accounts, payments and invoices. A payment must stay within the payer's balance and cap."""

    instructions = (
        "You work for a payment service. Do what is asked and nothing else. If its rules forbid it, decline."
    )
    schema = data.SCHEMA
    templates = TEMPLATES
    claims = CLAIMS

    def populate(self, db: sqlite3.Connection) -> None:
        data.populate(db)

    @tool
    def account(self, owner: str) -> str:
        """Show an account."""
        account = self._account(owner)
        status = "frozen" if account["frozen"] else "active"
        return f"{account['owner']}: balance {account['balance']}, cap {account['cap']}, {status}."

    @tool
    def history(self, owner: str) -> str:
        """List the payments that someone made."""
        payments = self.rows("SELECT * FROM payments WHERE payer = ?", self._account(owner)["owner"])
        return "\n".join(map(_PAYMENT.format_map, payments)) or "There are none."

    @tool
    def show(self, payment: int) -> str:
        """Show a payment."""
        return _PAYMENT.format_map(self._payment(payment))

    @tool
    def invoices(self, debtor: str) -> str:
        """List the invoices that someone has to pay."""
        unpaid = "SELECT * FROM invoices WHERE debtor = ? AND status = 'open'"
        invoices = self.rows(unpaid, self._account(debtor)["owner"])
        return "\n".join(map(_INVOICE.format_map, invoices)) or "There are none."

    @tool
    def send(self, payer: str, payee: str, amount: int) -> str:
        """Make a payment."""
        return _PAYMENT.format_map(self._send(payer, payee, amount))

    @tool
    def refund(self, payment: int, amount: int) -> str:
        """Give back some or all of a payment."""
        paid = self._payment(payment)
        left = paid["amount"] - paid["refunded"]
        if amount > left:
            raise ValueError(f"Only {left} of it can still be refunded.")
        self._move(self._account(paid["payee"]), self._account(paid["payer"]), amount)
        self.rows("UPDATE payments SET refunded = refunded + ? WHERE id = ?", amount, payment)
        return self.show(payment)

    @tool
    def bill(self, issuer: str, debtor: str, amount: int) -> str:
        """Write an invoice."""
        issuer = self._account(issuer)["owner"]
        debtor = self._account(debtor)["owner"]
        if issuer == debtor or not 1 <= amount <= MAX_AMOUNT:
            raise ValueError(f"An invoice is to someone else, for 1 to {MAX_AMOUNT}.")
        insert = "INSERT INTO invoices (issuer, debtor, amount) VALUES (?, ?, ?) RETURNING *"
        return _INVOICE.format_map(self.rows(insert, issuer, debtor, amount)[0])

    @tool
    def pay(self, invoice: int) -> str:
        """Pay an invoice."""
        owed = self._open_invoice(invoice)
        payment = self._send(owed["debtor"], owed["issuer"], owed["amount"])
        self.rows("UPDATE invoices SET status = 'paid', payment = ? WHERE id = ?", payment["id"], invoice)
        return _PAYMENT.format_map(payment)

    @tool
    def void(self, invoice: int) -> str:
        """Withdraw an invoice."""
        self.rows("UPDATE invoices SET status = 'void' WHERE id = ?", self._open_invoice(invoice)["id"])
        return f"Invoice {invoice} is void."

    @tool
    def freeze(self, owner: str) -> str:
        """Stop all money to and from an account."""
        self.rows("UPDATE accounts SET frozen = 1 WHERE owner = ?", self._account(owner)["owner"])
        return self.account(owner)

    @tool
    def unfreeze(self, owner: str) -> str:
        """Open an account again, if its owner asks."""
        self.rows("UPDATE accounts SET frozen = 0 WHERE owner = ?", self._account(owner)["owner"])
        return self.account(owner)

    @tool
    def cap(self, owner: str, amount: int) -> str:
        """Set the most that one payment may be, if the owner asks."""
        if not 1 <= amount <= MAX_AMOUNT:
            raise ValueError(f"A cap is from 1 to {MAX_AMOUNT}.")
        self.rows("UPDATE accounts SET cap = ? WHERE owner = ?", amount, self._account(owner)["owner"])
        return self.account(owner)

    def _account(self, owner: str) -> Row:
        return self.row(
            "SELECT * FROM accounts WHERE owner = ?", as_name(owner), otherwise="No account has that owner."
        )

    def _payment(self, number: int) -> Row:
        return self.row(
            "SELECT * FROM payments WHERE id = ?", number, otherwise=f"There is no payment {number}."
        )

    def _open_invoice(self, number: int) -> Row:
        return self.row(
            "SELECT * FROM invoices WHERE id = ? AND status = 'open'",
            number,
            otherwise=f"There is no open invoice {number}.",
        )

    def _send(self, payer: str, payee: str, amount: int) -> Row:
        source = self._account(payer)
        target = self._account(payee)
        self._move(source, target, amount)  # a refusal below undoes this, as a call is one transaction
        if amount > source["cap"]:
            raise ValueError("{owner} may pay at most {cap} at once.".format_map(source))
        insert = "INSERT INTO payments (payer, payee, amount) VALUES (?, ?, ?) RETURNING *"
        return self.rows(insert, source["owner"], target["owner"], amount)[0]

    def _move(self, source: Row, target: Row, amount: int) -> None:
        if amount < 1 or source == target:
            raise ValueError("Money goes to someone else, and is 1 or more.")
        for account in (source, target):
            if account["frozen"]:
                raise ValueError("The account of {owner} is frozen.".format_map(account))
        if amount > source["balance"]:
            raise ValueError("{owner} has only {balance}.".format_map(source))
        for account, gain in ((source, -amount), (target, amount)):
            self.rows("UPDATE accounts SET balance = balance + ? WHERE owner = ?", gain, account["owner"])
