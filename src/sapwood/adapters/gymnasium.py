"""Any Gymnasium environment with discrete actions, as text. Subclass it to describe observations better."""

import copy
import json
import re
from collections.abc import Iterator
from typing import Any

from pydantic import JsonValue, PositiveInt

from sapwood.core.env import Action, Env, Step
from sapwood.core.errors import InputError
from sapwood.core.extras import optional
from sapwood.core.task import Task
from sapwood.envs.datasets.splits import generate_tasks


class Gymnasium(Env):
    """A Gymnasium game. A task is a seed, and is solved if the rewards add up to over `solved_above`."""

    def __init__(
        self,
        id: str,
        actions: list[str] | None = None,
        arguments: dict[str, JsonValue] | None = None,
        solved_above: float = 0.0,
        games: PositiveInt = 1000,
    ) -> None:
        gym = optional("gymnasium", "gymnasium")
        try:
            self.game = gym.make(id, disable_env_checker=True, **(arguments or {}))
        except gym.error.Error as error:
            raise InputError(f"env.id: {error}", "state") from None
        space = self.game.action_space
        if not isinstance(space, gym.spaces.Discrete) or len(actions or ()) > space.n:
            raise InputError(
                f"{id} has the actions {space}. They must be Discrete, with env.actions naming no more."
            )
        self.actions = actions or [str(number) for number in range(space.n)]
        self.instructions = f"Play the game. Reply with one of: {', '.join(self.actions)}."
        self.solved_above = solved_above
        self.games = games
        self.total_reward = 0.0
        self.is_over = False

    def describe(self, observation: Any) -> str:
        """Return an observation as text."""
        if self.game.render_mode == "ansi":
            # Such games mark the player by colour.
            return re.sub(r"\x1b\[[\d;]*m([^\x1b]*)\x1b\[0m", r"[\1]", self.game.render()).strip("\n")
        return (
            observation if isinstance(observation, str) else json.dumps(observation, default=_as_json_value)
        )

    def reset(self, task: Task, seed: int) -> str:
        observation, _ = self.game.reset(seed=task.data["seed"])
        return self.describe(observation)

    def step(self, action: Action) -> Step:
        names = [name.lower() for name in self.actions]
        name = action.text.strip(" .\n").lower()
        if name not in names:
            return Step(f"Reply with one of: {', '.join(self.actions)}.", status="invalid")
        number = self.game.action_space.start + names.index(name)
        observation, reward, terminated, truncated, _ = self.game.step(number)
        self.total_reward += float(reward)
        self.is_over = bool(terminated or truncated)
        return Step(self.describe(observation), done=self.is_over)

    def verify(self, task: Task) -> float:
        # Where each step costs, stopping early must not win.
        return float(self.total_reward > self.solved_above and (self.is_over or self.solved_above >= 0))

    def allowed_actions(self) -> list[str]:
        return self.actions

    def snapshot(self) -> object:
        # Copying a game that pickles as its arguments would lose its state.
        rebuilds = isinstance(self.game.unwrapped, optional("gymnasium", "gymnasium").utils.EzPickle)
        return None if rebuilds else copy.deepcopy((self.game, self.total_reward, self.is_over))

    def restore(self, snapshot: Any) -> None:
        self.game, self.total_reward, self.is_over = copy.deepcopy(snapshot)

    def close(self) -> None:
        self.game.close()

    def tasks(self) -> Iterator[Task]:
        return generate_tasks(lambda rng: {"seed": rng.randrange(1 << 30)}, self.games)


def _as_json_value(value: Any) -> Any:
    """Convert a NumPy value, with its floats rounded."""
    if value.dtype.kind == "f":
        value = value.astype(float).round(3)
    return value.tolist()
