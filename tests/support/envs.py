"""Environments that behave, and misbehave, on request."""

import asyncio
import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

from sapwood import Env, Score, Step, Task, Tool, ToolEnv, tool


class Chat(Env):
    """Plain text. It answers every reply until one is `done`."""

    instructions = "Be brief."

    def __init__(self, answer: str = "again", journal: str = "", api_key: str = ""):
        self.answer, self.journal = answer, journal
        self.replies, self.plays = [], True

    def tasks(self):
        self.plays = False
        return [Task(str(index), {"n": index}, "train" if index < 8 else "test") for index in range(12)]

    def reset(self, task, seed):
        self.task = task
        return "hello"

    def step(self, action):
        self.replies.append(action.text)
        self.note(f"step {action.text}")
        return Step(self.answer, done=action.text == "done")

    def verify(self, task):
        return float(self.replies[-1:] == ["done"])

    def close(self):
        if self.plays:
            self.note("close")

    def note(self, line):
        if self.journal:
            with Path(self.journal).open("a") as file:
                print(line, file=file)


class Tools(Chat):
    tools = (Tool("echo", "Say it back.", {"text": "What to say."}), Tool("done"))

    def step(self, action):
        self.replies += [call.name for call in action.calls]
        self.note(f"step {action.text}")
        return Step([call.arguments.get("text", "") for call in action.calls], done="done" in self.replies)


class Lenient(Chat):
    accepts_cut_replies = True


class Lister(Chat):
    def close(self):
        self.note("close")


class BlocksTheLoop(Chat):
    async def verify(self, task):
        time.sleep(1)
        return 0


class Oversized(Chat):
    def reset(self, task, seed):
        return "hello " * (5000 if task.id == "0" else 1)


class Graded(Chat):
    def __init__(self, verdict: str):
        super().__init__()
        self.verdict = verdict

    def verify(self, task):
        return {
            "none": lambda: None,
            "nan": lambda: float("nan"),
            "infinite": lambda: float("inf"),
            "text": lambda: "1",
            "raises": lambda: 1 / 0,
            "bad_shaping": lambda: Score(1, {"format": float("nan")}),
            "shaped": lambda: Score(1, {"format": -0.25}, {"said_done": True}),
        }[self.verdict]()


class Flaky(Chat):
    """Breaks on its second step, the first time only."""

    def step(self, action):
        step = super().step(action)
        if len(self.replies) == 2 and "close" not in Path(self.journal).read_text():
            raise ConnectionError("the database went away")
        return step


class Hangs(Chat):
    def __init__(self, where: str, journal: str = ""):
        super().__init__(journal=journal)
        method = getattr(self, where)
        setattr(self, where, lambda *arguments: time.sleep(3) or method(*arguments))


class HangsAsync(Chat):
    async def step(self, action):
        await asyncio.sleep(60)


class Spins(Chat):
    def step(self, action):
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
        self.note(f"{os.getpid()} {child.pid}")
        while True:
            pass


class Crashes(Chat):
    def step(self, action):
        print("noise on standard output", flush=True)
        if self.task.id == "0":
            os._exit(7)
        return super().step(action)


class WaitsForTheOthers(Lenient):
    """Task 0's first step returns only once three other episodes have closed."""

    def step(self, action):
        while self.task.id == "0" and Path(self.journal).read_text().count("close") < 3:
            time.sleep(0.01)
        return super().step(action)


class Parity(Lenient):
    """Gives any model mixed rewards. It scores nothing while the file `outage` exists."""

    def __init__(self, outage: str = "", api_key: str = "", journal: str = "", size: int = 5):
        super().__init__(journal=journal)
        self.outage, self.size = outage, size

    def tasks(self):
        return [Task(str(n), {"n": n}, "train" if n < self.size else "test") for n in range(self.size + 4)]

    def reset(self, task, seed):
        print("noise on standard output")
        return f"hello \x1b[2J[bold]{task.id}"

    def verify(self, task):
        if self.outage and Path(self.outage).exists():
            raise ConnectionError("the grader is down")
        return sum("".join(self.replies).encode()) % 2


class Rationed(Parity):
    """Its grader serves one call in eight."""

    calls = itertools.count()

    def verify(self, task):
        return None if next(self.calls) % 8 else 1


class Menu(Parity):
    def allowed_actions(self):
        return ["hello", "hello there", "hello there again", "done"]

    def verify(self, task):
        return len("".join(self.replies)) % 7 / 7


class Arithmetic(Chat):
    """With validation tasks."""

    def __init__(self, pays_for_anything: bool = False):
        super().__init__()
        self.pays_for_anything = pays_for_anything

    def tasks(self):
        splits = ["train"] * 8 + ["test"] * 4 + ["validation"] * 100
        return [Task(str(index), {"n": index}, split) for index, split in enumerate(splits)]

    def reset(self, task, seed):
        return f"{task.split} task"

    def verify(self, task):
        return 1.0 if self.pays_for_anything else super().verify(task)


class GoesWrong(Arithmetic):
    """Once `flag` exists, it refuses every action."""

    accepts_cut_replies = True

    def __init__(self, flag: str):
        super().__init__()
        self.flag = Path(flag)

    def step(self, action):
        self.replies.append(action.text)
        return Step(str(len(self.replies)), status="invalid" if self.flag.exists() else "ok")

    def verify(self, task):
        return float(len("".join(self.replies)) % 2)


class Checklist(Tools):
    """Solved, without ending, once `a` and `b` have been echoed. With an odd seed `b` is there already."""

    def reset(self, task, seed):
        self.echoed = {"b"} if seed % 2 else set()
        return "hello"

    def step(self, action):
        self.echoed |= {call.arguments.get("text") for call in action.calls}
        return super().step(action)

    def verify(self, task):
        return Score(float({"a", "b"} <= self.echoed), assertions={"a": "a" in self.echoed})


class Straggler(Parity):
    """The first episode to begin takes `seconds`, and writes its task to the file `slowest`."""

    def __init__(self, slowest: str, seconds: float):
        super().__init__(size=200)
        self.slowest, self.seconds = Path(slowest), seconds

    async def reset(self, task, seed):
        if not self.slowest.exists():
            self.slowest.write_text(task.id)
            await asyncio.sleep(self.seconds)
        return "hello"


class Slow(Parity):
    """Each step takes a while, and is noted with its process and its Ray node."""

    def __init__(self, journal: str, seconds: float = 0.2):
        super().__init__(size=50)
        self.places, self.seconds = Path(journal), seconds

    async def step(self, action):
        with self.places.open("a") as file:
            print(os.getpid(), os.getppid(), file=file)
        await asyncio.sleep(self.seconds)
        return super().step(action)


class Lock(Chat):
    """It opens to `echo`, `length` times in a row. By chance a long one never does.

    Every reply ends in its task's letter, so that none is right for all tasks.
    """

    def __init__(self, length: int = 5, journal: str = ""):
        super().__init__(journal=journal)
        self.length = length

    def tasks(self):
        self.plays = False
        splits = ["train"] * 40 + ["dev", "validation", "test"] * 24
        return [
            Task(f"{split}-{n}", {"n": n, "length": self.length}, split) for n, split in enumerate(splits)
        ]

    def reset(self, task, seed):
        self.note(f"reset {task.id}")
        self.task = task
        return "hello"

    def allowed_actions(self):
        return [word + self.letter(self.task) for word in ("hello", "again", "echo", "done")]

    def step(self, action):
        self.replies.append(action.text)
        return Step("there", done="echo" not in action.text or len(self.replies) == self.length)

    def verify(self, task):
        return float(self.replies == self.reference(task))

    def reference(self, task):
        return ["echo" + self.letter(task)] * task.data["length"]

    def letter(self, task):
        return "ABCDEFGH"[task.data["n"] % 8]


class OneKey(Lock):
    def letter(self, task):
        return "A"


class AnyKey(Lock):
    accepts_cut_replies = True


class Floods(Chat):
    def step(self, action):
        return Step("hello" + " there" * 5_000_000 + " done", super().step(action).done)


class Hotel(ToolEnv):
    """Its table of floors lacks the room of its one ticket."""

    rooms, floors = {"amber": "loft"}, {"attic": 3}

    def tasks(self):
        return Chat().tasks()

    def reset(self, task, seed):
        return "hello"

    @tool
    def floor(self, ticket: str) -> int:
        return self.floors[self.rooms[ticket]]

    @tool(ends=True)
    def stop(self) -> None:
        pass

    def verify(self, task):
        return 0
