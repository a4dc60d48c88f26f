"""Teams for the tests."""

import asyncio
import random
from pathlib import Path

from sapwood import Ask, Role, Score, Task, Team, tool

TEAMS = Path(__file__)
SECRETS = {"alice": "aardvark", "bob.1": "badger", "bob.2": "buffalo"}


class Base(Team):
    def tasks(self):
        return [Task(str(n), {"n": n}, "train" if n < 4 else "test") for n in range(6)]


class Whispers(Base):
    """Each player has a secret, and only what the script passes on is common."""

    instructions = "common rules"
    roles = {"alice": Role("antelope", tools=["peek"]), "bob": Role("bison")}

    def play(self, task, seed):
        self.heard = [(yield Ask("alice", SECRETS["alice"])).text]
        replies = yield [Ask("bob", SECRETS[f"bob.{seat}"], seat=seat) for seat in (1, 2)]
        self.shape("chat", 0.5)
        self.heard += [reply.text for reply in replies]
        self.heard.append((yield Ask("alice", f"told: {replies[0].text}")).text)

    @tool
    async def peek(self, what: str) -> str:
        await asyncio.sleep(0)
        return f"alpaca for {self.acting.player}"

    def verify(self, task):
        return Score(float(not self.unanswered), own={"bob": -1, "bob.2": 3})


class Coins(Base):
    """Two rounds at once, in which any model gets mixed rewards."""

    roles = {"odd": Role("one"), "even": Role("two")}

    def __init__(self, scale: float = 1.0, drifts: bool = False, apart: str = ""):
        self.scale = scale
        self.drifts = drifts
        self.apart = apart

    def play(self, task, seed):
        self.heads = dict.fromkeys(self.roles, 0)
        text = f"toss {random.random() if self.drifts else task.id}"
        for _ in range(2):
            replies = yield [Ask(role, text, options=["heads", "tails"]) for role in self.roles]
            for role, reply in zip(self.roles, replies, strict=True):
                self.heads[role] += reply.text == "heads"
            is_match = replies[0].text == replies[1].text and not self.apart
            self.shape("match", 0.25 if is_match else 0.0)

    def verify(self, task):
        if self.apart:
            odd, even = self.heads.values()
            return Score(
                0,
                own={"odd": odd, "even": even}
                if self.apart == "own"
                else {"odd": odd - even, "even": even - odd},
            )
        own = {"odd": self.scale * self.heads["odd"] / 2} if self.scale != 1 else {}
        return Score(sum(self.heads.values()) / 4, own=own)

    def reference(self, task):
        return ["heads"] * 4


class Relay(Base):
    """The two take turns."""

    roles = {"a": Role(), "b": Role()}

    def play(self, task, seed):
        self.said = [(yield Ask("a", "first", options=["x", "X"])).text]
        self.said.append((yield Ask("b", "second", options=["x", "X"])).text)

    def verify(self, task):
        return Score(float(self.said == ["x", "X"]), own={"a": -1, "b.0": 2})

    def reference(self, task):
        return ["x", "X"]


class Post(Base):
    roles = {"clerk": Role(tools=["send"])}

    def play(self, task, seed):
        yield Ask("clerk", "first")
        yield Ask("clerk", "second")

    @tool(ends=True, irreversible=True)
    def send(self, letter: str) -> str:
        return "Sent."

    def verify(self, task):
        return 1


class Faulty(Base):
    def __init__(self, fault: str):
        self.fault = fault
        self.roles = {
            "name": {"Two Words": Role()},
            "kind": {"one": "Be good."},
            "tool": {"one": Role(tools=["search"])},
            "none": {},
        }.get(fault, {"one": Role()})

    def play(self, task, seed):
        asks = {"role": Ask("won", "hi"), "twice": [Ask("one", "hi")] * 2, "text": "hi", "nobody": []}
        asks["options"] = Ask("one", "hi", options=iter("ab"))
        yield asks.get(self.fault, Ask("one", "hi"))
        for seat in range(1000) if self.fault == "crowd" else ():
            yield Ask("one", "hi", seat=seat)

    def verify(self, task):
        return Score(1, own={"own": {"won": 1}, "nan": {"one": float("nan")}}.get(self.fault, {}))


def shouted(text, rng):
    return text.upper()
