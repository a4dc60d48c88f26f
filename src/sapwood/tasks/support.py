"""A shop's help desk: tools, and a customer whose goal the agent has to ask for."""

import copy
import random
from collections.abc import Awaitable, Iterator
from typing import Any

from sapwood import verifiers
from sapwood.chat.models import ChatModel
from sapwood.core.env import Move, Step, ToolCall
from sapwood.core.episode import Score
from sapwood.core.task import Task
from sapwood.envs.datasets.splits import generate_tasks
from sapwood.envs.simulated_user import user_reply
from sapwood.envs.tools import ToolEnv, tool
from sapwood.tasks.directory import CITIES, NAMES

ITEMS = "bicycle chair clock guitar kettle lamp mirror radio sofa tent".split()
GREETING = "Hello, I need help with an order."
FAREWELL = "GOODBYE"
TASKS = 1000
_CUSTOMER_PROMPT = (
    "You are a customer who writes to a shop's help desk. What you would say about your wish is: {wish} "
    f"Tell it when asked, in a sentence or two, and invent nothing. Once it is done, say only {FAREWELL}."
)


class Support(ToolEnv):
    """A conversation that is scored by the final orders. The customer is scripted, or the model `user`."""

    instructions = "You work at a shop's help desk. Ask the customer what they need, do it, and tell them."
    accepts_text = True

    def __init__(self, user: ChatModel | None = None) -> None:
        self.user = user

    def reset(self, task: Task, seed: int) -> str:
        self.task = task
        self.seed = seed
        self.orders: dict[str, dict[str, str]] = copy.deepcopy(task.data["orders"])
        self.dialogue: list[str] = []  # the agent's and the customer's messages in turn
        return GREETING

    @tool
    def find(self, name: str) -> str:
        """List a customer's orders."""
        orders = {number: order for number, order in self.orders.items() if order["name"] == name.strip(".")}
        if not orders:
            raise ValueError("No customer has that name.")
        return "\n".join(
            "Order {}: {item} to {city}, {status}.".format(number, **order)
            for number, order in orders.items()
        )

    @tool
    def cancel(self, order: int) -> str:
        """Cancel an order."""
        self._open_order(order)["status"] = "cancelled"
        return f"Order {order} is cancelled."

    @tool
    def redirect(self, order: int, city: str) -> str:
        """Send an order to another city."""
        self._open_order(order)["city"] = city.strip(".")
        return f"Order {order} goes to {city.strip('.')}."

    def on_text(self, text: str) -> Step | Awaitable[Step]:
        self.dialogue.append(text)
        if self.user and self.task.id != "example":
            return self._ask_customer(self.user)
        # The scripted customer says their wish first and to any question, and otherwise leaves.
        if len(self.dialogue) > 1 and "?" not in text:
            return Step(done=True)
        self.dialogue.append(self.task.data["wish"])
        return Step(self.dialogue[-1])

    def verify(self, task: Task) -> Score:
        wanted = copy.deepcopy(task.data["orders"])
        wanted[task.data["order"]] |= task.data["change"]
        return verifiers.state(self.orders, wanted)

    def snapshot(self) -> object:
        return copy.deepcopy((self.orders, self.dialogue))

    def restore(self, snapshot: Any) -> None:
        self.orders, self.dialogue = copy.deepcopy(snapshot)

    def tasks(self) -> Iterator[Task]:
        return generate_tasks(_draw, TASKS)

    def examples(self) -> list[Task]:
        rng = random.Random("examples")
        return [Task("example", _draw(rng, cancels)) for cancels in (False, True, False, True)]

    def reference(self, task: Task) -> list[Move]:
        number = task.data["order"]
        city = task.data["change"].get("city")
        if city:
            change = ToolCall("redirect", {"order": int(number), "city": city})
        else:
            change = ToolCall("cancel", {"order": int(number)})
        return [
            "What can I do for you?",
            ToolCall("find", {"name": task.data["orders"][number]["name"]}),
            change,
            "That is done.",
        ]

    def _open_order(self, number: int) -> dict[str, str]:
        order = self.orders.get(str(number))
        if order is None or order["status"] != "open":
            raise ValueError(f"There is no open order {number}.")
        return order

    async def _ask_customer(self, user: ChatModel) -> Step:
        wish = self.task.data["wish"]
        reply = await user_reply(user, _CUSTOMER_PROMPT.format(wish=wish), self.dialogue, self.seed)
        # An early farewell is no fault of the agent's, but it could provoke one. So the wish replaces it.
        if FAREWELL in reply and len(self.dialogue) == 1:
            reply = wish
        self.dialogue.append(reply)
        return Step(reply, done=FAREWELL in reply)


def _draw(rng: random.Random, cancels: bool | None = None) -> dict[str, Any]:
    """Draw two orders of the customer's and one of another's. The wish is about the first."""
    name, other = rng.sample(NAMES, 2)
    items = rng.sample(ITEMS, 3)
    *cities, new_city = rng.sample(CITIES, 4)
    numbers = [str(number) for number in rng.sample(range(10, 100), 3)]
    orders = {
        number: {"name": owner, "item": item, "city": city, "status": "open"}
        for number, owner, item, city in zip(numbers, (name, name, other), items, cities, strict=True)
    }
    if cancels is None:
        cancels = rng.random() < 0.5
    wish = f"cancel my {items[0]}" if cancels else f"send my {items[0]} to {new_city}"
    return {
        "orders": dict(sorted(orders.items())),
        "wish": f"I am {name}. Please {wish}.",
        "order": numbers[0],
        "change": {"status": "cancelled"} if cancels else {"city": new_city},
    }
