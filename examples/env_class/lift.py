"""An environment of your own: reset, step and verify."""

from sapwood import Action, Env, Step, Task


class Lift(Env):
    instructions = "Ride the lift to your floor. Reply with up, down or open."

    def tasks(self) -> list[Task]:
        trips = [(start, start + move) for start in range(4, 30) for move in (-3, -2, -1, 1, 2, 3)]
        return [Task(f"{start}-{goal}", {"start": start, "goal": goal}) for start, goal in trips]

    def reset(self, task: Task, seed: int) -> str:
        self.floor, self.opened = task.data["start"], False
        return f"You want floor {task.data['goal']}. This is floor {self.floor}."

    def step(self, action: Action) -> Step:
        if action.text not in self.allowed_actions():
            return Step("Reply with up, down or open.", status="invalid")
        self.floor += {"up": 1, "down": -1}.get(action.text, 0)
        self.opened = action.text == "open"
        return Step(f"This is floor {self.floor}.", done=self.opened)

    def verify(self, task: Task) -> float:
        return float(self.opened and self.floor == task.data["goal"])

    def allowed_actions(self) -> list[str]:
        return ["up", "down", "open"]

    def reference(self, task: Task) -> list[str]:
        rise = task.data["goal"] - task.data["start"]
        return ["up"] * rise + ["down"] * -rise + ["open"]
