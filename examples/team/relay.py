"""A team of two: a clerk can read the ledger, and a teller must answer the customer."""

import random
from collections.abc import Iterator

from sapwood import Ask, Role, Score, Script, Task, Team, tool

NAMES = "Ada Ben Cleo Dan Eve Finn Gail Hugo".split()


class Bank(Team):
    # Each role has its own instructions, its own tools and its own conversation.
    roles = {
        "clerk": Role("Reply with balance NAME. Then tell the teller the number.", tools=["balance"]),
        "teller": Role("Tell the customer the balance. Reply with the number alone."),
    }

    def tasks(self) -> Iterator[Task]:
        for name in NAMES:
            for amount in random.Random(name).sample(range(10, 100), 60):
                yield Task(f"{name}-{amount}", {"name": name, "amount": amount})

    def play(self, task: Task, seed: int) -> Script:
        """Run one episode. Each `yield` asks a role, and gives back its reply."""
        customer = task.data["name"]
        self.ledger = {customer: task.data["amount"]}
        # An episode can end at its turn limit before both have replied, and is then still verified.
        self.note = ""
        self.answer = ""

        reply = yield Ask("clerk", f"The customer is {customer}.")
        self.note = reply.text
        reply = yield Ask("teller", f"The clerk says: {self.note}")
        self.answer = reply.text

    @tool
    def balance(self, name: str) -> str:
        """Look up a customer's balance."""
        return f"{name} has {self.ledger[name]}."

    def verify(self, task: Task) -> Score:
        """Score the team by the teller's answer, and give the clerk a reward of its own for its note."""
        amount = str(task.data["amount"])
        is_answer_right = self.answer.strip(" .") == amount
        is_note_right = amount in self.note
        return Score(float(is_answer_right), own={"clerk": float(is_note_right)})

    # The rest is optional.

    def reference(self, task: Task) -> list[str]:
        """Give the replies of a solution, in the order in which the roles make them."""
        amount = task.data["amount"]
        return [f"balance {task.data['name']}", f"It is {amount}.", str(amount)]

    def examples(self) -> list[Task]:
        """Give tasks whose reference solutions go into the prompts as few-shot examples."""
        return [Task("example", {"name": "Zoe", "amount": 57})]
