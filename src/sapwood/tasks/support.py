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
_ROLE = (
    "You are a customer who writes to a shop's help desk. What you would say about your wish is: {wish} "
    f"Tell it when asked, in a sentence or two, and invent nothing. Once it is done, say only {FAREWELL}."
)


class Support(ToolEnv):
    """The customer follows a script, unless `user` names a model."""

    instructions = "You work at a shop's help desk. Ask the customer what they need, do it, and tell them."
    accepts_text = True

    def __init__(self, user: ChatModel | None = None) -> None:
        self.user = user

    def reset(self, task: Task, seed: int) -> str:
        self.task, self.seed = task, seed
        self.orders: dict[str, dict[str, str]] = copy.deepcopy(task.data["orders"])
        self.said: list[str] = []  # by the agent and the customer in turn
        return GREETING

    @tool
    def find(self, name: str) -> str:
        """List a customer's orders."""
        own = {number: order for number, order in self.orders.items() if order["name"] == name.strip(".")}
        if not own:
            raise ValueError("No customer has that name.")
        return "\n".join(
            "Order {}: {item} to {city}, {status}.".format(n, **order) for n, order in own.items()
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
        self.said.append(text)
        if self.user and self.task.id != "example":
            return self._ask(self.user)
        if len(self.said) > 1 and "?" not in text:
            return Step(done=True)
        self.said.append(self.task.data["wish"])
        return Step(self.said[-1])

    def verify(self, task: Task) -> Score:
        wanted = copy.deepcopy(task.data["orders"])
        wanted[task.data["order"]] |= task.data["change"]
        return verifiers.state(self.orders, wanted)

    def snapshot(self) -> object:
        return copy.deepcopy((self.orders, self.said))

    def restore(self, snapshot: Any) -> None:
        self.orders, self.said = copy.deepcopy(snapshot)

    def tasks(self) -> Iterator[Task]:
        return generate_tasks(_draw, 1000)

    def examples(self) -> list[Task]:
        rng = random.Random("examples")
        return [Task("example", _draw(rng, cancels)) for cancels in (False, True, False, True)]

    def reference(self, task: Task) -> list[Move]:
        number, city = task.data["order"], task.data["change"].get("city")
        change = ToolCall("redirect", {"order": int(number), "city": city}) if city else None
        return [
            "What can I do for you?",
            ToolCall("find", {"name": task.data["orders"][number]["name"]}),
            change or ToolCall("cancel", {"order": int(number)}),
            "That is done.",
        ]

    def _open_order(self, number: int) -> dict[str, str]:
        if (order := self.orders.get(str(number))) is None or order["status"] != "open":
            raise ValueError(f"There is no open order {number}.")
        return order

    async def _ask(self, user: ChatModel) -> Step:
        reply = await user_reply(user, _ROLE.format(wish=self.task.data["wish"]), self.said, self.seed)
        if FAREWELL in reply and len(self.said) == 1:  # no fault of the agent's, but it could provoke it
            reply = self.task.data["wish"]
        self.said.append(reply)
        return Step(reply, done=FAREWELL in reply)


def _draw(rng: random.Random, cancels: bool | None = None) -> dict[str, Any]:
    (name, other), items, cities = rng.sample(NAMES, 2), rng.sample(ITEMS, 3), rng.sample(CITIES, 4)
    numbers = [str(number) for number in rng.sample(range(10, 100), 3)]
    orders = {
        number: {"name": owner, "item": item, "city": city, "status": "open"}
        for number, owner, item, city in zip(numbers, (name, name, other), items, cities, strict=False)
    }
    cancels = rng.random() < 0.5 if cancels is None else cancels
    wish = f"cancel my {items[0]}" if cancels else f"send my {items[0]} to {cities[3]}"
    return {
        "orders": dict(sorted(orders.items())),
        "wish": f"I am {name}. Please {wish}.",
        "order": numbers[0],
        "change": {"status": "cancelled"} if cancels else {"city": cities[3]},
    }
