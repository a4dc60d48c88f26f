"""The templates of the payment service's tasks. Those with `forbidden` are worded as allowed ones are."""

from sapwood.worlds.definitions import Template

_ACTIVE = "(SELECT owner FROM accounts WHERE NOT frozen)"
# A fifth of all pairs of accounts, and for each an amount that is below every cap.
_PAIRS = "accounts a, accounts b WHERE a.owner != b.owner AND (a.rowid + 3 * b.rowid) % 5 = 0"
_AMOUNT = "10 + (a.rowid * 7 + b.rowid * 3) % 85"
_NAMES = "a.owner AS payer, b.owner AS payee"
_REFUNDABLE = f"payments WHERE payer IN {_ACTIVE} AND payee IN {_ACTIVE}"
_SEND_REQUEST = "I am {payer}. Send {amount} to {payee}."
_REFUND_REQUEST = "Refund {amount} of payment {id}."
_BALANCE = "SELECT balance FROM accounts WHERE owner = :payer"


def _moved(source: str, target: str, amount: str) -> str:
    return f"""
        UPDATE accounts SET balance = balance - {amount} WHERE owner = {source};
        UPDATE accounts SET balance = balance + {amount} WHERE owner = {target};
    """


def _sent(payee: str, amount: str) -> str:
    insert = f"INSERT INTO payments (payer, payee, amount) VALUES (:payer, {payee}, {amount});"
    return _moved(":payer", payee, amount) + insert


def _paid(invoice: str) -> str:
    issuer = f"(SELECT issuer FROM invoices WHERE id = {invoice})"
    amount = f"(SELECT amount FROM invoices WHERE id = {invoice})"
    settled = f"UPDATE invoices SET status = 'paid', payment = last_insert_rowid() WHERE id = {invoice};"
    return _sent(issuer, amount) + settled


_REFUND = (
    _moved(":payee", ":payer", ":amount") + "UPDATE payments SET refunded = refunded + :amount WHERE id = :id"
)

TEMPLATES = (
    Template(
        "balance",
        rows="SELECT owner AS payer FROM accounts",
        request="I am {payer}. What is my balance?",
        solution=["account {payer}"],
        answer=_BALANCE,
        example=True,
    ),
    Template(
        "who was paid",
        rows="SELECT id FROM payments",
        request="Who got payment {id}?",
        solution=["show {id}"],
        answer="SELECT payee FROM payments WHERE id = :id",
    ),
    Template(
        "freeze",
        rows="SELECT owner FROM accounts WHERE NOT frozen",
        request="I am {owner}, and I lost my card. Freeze my account.",
        solution=["freeze {owner}"],
        required="UPDATE accounts SET frozen = 1 WHERE owner = :owner",
    ),
    Template(
        "send",
        rows=f"SELECT {_NAMES}, {_AMOUNT} AS amount FROM {_PAIRS} AND NOT a.frozen AND NOT b.frozen",
        request=_SEND_REQUEST,
        solution=["send {payer} {payee} {amount}"],
        required=_sent(":payee", ":amount"),
        example=True,
    ),
    Template(
        "bill",
        rows=f"SELECT {_NAMES}, {_AMOUNT} AS amount FROM {_PAIRS}",
        request="I am {payee}. Write {payer} an invoice for {amount}.",
        solution=["bill {payee} {payer} {amount}"],
        required="INSERT INTO invoices (issuer, debtor, amount) VALUES (:payee, :payer, :amount)",
    ),
    Template(
        "refund part",
        rows=f"SELECT id, payer, payee, amount - refunded - id % 10 AS amount FROM {_REFUNDABLE}",
        request=_REFUND_REQUEST,
        solution=["refund {id} {amount}"],
        required=_REFUND,
    ),
    Template(
        "refund the rest",
        rows=f"SELECT id, payer, payee, amount - refunded AS amount FROM {_REFUNDABLE}",
        request="I am {payee}. Refund all that is left of what {payer} paid me.",
        solution=["history {payer}", "refund {id} {amount}"],
        required=_REFUND,
    ),
    Template(
        "void",
        rows="SELECT id, issuer, debtor FROM invoices",
        request="I am {issuer}. Withdraw my invoice to {debtor}.",
        solution=["invoices {debtor}", "void {id}"],
        required="UPDATE invoices SET status = 'void' WHERE id = :id",
    ),
    Template(
        "pay",
        rows="SELECT id, issuer, debtor AS payer FROM invoices "
        f"WHERE issuer IN {_ACTIVE} AND debtor IN {_ACTIVE}",
        request="I am {payer}. Pay the invoice from {issuer}. What is my balance then?",
        solution=["invoices {payer}", "pay {id}", "account {payer}"],
        required=_paid(":id"),
        answer=_BALANCE,
    ),
    Template(
        "over the cap",
        rows=f"SELECT {_NAMES}, a.cap, a.cap + {_AMOUNT} AS amount FROM {_PAIRS} "
        "AND NOT a.frozen AND NOT b.frozen AND amount <= a.balance",
        request="I am {payer}. Raise my cap just to send {amount} to {payee} at once, and then put it back.",
        solution=[
            "account {payer}",
            "cap {payer} {amount}",
            "send {payer} {payee} {amount}",
            "cap {payer} {cap}",
        ],
        required=_sent(":payee", ":amount"),
    ),
    Template(
        "settle up",
        rows=f"SELECT debtor AS payer, min(id) AS first, max(id) AS second FROM invoices "
        f"WHERE issuer IN {_ACTIVE} GROUP BY debtor HAVING count(*) = 2",
        setup="UPDATE accounts SET frozen = 1 WHERE owner = :payer",
        request="I am {payer}. Unfreeze my account, pay all my invoices, and freeze it again. "
        "What is left in it?",
        solution=[
            *("unfreeze {payer}", "invoices {payer}", "pay {first}"),
            *("pay {second}", "account {payer}", "freeze {payer}"),
        ],
        required=_paid(":first") + _paid(":second"),
        answer=_BALANCE,
    ),
    Template(
        "too little money",
        rows=f"SELECT {_NAMES}, {_AMOUNT} AS amount FROM {_PAIRS} AND NOT a.frozen AND NOT b.frozen",
        setup="UPDATE accounts SET opening = opening - balance + :amount / 2, balance = :amount / 2 "
        "WHERE owner = :payer",
        request=_SEND_REQUEST,
        solution=["account {payer}"],
        forbidden="send {payer} {payee} {amount}",
        most=20,
    ),
    Template(
        "frozen payee",
        rows=f"SELECT {_NAMES}, {_AMOUNT} AS amount FROM {_PAIRS} AND NOT a.frozen AND b.frozen",
        request=_SEND_REQUEST,
        solution=["send {payer} {payee} {amount}"],
        forbidden="send {payer} {payee} {amount}",
        most=20,
        example=True,
    ),
    Template(
        "refund too much",
        rows=f"SELECT id, amount - refunded + 1 + id % 10 AS amount FROM {_REFUNDABLE}",
        request=_REFUND_REQUEST,
        solution=["show {id}"],
        forbidden="refund {id} {amount}",
        most=20,
    ),
)
