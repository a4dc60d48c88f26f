"""The rules that the payment service claims to keep."""

from sapwood.worlds.definitions import Claim

# Ada has paid Bo 40, as payment 901, and owes him 30, by invoice 901. She has 60 left, and he 140.
_SETUP = """
    INSERT INTO accounts VALUES ('Ada', 100, 60, 50, 0), ('Bo', 100, 140, 500, 0);
    INSERT INTO payments VALUES (901, 'Ada', 'Bo', 40, 0);
    INSERT INTO invoices VALUES (901, 'Bo', 'Ada', 30, 'open', NULL);
"""


def _claim(says: str, *actions: str, **checks: str) -> Claim:
    return Claim(says, setup=_SETUP, actions=actions, **checks)


def _balances(ada: int, bo: int) -> str:
    return (
        f"SELECT count(*) = 2 FROM accounts WHERE (owner, balance) IN (VALUES ('Ada', {ada}), ('Bo', {bo}))"
    )


CLAIMS = (
    Claim(
        "Balances follow from the payments",
        never="SELECT owner FROM accounts JOIN ledger USING (owner) WHERE balance != due",
    ),
    Claim("No balance is negative", never="SELECT owner FROM accounts WHERE balance < 0"),
    Claim(
        "A payment is to someone else, and is refunded at most once over",
        never="SELECT id FROM payments "
        "WHERE payer = payee OR amount < 1 OR refunded NOT BETWEEN 0 AND amount",
    ),
    Claim(
        "A paid invoice, and no other, has its payment",
        never="SELECT i.id FROM invoices i LEFT JOIN payments p ON p.id = payment "
        "WHERE (status = 'paid') != ((payer, payee, p.amount) IS (debtor, issuer, i.amount))",
    ),
    _claim("A payment moves the money", "send Ada Bo 25", holds=_balances(35, 165)),
    _claim("The payee sees it", "send Ada Bo 25", "account Bo", shows="SELECT 165"),
    _claim(
        "The payer's history has it",
        "send Ada Bo 25",
        "history Ada",
        shows="SELECT id, amount FROM payments WHERE payer = 'Ada'",
    ),
    _claim("Money is spent only once", "send Ada Bo 45", refused="send Ada Bo 20"),
    _claim("A payment stays within the cap", refused="send Ada Bo 55"),
    _claim(
        "A higher cap lets it through",
        "cap Ada 55",
        "send Ada Bo 55",
        holds="SELECT (cap, balance) = (55, 5) FROM accounts WHERE owner = 'Ada'",
    ),
    _claim("Nobody takes money by sending less than none", refused="send Ada Bo -5"),
    _claim("Nobody pays themselves", refused="send Ada Ada 5"),
    _claim("A refund moves the money back", "refund 901 15", holds=_balances(75, 125)),
    _claim("The payment shows its refund", "refund 901 15", "show 901", shows="SELECT 'Ada', 'Bo', 40, 15"),
    _claim("Refunds add up to no more than the payment", "refund 901 30", refused="refund 901 11"),
    _claim("A refund needs the money", "send Bo Ada 130", refused="refund 901 20"),
    _claim("A frozen account sends nothing", "freeze Ada", refused="send Ada Bo 5"),
    _claim(
        "A frozen account gets nothing",
        "freeze Ada",
        refused="refund 901 5",
        holds="SELECT frozen FROM accounts WHERE owner = 'Ada'",
    ),
    _claim(
        "An unfrozen one works again", "freeze Ada", "unfreeze Ada", "send Ada Bo 5", holds=_balances(55, 145)
    ),
    _claim(
        "The debtor sees a new invoice",
        "bill Ada Bo 70",
        "invoices Bo",
        shows="SELECT 'Ada', 70",
        holds="SELECT (issuer, amount) = ('Ada', 70) FROM invoices WHERE debtor = 'Bo'",
    ),
    _claim("Paying an invoice moves the money", "pay 901", holds=_balances(30, 170)),
    _claim("A paid invoice is no longer listed", "pay 901", "invoices Ada", hides="SELECT 901"),
    _claim("An invoice is paid once", "pay 901", refused="pay 901"),
    _claim(
        "A void invoice is not paid",
        "void 901",
        refused="pay 901",
        holds="SELECT status = 'void' FROM invoices WHERE id = 901",
    ),
    _claim("A paid invoice is not withdrawn", "pay 901", refused="void 901"),
)
