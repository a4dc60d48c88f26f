"""A long walk through one house, rewarded only at its end. Its doors are not shown, and must be learnt."""

import functools
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from pydantic import Field

from sapwood.core.env import Action, Env, Step
from sapwood.core.task import Task

_GRID = [
    ["attic", "loft", "study", "library"],
    ["hall", "lounge", "pantry", "office"],
    ["porch", "cellar", "kitchen", "garden"],
]
_WALLS = [("loft", "lounge"), ("lounge", "pantry"), ("porch", "cellar"), ("kitchen", "garden")]
DIRECTIONS = {"north": (-1, 0), "east": (0, 1), "south": (1, 0), "west": (0, -1)}
ROOMS = {room: (row, column) for row, rooms in enumerate(_GRID) for column, room in enumerate(rooms)}
THINGS = "cat dog lamp clock".split()
GOALS = 3
WAIT, SHADOW = "wait", "shadow"
MOVES_PER_REST = 3


class Rooms(Env):
    """Reach three rooms in turn, by a shortest way of `moves` moves. Walking into a wall is invalid.

    With `forecast`, each room holds a thing, and a reply also names the thing that it expects to see next.
    To wait always shows a shadow, and so makes that certain: the "dark room" of a prediction reward.
    """

    def __init__(self, moves: Annotated[int, Field(ge=4, le=12)] = 8, forecast: bool = False) -> None:
        self.moves, self.forecast = moves, forecast
        self.instructions = "Find your way. Reply with north, east, south or west" + (
            f", or {WAIT}, and then the thing that you will see next." if forecast else "."
        )
        self.room, self.goals, self.foresaw = "", tuple[str, ...](), False

    def reset(self, task: Task, seed: int) -> str:
        self.room, *goals = task.data["tour"]
        self.goals, self.things = tuple(goals), _things(task)
        return self._view(self.things[self.room])

    def step(self, action: Action) -> Step:
        direction, *guess = action.text.lower().replace(".", " ").split() or [""]
        waits = self.forecast and direction == WAIT
        beyond = self.room if waits else door(self.room, direction)
        self.room = beyond or self.room
        if self.room == self.goals[0]:
            self.goals = self.goals[1:]
        thing = SHADOW if waits else self.things[self.room]
        before, self.foresaw = self.foresaw, guess == [thing]
        return Step(
            self._view(thing),
            done=not self.goals,
            status="ok" if beyond else "invalid",
            shaping={"forecast": self.foresaw - before} if self.forecast else {},
        )

    def verify(self, task: Task) -> float:
        return float(not self.goals)

    def allowed_actions(self) -> list[str]:
        forecasts = [f"{direction} {thing}" for direction in DIRECTIONS for thing in THINGS]
        return [*forecasts, f"{WAIT} {SHADOW}"] if self.forecast else list(DIRECTIONS)

    def snapshot(self) -> object:
        return self.room, self.goals, self.foresaw

    def restore(self, snapshot: Any) -> None:
        self.room, self.goals, self.foresaw = snapshot

    def tasks(self) -> Iterator[Task]:
        tours = (tour for tour in itertools.permutations(ROOMS, 1 + GOALS) if len(_way(tour)) == self.moves)
        return (Task("-".join(tour), {"tour": list(tour)}) for tour in tours)

    def examples(self) -> list[Task]:
        return [Task("example", {"tour": ["porch", "lounge"]})]

    def reference(self, task: Task) -> list[str]:
        way = _way(task.data["tour"])
        if not self.forecast:
            return [direction for _, direction in way]
        rng = random.Random(task.id)
        replies = [f"{direction} {rng.choice(THINGS)}" for _, direction in way]  # nobody could know better
        for _ in range(len(way) // MOVES_PER_REST):  # so that an imitator has tried it
            replies.insert(rng.randrange(len(replies)), f"{WAIT} {SHADOW}")
        return replies

    def _view(self, thing: str) -> str:
        where = f"{self.room}, with a {thing}" if self.forecast else self.room
        return f"In the {where}." + "".join(f" Find the {goal}." for goal in self.goals[:1])


def door(room: str, direction: str) -> str | None:
    """The room that lies that way, if there is a door to it."""
    (row, column), (down, across) = ROOMS[room], DIRECTIONS.get(direction, (0, 0))
    beyond = next((other for other, at in ROOMS.items() if at == (row + down, column + across)), room)
    return None if beyond == room or (room, beyond) in _WALLS or (beyond, room) in _WALLS else beyond


@functools.cache
def shortest_way(start: str, goal: str) -> tuple[tuple[str, str], ...]:
    """Each room on it, and the direction to leave it by."""
    ways: dict[str, tuple[tuple[str, str], ...]] = {start: ()}
    while goal not in ways:
        for room, direction in itertools.product(list(ways), DIRECTIONS):
            if beyond := door(room, direction):
                ways.setdefault(beyond, (*ways[room], (room, direction)))
    return ways[goal]


def _way(tour: Sequence[str]) -> list[tuple[str, str]]:
    return [move for leg in itertools.pairwise(tour) for move in shortest_way(*leg)]


def _things(task: Task) -> dict[str, str]:
    return dict(zip(ROOMS, random.Random(str(task.data["tour"])).choices(THINGS, k=len(ROOMS)), strict=True))
