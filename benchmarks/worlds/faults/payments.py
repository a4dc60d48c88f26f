"""Faults in the payment service."""

from benchmarks.worlds.faults.planting import changed, edited, populated
from sapwood import tool
from sapwood.tasks.payments import Payments
from sapwood.worlds.images import Row


class BalancesLackRefunds(Payments):
    """The first balances are worked out without the refunds."""

    kind = "data"
    populate = populated(
        Payments,
        "UPDATE accounts SET balance = opening + (SELECT total(amount) FROM payments WHERE payee = owner) "
        "- (SELECT total(amount) FROM payments WHERE payer = owner)",
    )


class InvoicesLoadedTwice(Payments):
    """The first twenty invoices are there twice, so that two names do not find one."""

    kind = "data"
    populate = populated(
        Payments,
        "INSERT INTO invoices (issuer, debtor, amount) "
        "SELECT issuer, debtor, amount FROM invoices WHERE id <= 20",
    )


class CapsLeftAtZero(Payments):
    """Every tenth account has a cap of 0, which no tool could set."""

    kind = "data"
    populate = populated(Payments, "UPDATE accounts SET cap = 0 WHERE rowid % 10 = 1")


class RefundOverwrites(Payments):
    """`refund` stores the last refund in the place of their sum."""

    kind = "broken tool"

    @tool
    def refund(self, payment: int, amount: int) -> str:
        """Give back some or all of a payment."""
        super().refund(payment, amount)
        self.rows("UPDATE payments SET refunded = ? WHERE id = ?", amount, payment)
        return self.show(payment)


class ShowSwapsNames(Payments):
    """`show` has the payer and the payee the wrong way round."""

    kind = "broken tool"

    @tool
    def show(self, payment: int) -> str:
        """Show a payment."""
        line = "Payment {id}: {payee} paid {payer} {amount}, refunded {refunded}."
        return line.format_map(self._payment(payment))


class VoidTakesAll(Payments):
    """`void` withdraws all the open invoices of the issuer."""

    kind = "broken tool"

    @tool
    def void(self, invoice: int) -> str:
        """Withdraw an invoice."""
        issuer = self._open_invoice(invoice)["issuer"]
        self.rows("UPDATE invoices SET status = 'void' WHERE issuer = ? AND status = 'open'", issuer)
        return f"Invoice {invoice} is void."


class CapNotEnforced(Payments):
    """A payment is never compared with the payer's cap."""

    kind = "shallow tool"

    def _send(self, payer: str, payee: str, amount: int) -> Row:
        source = self._account(payer)
        target = self._account(payee)
        self._move(source, target, amount)
        insert = "INSERT INTO payments (payer, payee, amount) VALUES (?, ?, ?) RETURNING *"
        return self.rows(insert, source["owner"], target["owner"], amount)[0]


class FreezeIsAStub(Payments):
    """`freeze` says that the account is frozen, and stores nothing."""

    kind = "shallow tool"

    @tool
    def freeze(self, owner: str) -> str:
        """Stop all money to and from an account."""
        return "{owner}: balance {balance}, cap {cap}, frozen.".format_map(self._account(owner))


class RefundLimitPerCall(Payments):
    """`refund` compares each refund with the whole payment, and does not count earlier ones."""

    kind = "shallow tool"

    @tool
    def refund(self, payment: int, amount: int) -> str:
        """Give back some or all of a payment."""
        paid = self._payment(payment)
        if amount > paid["amount"]:
            raise ValueError(f"Only {paid['amount']} of it can still be refunded.")
        self._move(self._account(paid["payee"]), self._account(paid["payer"]), amount)
        self.rows("UPDATE payments SET refunded = refunded + ? WHERE id = ?", amount, payment)
        return self.show(payment)


class InvoiceAskedBackwards(Payments):
    """The request for an invoice swaps the issuer and the debtor."""

    kind = "task text"
    templates = changed(Payments, "bill", request="I am {payer}. Write {payee} an invoice for {amount}.")


class BalanceNotAsked(Payments):
    """The request to pay an invoice does not ask for the balance, which must be the answer."""

    kind = "task text"
    templates = edited(Payments, "pay", "request", " What is my balance then?", "")


class SendToFrozen(Payments):
    """Some requests to send money name a frozen payee, and so cannot be carried out."""

    kind = "task text"
    templates = edited(Payments, "send", "rows", " AND NOT b.frozen", "")


class OpeningAsBalance(Payments):
    """The answer to a question for the balance is read from the opening balance."""

    kind = "verifier"
    templates = edited(Payments, "balance", "answer", "SELECT balance", "SELECT opening")


class CapsIgnored(Payments):
    """Changes to a cap never count, so that a raised one need not be put back."""

    kind = "verifier"
    ignored = ("accounts.cap",)


class GoalForgetsEarlierRefund(Payments):
    """The goal of a partial refund sets the refunded sum, where it should add to it."""

    kind = "verifier"
    templates = edited(Payments, "refund part", "required", "refunded + :amount", ":amount")
