"""Environments in which even an untrained model gets mixed rewards, and pieces as a user would write them."""

import asyncio
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sapwood import (
    Action,
    Ask,
    Credited,
    Env,
    Episode,
    Group,
    Role,
    Score,
    Script,
    Step,
    Task,
    Team,
    Template,
    ToolEnv,
    World,
    tool,
)
from sapwood.train import Exercise, Table, Tokens

KEYS = ("red", "blue", "green")


def numbered(train: int, held_out: int) -> Iterator[Task]:
    for number in range(train + held_out):
        data = {"number": number, "key": KEYS[number % len(KEYS)]}
        yield Task(str(number), data, "train" if number < train else "test")


class Vault(ToolEnv):
    """Look up which key fits, and use it. Episodes differ in length, shaping and the status of actions."""

    instructions = "Open it."

    def tasks(self) -> Iterator[Task]:
        return numbered(train=9, held_out=3)

    def reset(self, task: Task, seed: int) -> str:
        self.key = task.data["key"]
        self.used = None
        self.looked = False
        return f"Vault {task.data['number']}, day {random.Random(seed).randrange(10)}."

    @tool
    def look(self) -> Step:
        """See which key fits."""
        bonus = 0.0 if self.looked else 0.1
        self.looked = True
        return Step(f"It is {self.key}.", shaping={"looked": bonus})

    @tool(ends=True)
    def use(self, key: str) -> None:
        """Try a key."""
        if key not in KEYS:
            raise ValueError("No such key.")
        self.used = key

    def allowed_actions(self) -> list[str]:
        return ["look", *(f"use {key}" for key in (*KEYS, "tin"))]

    def snapshot(self) -> object:
        return self.used, self.looked

    def restore(self, snapshot: Any) -> None:
        self.used, self.looked = snapshot

    def verify(self, task: Task) -> Score:
        opened = self.used == self.key
        return Score(float(opened), assertions={"looked": self.looked, "opened": opened})

    def reference(self, task: Task) -> list[str]:
        return ["look", f"use {task.data['key']}"]


class Parity(Env):
    """The bytes of two replies must have an odd sum. It takes any text, and a fork has to replay it."""

    accepts_cut_replies = True

    def tasks(self) -> Iterator[Task]:
        return numbered(train=5, held_out=2)

    def reset(self, task: Task, seed: int) -> str:
        self.replies: list[str] = []
        return f"Round {task.data['number']}."

    def step(self, action: Action) -> Step:
        self.replies.append(action.text)
        return Step("Again.", done=len(self.replies) == 2)

    def verify(self, task: Task) -> float:
        return float(sum("".join(self.replies).encode()) % 2)

    def reference(self, task: Task) -> list[str]:
        return ["a", "b"]


class Lamps(World):
    """The template `vague` leaves out a value that its solution needs, so its tasks are set aside."""

    schema = """
        CREATE TABLE lamps (room INTEGER PRIMARY KEY, colour TEXT);
        INSERT INTO lamps VALUES (1, 'red'), (2, 'red'), (3, 'red'), (4, 'red'), (5, 'red'), (6, 'red');
    """
    templates = [
        Template(
            name,
            rows=f"SELECT room, '{colour}' AS colour FROM lamps",
            request=request,
            solution=["paint {room} {colour}"],
            required="UPDATE lamps SET colour = :colour WHERE room = :room",
        )
        for name, colour, request in [
            ("clear", "blue", "Paint lamp {room} {colour}."),
            ("vague", "green", "Paint lamp {room}."),
        ]
    ]

    def reset(self, task: Task, seed: int) -> Any:
        self.room = task.data["values"]["room"]
        return super().reset(task, seed)

    @tool
    def paint(self, room: int, colour: str) -> None:
        """Change a lamp's colour."""
        statement = "UPDATE lamps SET colour = ? WHERE room = ? RETURNING 1"
        self.row(statement, colour, room, otherwise="No such room.")

    def allowed_actions(self) -> list[str]:
        return [f"paint {self.room} blue", "done"]


class Haggle(Team):
    """The players have rewards of their own, and the buyer may act twice."""

    roles = {"seller": Role("Name a price."), "buyer": Role("Take or leave.")}

    def tasks(self) -> Iterator[Task]:
        return numbered(train=6, held_out=2)

    def play(self, task: Task, seed: int) -> Script:
        self.price = None
        for _ in range(2):
            offer = yield Ask("seller", f"Lot {task.data['number']}.", options=list("123"))
            reply = yield Ask("buyer", f"It costs {offer.text}.", options=["take", "leave"])
            if reply.text == "take":
                self.price = int(offer.text)
                return

    def verify(self, task: Task) -> Score:
        if self.price is None:
            return Score(0.0)
        return Score(1.0, own={"seller": self.price / 4, "buyer": 1 - self.price / 4})


async def second_chances(table: Table, *, tasks_per_step: int, group_size: int) -> Sequence[Group]:
    """A plan that plays each task once, and forks that episode at turns that it draws."""

    async def fan_out(slot: Any) -> Group:
        (first,) = (await table.play(slot, 1, forkable=True)).episodes
        turns = slot.rng.choices(table.fork_points(first), k=group_size - 1)
        forks = await asyncio.gather(*(table.fork(first, turn) for turn in turns))
        return Group(slot.id, (first, *forks))

    slots = table.deal(tasks_per_step, extra=table.rng.randrange(2))
    return await asyncio.gather(*map(fan_out, slots))


@dataclass
class LastMean:
    """A credit rule with state: its baseline is the mean reward of the step before."""

    baseline: float = 0.25

    def __call__(self, groups: Sequence[Group], metrics: dict[str, float]) -> list[Credited]:
        episodes = [episode for group in groups for episode in group.episodes]
        credited = [Credited(episode, episode.reward - self.baseline) for episode in episodes]
        metrics["own/baseline"] = self.baseline
        self.baseline = sum(episode.reward for episode in episodes) / len(episodes)
        return credited


def less_values(groups: Sequence[Group], values: dict[str, Sequence[float]]) -> Iterator[Credited]:
    """A credit rule that asks for a critic."""
    for group in groups:
        for episode in group.episodes:
            yield Credited(episode, [episode.reward - value for value in values[episode.id]])


def anchored(tokens: Tokens, reference: Any, beta: float) -> Any:
    """A loss that asks for the reference model and for a key of `[algorithm]`."""
    drift = tokens.learner_logprobs - reference
    return -tokens.log_ratios.exp() * tokens.advantages + beta * drift**2


def hindsight(episodes: Sequence[Episode], rng: random.Random) -> Iterator[Exercise]:
    """An auxiliary objective that draws the turn to ask after."""
    for episode in episodes:
        yield Exercise(
            episode, rng.randrange(len(episode.turns)), "Right?", "yes" if episode.solved else "no"
        )


def no_repeats(episode: Episode) -> list[float]:
    replies = [turn.reply for turn in episode.turns]
    return [-1.0 if reply in replies[:at] else 0.0 for at, reply in enumerate(replies)]


def later_is_heavier(episode: Episode) -> list[float]:
    return [1.0 + at for at in range(len(episode.turns))]


def odd_bytes(reply: str, answer: str) -> float:
    return float(sum((reply + answer).encode()) % 2)


async def agent(client: Any, env: Any) -> None:
    """A function as the harness."""
    messages = env.messages
    while not env.done:
        completion = await client.chat.completions.create(model="any", messages=messages)
        reply = completion.choices[0].message.content
        result = await env.step(reply)
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": result}]
