"""BabyAI's levels, from the `minigrid` package, with the agent's view put into words."""

from typing import Any

from pydantic import PositiveInt

from sapwood.adapters.gymnasium import Gymnasium
from sapwood.core.extras import optional
from sapwood.core.task import Task

ACTIONS = ["left", "right", "forward", "pickup", "drop", "toggle"]
_SCENERY = ("unseen", "empty", "wall", "floor")
_DOOR_STATES = ("open", "closed", "locked")


class BabyAI(Gymnasium):
    def __init__(self, level: str = "GoToObjS6-v1", games: PositiveInt = 1000) -> None:
        self.constants = optional("minigrid.core.constants", "babyai")
        self.level = level
        moves_only = level.startswith(("GoToObj", "GoToLocal", "GoToRed")) and "Maze" not in level
        super().__init__(f"BabyAI-{level}", ACTIONS[:3] if moves_only else ACTIONS, games=games)

    def reset(self, task: Task, seed: int) -> str:
        view = super().reset(task, seed)
        return f"Mission: {self.game.unwrapped.mission}. {view}"

    def describe(self, observation: Any) -> str:
        view = observation["image"]  # the agent is at the middle of the last row, facing the first
        middle, last = len(view) // 2, len(view) - 1
        seen = []
        for across, column in enumerate(view):
            for depth, (kind, colour, state) in enumerate(column):
                if (name := self.constants.IDX_TO_OBJECT[kind]) not in _SCENERY:
                    opened = f"{_DOOR_STATES[state]} " if name == "door" else ""
                    place = _place(last - depth, across - middle)
                    seen.append(f"{opened}{self.constants.IDX_TO_COLOR[colour]} {name}: {place}.")
        if self.constants.IDX_TO_OBJECT[view[middle][last - 1][0]] == "wall":
            seen.append("wall: 1 forward.")
        return " ".join(seen) or "Nothing in sight."

    def reference(self, task: Task) -> list[str]:
        """What the package's own bot does."""
        copy = BabyAI(self.level)
        copy.reset(task, 0)
        bot = optional("minigrid.utils.baby_ai_bot", "babyai").BabyAIBot(copy.game)
        moves, over = [], False
        while not over and (action := bot.replan()) < len(ACTIONS):
            moves.append(ACTIONS[action])
            over = any(copy.game.step(action)[2:4])
        return moves


def _place(forward: int, right: int) -> str:
    parts = [f"{forward} forward"] * bool(forward) + [
        f"{abs(right)} {'right' if right > 0 else 'left'}"
    ] * bool(right)
    return ", ".join(parts) or "in hand"
