"""An environment of your own. It needs only `tasks`, `reset`, `step` and `verify`."""

from sapwood import Action, Env, Step, Task


class Lift(Env):
    instructions = "Ride the lift to your floor. Reply with up, down or open."

    def tasks(self) -> list[Task]:
        # Sapwood splits these into training and held-out tasks.
        tasks = []
        for start in range(4, 30):
            for distance in (-3, -2, -1, 1, 2, 3):
                goal = start + distance
                tasks.append(Task(f"{start}-{goal}", {"start": start, "goal": goal}))
        return tasks

    def reset(self, task: Task, seed: int) -> str:
        """Start an episode, and return what the model sees first."""
        self.floor = task.data["start"]
        self.is_open = False
        return f"You want floor {task.data['goal']}. This is floor {self.floor}."

    def step(self, action: Action) -> Step:
        """Apply the model's reply, and return what it sees next."""
        if action.text == "up":
            self.floor += 1
        elif action.text == "down":
            self.floor -= 1
        elif action.text == "open":
            self.is_open = True
        else:
            # The status lets the doctor count the model's mistakes.
            return Step("Reply with up, down or open.", status="invalid")
        return Step(f"This is floor {self.floor}.", done=self.is_open)

    def verify(self, task: Task) -> float:
        """Return the episode's reward, from the state in which it ended."""
        return float(self.is_open and self.floor == task.data["goal"])

    # The rest is optional.

    def allowed_actions(self) -> list[str]:
        """List the valid replies. With `harness.allowed_actions`, the model can sample only these."""
        return ["up", "down", "open"]

    def reference(self, task: Task) -> list[str]:
        """Give a solution, with which `sapwood check` confirms that the task can be solved."""
        distance = task.data["goal"] - task.data["start"]
        direction = "up" if distance > 0 else "down"
        return [direction] * abs(distance) + ["open"]
