"""Environments and graders that need a main thread, hold the interpreter, or share state."""

import asyncio
import itertools
import os
import re
import signal
import sqlite3
import threading
import time
from pathlib import Path

from sapwood import ChatModel, Env, Score, Step, Task, Tool
from sapwood.core.deadlines import deadline_paused


class Plain(Env):
    def __init__(self, journal: str = ""):
        self.journal, self.steps = journal, 0

    def tasks(self):
        return [Task(str(n), {"n": n}, "train" if n < 8 else "test") for n in range(12)]

    def reset(self, task, seed):
        self.task = task
        return "hello"

    def step(self, action):
        self.steps += 1
        return Step("again", done=action.text == "done")

    def verify(self, task):
        return 1.0

    def note(self, line):
        with Path(self.journal).open("a") as file:
            print(line, file=file)


class GuardsAnAlarm(Plain):
    """As a grader that wraps `math_verify` in `try`. Its connection works on one thread only."""

    def reset(self, task, seed):
        self.db = sqlite3.connect(":memory:")
        return super().reset(task, seed)

    def verify(self, task):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            return asyncio.run(asyncio.sleep(0, self.db.execute("SELECT ? = 2", [self.steps]).fetchone()[0]))
        except Exception:
            return 0.0


class Shares(Plain):
    """Its first four steps return only if they overlap."""

    count, barrier, loaded = itertools.count(), threading.Barrier(4), []

    def tasks(self):
        self.loaded.append("table")
        return super().tasks()

    def step(self, action):
        print("noise on standard output")
        self.barrier.wait(20)
        return super().step(action)

    def verify(self, task):
        return Score(float(self.loaded == ["table"]), {"count": next(self.count), "pid": os.getpid()})


class Breaks(Plain):
    """The second step of task 0 goes wrong, once three other episodes are halfway."""

    def __init__(self, how: str, journal: str):
        super().__init__(journal)
        self.how, self.broken = how, Path(f"{journal}.broken")

    def step(self, action):
        if not self.steps:
            self.note(f"began {self.task.id}")
        elif self.task.id == "0":
            self.wait(lambda: len(set(Path(self.journal).read_text().splitlines())) == 4)
            self.broken.touch()
            self.go_wrong()
        else:
            self.wait(self.broken.exists)
            time.sleep(0.1)
        return super().step(action)

    def go_wrong(self):
        if self.how == "holds":
            re.match(r"(a+)+$", "a" * 60 + "b")
        if self.how == "crashes":
            os._exit(7)
        try:
            while True:
                pass
        finally:
            self.note("stopped")

    def wait(self, is_ready):
        with deadline_paused():
            while not is_ready():
                time.sleep(0.01)

    def verify(self, task):
        return float(self.steps == 2)


class Drifts(Breaks):
    def reset(self, task, seed):
        return f"{super().reset(task, seed)} {os.getpid()}"


class Pays(Breaks):
    tools = (Tool("echo", irreversible=True), Tool("done"))


class Asks(Plain):
    def __init__(self, judge: ChatModel):
        super().__init__()
        self.judge = judge

    async def verify(self, task):
        return float(await self.judge.ask("hello", max_tokens=3) == "hello 3")


class Leaks(Plain):
    def __init__(self, api_key: str):
        super().__init__()
        self.api_key = api_key

    def step(self, action):
        os.kill(os.getpid(), signal.SIGTERM)
        print("calling with", self.api_key)
        raise ConnectionError(f"{self.api_key} was refused")


class HoldsALambda(Plain):
    def tasks(self):
        return [Task("a", {"right": lambda: 1}, "train"), Task("b", {"right": lambda: 0}, "test")]

    def verify(self, task):
        return task.data["right"]()


class Remembers(Plain):
    def step(self, action):
        self.replies.append(action.text)
        return Step(str(len(self.replies)), done=action.text == "done")

    def reference(self, task):
        return ["echo", "done"]


class KeepsReplies(Remembers):
    replies = []

    def reset(self, task, seed):
        task.data["resets"] = task.data.get("resets", 0) + 1
        return "hello"


class SharesItsSnapshot(Remembers):
    def reset(self, task, seed):
        self.replies = []
        return "hello"

    def snapshot(self):
        return self.replies

    def restore(self, snapshot):
        self.replies = snapshot
