"""BabyAI's levels, from the `minigrid` package, with the agent's view put into words."""

from typing import Any

from pydantic import PositiveInt

from sapwood.adapters.gymnasium import Gymnasium
from sapwood.core.extras import optional
from sapwood.core.task import Task

MOVES = ["left", "right", "forward"]
ACTIONS = [*MOVES, "pickup", "drop", "toggle"]
_SCENERY = ("unseen", "empty", "wall", "floor")
_DOOR_STATES = ("open", "closed", "locked")


class BabyAI(Gymnasium):
    """A grid world with a mission. An observation lists the objects in sight, by their relative places."""

    def __init__(self, level: str = "GoToObjS6-v1", games: PositiveInt = 1000) -> None:
        self.constants = optional("minigrid.core.constants", "babyai")
        self.level = level
        moves_only = level.startswith(("GoToObj", "GoToLocal", "GoToRed")) and "Maze" not in level
        super().__init__(f"BabyAI-{level}", MOVES if moves_only else ACTIONS, games=games)

    def reset(self, task: Task, seed: int) -> str:
        view = super().reset(task, seed)
        return f"Mission: {self.game.unwrapped.mission}. {view}"

    def describe(self, observation: Any) -> str:
        view = observation["image"]  # the agent is at the middle of the last row, facing the first
        middle = len(view) // 2
        last = len(view) - 1
        seen = []
        for across, column in enumerate(view):
            for depth, (kind, colour, state) in enumerate(column):
                name = self.constants.IDX_TO_OBJECT[kind]
                if name not in _SCENERY:
                    opened = f"{_DOOR_STATES[state]} " if name == "door" else ""
                    place = _place(last - depth, across - middle)
                    seen.append(f"{opened}{self.constants.IDX_TO_COLOR[colour]} {name}: {place}.")
        kind_ahead, _, _ = view[middle][last - 1]
        if self.constants.IDX_TO_OBJECT[kind_ahead] == "wall":
            seen.append("wall: 1 forward.")
        return " ".join(seen) or "Nothing in sight."

    def reference(self, task: Task) -> list[str]:
        """Return what the package's own bot does, in a copy of the game."""
        copy = BabyAI(self.level)
        copy.reset(task, 0)
        bot = optional("minigrid.utils.baby_ai_bot", "babyai").BabyAIBot(copy.game)
        moves = []
        while (action := bot.replan()) < len(ACTIONS):
            moves.append(ACTIONS[action])
            _, _, terminated, truncated, _ = copy.game.step(action)
            if terminated or truncated:
                break
        return moves


def _place(forward: int, right: int) -> str:
    parts = []
    if forward:
        parts.append(f"{forward} forward")
    if right:
        side = "right" if right > 0 else "left"
        parts.append(f"{abs(right)} {side}")
    return ", ".join(parts) or "in hand"
